// The experts layer, backward. One product and its epilogue turn dout and h into everything that the others need.
#include <tuple>

#include "cuda/sort_rows.h"
#include "ops/device.h"
#include "ops/layer/adapter.h"
#include "ops/layer/layer.h"
#include "ops/library.h"
#include "ops/overlap.h"

namespace moefuse::ops {
namespace {

// The gradients in the order of the results; bit i of `wanted` asks for gradient i.
enum Gradient { kX, kExpertWeights, kGateUp, kDown, kGateUpBias, kDownBias, kGateUpA, kGateUpB, kDownA, kDownB };

// Buffers that the weights' gradients are added to, instead of being returned.
struct MainGrads {
  OptionalTensor gate_up, down;
};

// A buffer that would need a copy is refused: the copy would be the full gradient that the buffer is there to avoid.
void check_main_grad(const char* name, const OptionalTensor& buffer, const Tensor& weights, ScalarType type) {
  if (!buffer) return;
  Argument(name, *buffer)
      .has_type(real_type(type), "")
      .has_shape(sizes_of(weights), "[E, out, in], like its weight,")
      .is_with(Argument("its weight", weights));
  MOEFUSE_REQUIRE(is_dense(*buffer) || is_dense(swap_last_axes(*buffer)), name,
                  " must be contiguous, by rows or by columns, and start on 16 bytes, but has strides ",
                  describe(buffer->strides().vec()), " and starts ",
                  reinterpret_cast<uintptr_t>(buffer->data_ptr()) % 16, " bytes past them");
}

// Gathering along the depth slows a product by about a tenth. From this many columns on, that is several times the cost
// of sorting the rows beforehand, and their copy is small beside h.
constexpr int kColumnsWorthSorting = 8192;

// A product's left factor. It has a row for each token if it is to be `gathered`, and otherwise one for each slot.
struct LeftRows {
  Tensor rows;
  bool gathered;
};

class Backward {
 public:
  Backward(const Layer& layer, const LayerArguments& arguments, const Tensor& grad, const Tensor& plan,
           const Tensor& thin, const MainGrads& main_grads)
      : layer_(layer),
        arguments_(arguments),
        main_grads_(main_grads),
        device_(grad),
        plan_data_(as_dense(plan)),
        plan_(layer.plan_in(plan_data_)),
        dout_(as_rows(grad, layer.type)),
        row_weights_(empty(grad, {layer.slots()}, real_type(layer.type))),
        thin_(as_dense(thin)) {
    const Tensor weights = as_dense(arguments.expert_weights);
    device_.run(SortWeights{plan_, floats(weights), floats(row_weights_)});
  }

  // Must precede each gradient below that uses one of its three results.
  void through_activation(const Tensor& any_h, bool for_dh, bool for_weighted_act, bool for_slab_sums) {
    if (!for_dh && !for_weighted_act && !for_slab_sums) return;
    const Hidden& hidden = layer_.hidden;
    const Tensor h = as_dense(any_h), weights = as_matrices(arguments_.down, layer_.type);
    if (for_dh) dh_ = empty(h, sizes_of(h), layer_.type);
    if (for_weighted_act) weighted_act_ = empty(h, {layer_.slots(), hidden.units}, layer_.type);
    if (for_slab_sums) slab_sums_ = empty(h, {ceil_div(hidden.units, kSlab), layer_.slots()}, real_type(layer_.type));

    left_dout_ = token_rows(dout_, hidden.units);
    Product product = layer_.by_rows(plan_, left_dout_->rows, keeping_columns(weights), hidden.units);
    if (left_dout_->gathered) product.gather = plan_.gather();
    product.extension =
        down_term_.emplace(device_, layer_, product, weights, arguments_.down_lora, Pass::kBackward).extension();
    device_.run(product, ActivateGrad{hidden, layer_.slots(), h.data_ptr(), row_weights_.data_ptr(), data_of(dh_),
                                      data_of(weighted_act_), data_of(slab_sums_)});
  }

