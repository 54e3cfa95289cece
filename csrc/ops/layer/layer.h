// The arguments that the experts layer's forward and backward share, and their checks.
#pragma once

#include <algorithm>

#include "common/epilogue/hidden.h"
#include "common/routing.h"
#include "ops/layer/projection.h"

namespace moefuse::ops {

// python/moefuse/_layer/arguments.py mirrors the fields.
struct LayerArguments {
  Tensor x;
  OptionalTensor offs;            // Each group's end, if x has a row for each slot, in sorted order.
  OptionalTensor expert_weights;  // With `offs` there is one for each row, or none.
  Projection gate_up, down;
  int64_t activation;
  bool interleaved;
  std::optional<double> limit;
  double alpha;
  bool scale_inputs;                // whether the routing weights multiply the experts' inputs, and not their outputs
  std::optional<int64_t> max_rows;  // the most slots that are not skipped
  bool fp8;
  bool tf32;                           // PyTorch's setting for fp32 products
  std::optional<ScalarType> autocast;  // the type that matrix operands are cast to

  template <class Visit>
  void fields(Visit&& visit) {
    visit("", "x", x);
    visit("", "offs", offs);
    visit("", "expert_weights", expert_weights);
    gate_up.fields("gate_up", visit);
    gate_up.up.fields("up", visit);
    down.fields("down", visit);
    visit("", "activation", activation);
    visit("", "interleaved", interleaved);
    visit("", "limit", limit);
    visit("", "alpha", alpha);
    visit("", "scale_inputs", scale_inputs);
    visit("", "max_rows", max_rows);
    visit("", "fp8", fp8);
    visit("", "tf32", tf32);
    visit("", "autocast", autocast);
  }
};

class Layer : public LayerArguments {
 public:
  // Raises on a wrong argument.
  explicit Layer(LayerArguments&& arguments);

  ScalarType type;  // of the products' results
  int tokens, top_k, experts;
  int width;  // H
  Hidden hidden;

  int slots() const { return tokens * top_k; }
  int rows() const { return std::min<int64_t>(slots(), std::max<int64_t>(max_rows.value_or(slots()), 1)); }
  int64_t plan_size() const { return offs ? 0 : Plan::size(experts, slots()); }

  // Checks a float argument that takes part in the products' type.
  void check_operand(const Argument& argument) const;

 private:
  void check_routing();
  void settle(const char* name, Matrices& matrices) const;
  void settle(const std::string& name, Projection& projection, const char* bias_axes) const;
  void check_combination() const;

  bool casts_;
};

// Checks the shape of a tensor with a value for each slot.
void check_slots(const char* name, const Tensor& tensor, const Tensor& x);

}  // namespace moefuse::ops
