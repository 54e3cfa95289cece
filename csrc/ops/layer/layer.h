// What the experts layer's forward and backward share: checked arguments, sizes, and the shapes of its products.
#pragma once

#include "common/epilogue/hidden.h"
#include "common/routing.h"
#include "ops/tensors.h"

namespace moefuse::ops {

// Weights [E, out, in] count as weights + b a, with a [E, rank, in] and b [E, out, rank]. Both or neither are given.
struct Adapter {
  OptionalTensor a, b;

  int rank() const { return a ? a->size(1) : 0; }
};

struct LayerArguments {
  Tensor x, expert_weights, gate_up, down;
  OptionalTensor gate_up_bias, down_bias;
  std::string activation;
  bool interleaved;
  std::optional<double> limit;
  double alpha;
  std::optional<ScalarType> autocast;  // the type that matrix operands are cast to
  Adapter gate_up_lora = {}, down_lora = {};
};

// The sizes of a plan.
struct Routing {
  int tokens, top_k, experts;

  int slots() const { return tokens * top_k; }
  int64_t plan_size() const { return Plan::size(experts, slots()); }
  Plan plan_in(const Tensor& tensor) const {
    return {experts, tokens, top_k, static_cast<int32_t*>(tensor.data_ptr())};
  }

  void check_plan(const Tensor& plan, const Argument& anchor) const {
    Argument("plan", plan).has_type(ScalarType::Int, "").has_shape({plan_size()}, "[E + 3 T k]").is_with(anchor);
  }
};

class Layer : public Routing {
 public:
  // Raises on a wrong argument. Needs `expert_weights` to have been checked against x.
  explicit Layer(const LayerArguments& arguments);

  ScalarType type;  // of the products
  int width;        // H
  Hidden hidden;

  // Checks a float argument that takes part in the products' type.
  void check_operand(const Argument& argument) const;

  // rows [slots, depth] x weights -> [slots, columns], each row with its expert's weights.
  Product by_rows(const Plan& plan, const Tensor& rows, Operand weights, int columns) const;

  // For each expert, tokens' rows [slots, height] transposed x rows [slots, columns] -> [experts, height, columns].
  Product by_depth(const Plan& plan, const Tensor& token_rows, const Tensor& rows) const;

 private:
  void check_adapter(const std::string& name, const Adapter& adapter, const Tensor& weights, const Argument& x) const;

  bool casts_;
};

Activation<double> parse_activation(const std::string& name, std::optional<double> limit, double alpha);

// Checks the shape of a tensor with a value for each slot.
void check_slots(const char* name, const Tensor& tensor, const Tensor& x);

}  // namespace moefuse::ops