  Tensor expert_weights() {
    const Tensor out = empty_like(arguments_.expert_weights), sums = *std::exchange(slab_sums_, std::nullopt);
    const OptionalTensor bias = as_dense(arguments_.down_bias, layer_.type);
    device_.run(WeightGrad{plan_, static_cast<int>(sums.size(0)), sums.data_ptr(), layer_.width, floats(dout_),
                           dout_.stride(0), floats(bias), floats(out)});
    return out;
  }

  Tensor down() { return expert_matrices(arguments_.down, main_grads_.down, *left_dout_, *weighted_act_, false); }

  Tensor down_a() { return matrices(*arguments_.down_lora.a, {*weighted_act_, false}, down_term_->thin(), true); }

  Tensor down_b() {
    const Tensor a = as_matrices(*arguments_.down_lora.a, layer_.type);
    const Product product = layer_.by_rows(plan_, *weighted_act_, keeping_rows(a), a.size(1));
    const Tensor thin = empty(a, {layer_.slots(), a.size(1)}, layer_.type);
    device_.run(product, Store::dense(floats(thin), product));
    return matrices(*arguments_.down_lora.b, *left_dout_, thin, false);
  }

  void finish_with_down() {
    weighted_act_.reset();
    left_dout_.reset();
  }

  Tensor gate_up() {
    const LeftRows x = token_rows(as_rows(arguments_.x, layer_.type), layer_.hidden.width());
    return expert_matrices(arguments_.gate_up, main_grads_.gate_up, x, *dh_, true);
  }

  Tensor gate_up_a() {
    return matrices(*arguments_.gate_up_lora.a, {as_rows(arguments_.x, layer_.type), true}, gate_up_term().thin(),
                    true);
  }

  Tensor gate_up_b() { return matrices(*arguments_.gate_up_lora.b, {*dh_, false}, thin_, false); }

  Tensor x() {
    const Tensor rows = empty(dout_, {layer_.slots(), layer_.width}, layer_.type);
    {
      const Tensor weights = as_matrices(arguments_.gate_up, layer_.type);
      Product product = layer_.by_rows(plan_, *dh_, keeping_columns(weights), layer_.width);
      product.extension = gate_up_term().extension();
      device_.run(product, Store::dense(floats(rows), product));
    }
    const Tensor out = empty_like(arguments_.x);
    device_.run(Combine{plan_, layer_.width, floats(rows), floats(out)});
    return out;
  }

  Tensor gate_up_bias() { return bias(*arguments_.gate_up_bias, *dh_, {}, nullptr); }

  Tensor down_bias() { return bias(*arguments_.down_bias, dout_, plan_.gather(), row_weights_.data_ptr()); }

 private:
  static Tensor empty_like(const Tensor& leaf) { return empty(leaf, sizes_of(leaf), leaf.scalar_type()); }

  // For a product of that many `columns`.
  LeftRows token_rows(const Tensor& rows, int columns) {
    const int chunk = cuda::SortRows::kChunkBytes / size_of(dtype_of(layer_.type));
    if (rows.is_cpu() || columns < kColumnsWorthSorting || layer_.width % chunk != 0) return {rows, true};
    const Tensor sorted = empty(rows, {layer_.slots(), layer_.width}, layer_.type);
    device_.run_on_gpu(cuda::SortRows{plan_.gather(), layer_.slots(), layer_.width / chunk, rows.data_ptr(),
                                      rows.stride(0) / chunk, sorted.data_ptr()});
    return {sorted, false};
  }

  Product by_depth(const LeftRows& left, const Tensor& right) const {
    Product product = layer_.by_depth(plan_, left.rows, right);
    if (!left.gathered) product.gather = {};
    return product;
  }

  // Shared by the gradients of x and of the adapter's A.
  const LowRankTerm& gate_up_term() {
    if (gate_up_term_) return *gate_up_term_;
    const Product product = layer_.by_rows(plan_, *dh_, {}, layer_.width);
    return gate_up_term_.emplace(device_, layer_, product, arguments_.gate_up, arguments_.gate_up_lora,
                                 Pass::kBackward);
  }

  // A weight's gradient, in its type and storage order: each expert's left^T x right, or its transpose if `flipped`.
  Tensor matrices(const Tensor& leaf, const LeftRows& left, const Tensor& right, bool flipped) {
    const ScalarType type = leaf.scalar_type() == layer_.type ? layer_.type : real_type(layer_.type);
    const Tensor out = empty_matrices(leaf, sizes_of(leaf), type, is_transposed(leaf));
    const Product product = by_depth(left, right);
    device_.run(product, Store::dense(floats(out), product, is_transposed(leaf) != flipped));
    return out;
  }

  // The same, unless there is a buffer to add it to. Then the result has no elements.
  Tensor expert_matrices(const Tensor& leaf, const OptionalTensor& main_grad, const LeftRows& left, const Tensor& right,
                         bool flipped) {
    if (!main_grad) return matrices(leaf, left, right, flipped);
    const Product product = by_depth(left, right);
    const Floats sums = floats(main_grad);
    device_.run(product, Addmm{DenseResult::of(product, sums, !main_grad->is_contiguous() != flipped), sums});
    return empty(leaf, {0}, layer_.type);
  }

  Tensor bias(const Tensor& leaf, const Tensor& rows, Gather gather, const void* row_weights) {
    const Tensor out = empty_like(leaf);
    device_.run(GroupSum{layer_.experts,
                         layer_.slots(),
                         static_cast<int>(rows.size(1)),
                         {plan_.ends()},
                         floats(rows),
                         rows.stride(0),
                         floats(out),
                         gather,
                         row_weights});
    return out;
  }

  const Layer& layer_;
  const LayerArguments& arguments_;
  const MainGrads& main_grads_;
  Device device_;
  const Tensor plan_data_;
  const Plan plan_;
  const Tensor dout_, row_weights_, thin_;
  OptionalTensor dh_, weighted_act_, slab_sums_;
  std::optional<LeftRows> left_dout_;
  std::optional<LowRankTerm> gate_up_term_, down_term_;
};

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// A gradient that is not wanted comes back with no elements.
Gradients experts_backward(OptionalTensor gate_up_main_grad, OptionalTensor down_main_grad, Tensor grad, Tensor h,
                           Tensor plan, Tensor thin, Tensor x, Tensor expert_weights, Tensor gate_up, Tensor down,
                           OptionalTensor gate_up_bias, OptionalTensor down_bias, OptionalTensor gate_up_a,
                           OptionalTensor gate_up_b, OptionalTensor down_a, OptionalTensor down_b,
                           std::string activation, bool interleaved, std::optional<double> limit, double alpha,
                           std::optional<ScalarType> autocast, int64_t wanted) {
  const auto wants = [&](Gradient gradient) { return (wanted >> gradient & 1) != 0; };
  check_slots("expert_weights", expert_weights, x);
  const LayerArguments arguments = {
      x,           expert_weights, gate_up, down,     gate_up_bias,           down_bias,       activation,
      interleaved, limit,          alpha,   autocast, {gate_up_a, gate_up_b}, {down_a, down_b}};
  const Layer layer(arguments);
  const Argument anchor("x", x);
  Argument("grad", grad).is_float().has_shape(sizes_of(x), "[..., H], like x,").is_with(anchor);
  Argument("h", h)
      .has_type(layer.type, "")
      .has_shape({layer.slots(), layer.hidden.width()}, "[T k, 2I or I]")
      .is_with(anchor);
  layer.check_plan(plan, anchor);
  Argument("thin", thin)
      .has_type(layer.type, "")
      .has_shape({layer.slots(), arguments.gate_up_lora.rank()}, "[T k, r]")
      .is_with(anchor);
  const bool adapts_up = wants(kGateUpA) || wants(kGateUpB), adapts_down = wants(kDownA) || wants(kDownB);
  MOEFUSE_REQUIRE((gate_up_a || !adapts_up) && (down_a || !adapts_down),
                  "wanted asks for the gradient of an adapter that is None");
  MOEFUSE_REQUIRE((gate_up_bias || !wants(kGateUpBias)) && (down_bias || !wants(kDownBias)),
                  "wanted asks for the gradient of a bias that is None");
  check_main_grad("gate_up.main_grad", gate_up_main_grad, gate_up, layer.type);
  check_main_grad("down.main_grad", down_main_grad, down, layer.type);
  if (gate_up_main_grad) check_apart("gate_up.main_grad", *gate_up_main_grad, "down.main_grad", down_main_grad);

  const MainGrads main_grads = {gate_up_main_grad, down_main_grad};
  Backward backward(layer, arguments, grad, plan, thin, main_grads);
  backward.through_activation(h, wants(kX) || wants(kGateUp) || wants(kGateUpBias) || adapts_up,
                              wants(kDown) || adapts_down, wants(kExpertWeights));
  const auto compute = [&](Gradient gradient, Tensor (Backward::*step)()) {
    return wants(gradient) ? (backward.*step)() : empty(x, {0}, layer.type);
  };
  // This order frees the large scratch for x before the largest gradient is allocated.
  const Tensor d_weights = compute(kExpertWeights, &Backward::expert_weights);
  const Tensor d_down_bias = compute(kDownBias, &Backward::down_bias);
  const Tensor d_down = compute(kDown, &Backward::down);
  const Tensor d_down_a = compute(kDownA, &Backward::down_a), d_down_b = compute(kDownB, &Backward::down_b);
  backward.finish_with_down();
  const Tensor d_x = compute(kX, &Backward::x);
  const Tensor d_gate_up_bias = compute(kGateUpBias, &Backward::gate_up_bias);
  const Tensor d_gate_up = compute(kGateUp, &Backward::gate_up);
  const Tensor d_gate_up_a = compute(kGateUpA, &Backward::gate_up_a);
  const Tensor d_gate_up_b = compute(kGateUpB, &Backward::gate_up_b);
  return {d_x, d_weights, d_gate_up, d_down, d_gate_up_bias, d_down_bias, d_gate_up_a, d_gate_up_b, d_down_a, d_down_b};
}

// The same function less its first two arguments. Compilers prefer an operator that writes to none.
template <class Function>
struct WithoutMainGrads;

template <class... Rest>
struct WithoutMainGrads<Gradients(OptionalTensor, OptionalTensor, Rest...)> {
  static Gradients call(Rest... rest) { return experts_backward(std::nullopt, std::nullopt, rest...); }
};

}  // namespace

MOEFUSE_SCHEMAS(library) {
  const std::string rest =
      "Tensor grad, Tensor h, Tensor plan, Tensor thin, Tensor x, Tensor expert_weights, "
      "Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_lora_a, "
      "Tensor? gate_up_lora_b, Tensor? down_lora_a, Tensor? down_lora_b, str activation, bool interleaved, "
      "float? limit, float alpha, ScalarType? autocast, int wanted) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)";
  library.def(("_experts_backward(" + rest).c_str());
  library.def(("_experts_backward_into(Tensor(a!)? gate_up_main_grad, Tensor(b!)? down_main_grad, " + rest).c_str());
}

MOEFUSE_KERNELS(library) {
  library.impl("_experts_backward", TORCH_BOX(&WithoutMainGrads<decltype(experts_backward)>::call));
  library.impl("_experts_backward_into", TORCH_BOX(&experts_backward));
}

}  // namespace moefuse::ops
