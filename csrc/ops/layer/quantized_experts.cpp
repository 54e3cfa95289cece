// The experts layer on frozen, quantised weights. Its steps are those of experts_forward.cpp and experts_backward.cpp.
#include <tuple>

#include "ops/device.h"
#include "ops/layer/layer.h"
#include "ops/library.h"
#include "ops/products/quantized_weights.h"

namespace moefuse::ops {
namespace {

// gate_up holds matrices [H, 2I] whose gate and up columns alternate, or [H, I]; down holds [I, H].
struct QuantizedLayer : Routing {
  ScalarType type;
  int width;
  Hidden hidden;
  QuantizedArgument gate_up, down;
};

// Whether `as_rows` may copy dense rows of this width, the skipped ones included.
bool needs_padding(int width) { return width % 8 != 0; }

// `x` may be its gradient.
QuantizedLayer checked_layer(const Tensor& x, const Tensor& expert_weights, const Tensor& gate_up,
                             const Tensor& gate_up_scale, const Tensor& down, const Tensor& down_scale,
                             const OptionalTensor& down_bias, const Activation<double>& activation) {
  const Argument anchor("x", x);
  anchor.is_castable();
  check_slots("expert_weights", expert_weights, x);
  Argument("expert_weights", expert_weights).is_float();
  Argument("gate_up_scale", gate_up_scale).has_rank(3, "[E, G, 2I or I]");
  const int64_t experts = gate_up_scale.size(0), inputs = gate_up_scale.size(2),
                units = activation.gated ? inputs / 2 : inputs;
  Argument("down_scale", down_scale).has_rank(3, "[E, G, H]");
  const int64_t width = down_scale.size(2);
  MOEFUSE_REQUIRE(x.size(x.dim() - 1) == width, "x must have shape [..., H] with H = ", width, ", but has ",
                  describe_shape(x));
  MOEFUSE_REQUIRE(down_scale.size(0) == experts && (!activation.gated || inputs % 2 == 0), "gate_up_scale ",
                  describe_shape(gate_up_scale), " and down_scale ", describe_shape(down_scale),
                  " do not describe one layer");
  if (down_bias) Argument("down_bias", *down_bias).is_float().has_shape({experts, width}, "[E, H]").is_with(anchor);
  check_limit("gate_up", "columns", inputs, kShiftableStride - 1);
  check_limit("x", "columns", width, kShiftableStride - 1);
  const int tokens = count_rows(x), top_k = expert_weights.size(x.dim() - 1);
  return {{tokens, top_k, static_cast<int>(experts)},
          x.scalar_type(),
          static_cast<int>(width),
          Hidden::of(activation, units, true),
          {{"gate_up", "gate_up_scale", ""}, gate_up, gate_up_scale, std::nullopt, width, inputs, anchor},
          {{"down", "down_scale", ""}, down, down_scale, std::nullopt, units, width, anchor}};
}

// Returns the output, and for backward h and the plan. h has no rows unless `keep_h`.
std::tuple<Tensor, Tensor, Tensor> forward(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up,
                                           Tensor gate_up_scale, Tensor down, Tensor down_scale,
                                           OptionalTensor gate_up_bias, OptionalTensor down_bias, OptionalTensor shared,
                                           std::string activation, std::optional<double> limit, double alpha,
                                           double shared_weight, bool int8_inputs, bool keep_h) {
  QuantizedLayer layer = checked_layer(x, expert_weights, gate_up, gate_up_scale, down, down_scale, down_bias,
                                       parse_activation(activation, limit, alpha));
  const Hidden& hidden = layer.hidden;
  const Argument anchor("x", x);
  Argument("expert_ids", expert_ids)
      .is_index()
      .has_shape(sizes_of(expert_weights), "[..., k], like expert_weights,")
      .is_with(anchor);
  if (gate_up_bias)
    Argument("gate_up_bias", *gate_up_bias)
        .is_float()
        .has_shape({layer.experts, hidden.width()}, "[E, 2I or I]")
        .is_with(anchor);
  if (shared) Argument("shared", *shared).is_float().has_shape(sizes_of(x), "[..., H], like x,").is_with(anchor);
  if (int8_inputs)
    check_limit("a product of int8 values", "terms", std::max(layer.width, hidden.units), kMaxIntegerDepth);

  Device device(x);
  expert_ids = as_dense(expert_ids), expert_weights = as_dense(expert_weights), shared = as_dense(shared);
  const Tensor plan_data = empty(x, {layer.plan_size()}, ScalarType::Int);
  const Plan plan = layer.plan_in(plan_data);
  device.run(Sort{indices(expert_ids), plan});

  // `finish` completes the product and runs it, while the copies that it reads are alive.
  const auto project = [&](Tensor rows, QuantizedArgument& weights, const OptionalTensor& any_bias, auto finish) {
    rows = as_rows(rows, layer.type);
    OptionalTensor scales;
    if (int8_inputs) {
      std::tie(rows, scales) = quantize_rows(device, rows);
      rows = as_rows(rows, ScalarType::Char);
    }
    const OptionalTensor bias = as_dense(any_bias, layer.type);
    QuantizedProduct product = weights.product(rows, layer.slots(), {plan.ends()}, layer.type);
    product.a_scale = static_cast<const float*>(data_of(scales));
    product.bias = data_of(bias);
    finish(product);
  };
  const Tensor h = empty(x, {keep_h ? layer.slots() : 0, hidden.width()}, layer.type);
  const Tensor act = empty(x, {layer.slots(), hidden.units}, layer.type),
               rows = empty(x, {layer.slots(), layer.width}, layer.type);
  project(x, layer.gate_up, gate_up_bias, [&](QuantizedProduct& product) {
    product.gather = plan.gather();
    // Skipped rows must not be old memory where h leaves the operator, or where all of act is read.
    product.zero_rest = keep_h || int8_inputs || needs_padding(hidden.units);
    device.run(product, Activate{hidden, keep_h ? h.data_ptr() : nullptr, act.data_ptr()});
  });
  project(act, layer.down, down_bias,
          [&](const QuantizedProduct& product) { device.run(product, Store::dense(floats(rows), product)); });
  const Tensor out = empty(x, sizes_of(x), layer.type);
  device.run(
      Combine{plan, layer.width, floats(rows), floats(out), floats(expert_weights), floats(shared), shared_weight});
  return {out, h, plan_data};
}

// The gradients of x and of the routing weights. One that is not wanted has no elements.
std::tuple<Tensor, Tensor> backward(Tensor grad, Tensor h, Tensor plan_data, Tensor expert_weights, Tensor gate_up,
                                    Tensor gate_up_scale, Tensor down, Tensor down_scale, OptionalTensor down_bias,
                                    std::string activation, std::optional<double> limit, double alpha, bool for_x,
                                    bool for_weights) {
  QuantizedLayer layer = checked_layer(grad, expert_weights, gate_up, gate_up_scale, down, down_scale, down_bias,
                                       parse_activation(activation, limit, alpha));
  const Hidden& hidden = layer.hidden;
  const int slots = layer.slots(), slabs = ceil_div(hidden.units, kSlab);
  const Argument anchor("grad", grad);
  Argument("h", h)
      .has_type(layer.type, " like grad")
      .has_shape({slots, hidden.width()}, "[T k, 2I or I]")
      .is_with(anchor);
  layer.check_plan(plan_data, anchor);

  Device device(grad);
  h = as_dense(h), plan_data = as_dense(plan_data), expert_weights = as_dense(expert_weights),
  down_bias = as_dense(down_bias, layer.type);
  const Plan plan = layer.plan_in(plan_data);
  const Tensor dout = as_rows(grad, layer.type), row_weights = empty(h, {slots}, ScalarType::Float);
  device.run(SortWeights{plan, floats(expert_weights), floats(row_weights)});

  OptionalTensor dh, slab_sums;
  if (for_x) dh = empty(h, sizes_of(h), layer.type);
  if (for_weights) slab_sums = empty(h, {slabs, slots}, ScalarType::Float);
  QuantizedProduct product = layer.down.product(dout, slots, {plan.ends()}, layer.type, true);
  product.gather = plan.gather();
  product.zero_rest = for_x && needs_padding(hidden.width());
  device.run(product, ActivateGrad{hidden, slots, h.data_ptr(), row_weights.data_ptr(), data_of(dh), nullptr,
                                   data_of(slab_sums)});

  const Tensor d_x = empty(h, for_x ? sizes_of(grad) : Sizes{0}, layer.type);
  const Tensor d_weights = empty(h, for_weights ? sizes_of(expert_weights) : Sizes{0}, expert_weights.scalar_type());
  if (for_weights)
    device.run(WeightGrad{plan, slabs, slab_sums->data_ptr(), layer.width, floats(dout), dout.stride(0),
                          floats(down_bias), floats(d_weights)});
  if (for_x) {
    const Tensor aligned_dh = as_rows(*dh, layer.type), rows = empty(h, {slots, layer.width}, layer.type);
    product = layer.gate_up.product(aligned_dh, slots, {plan.ends()}, layer.type, true);
    device.run(product, Store::dense(floats(rows), product));
    device.run(Combine{plan, layer.width, floats(rows), floats(d_x)});
  }
  return {d_x, d_weights};
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_quantized_experts(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor gate_up_scale, "
      "Tensor down, Tensor down_scale, Tensor? gate_up_bias, Tensor? down_bias, Tensor? shared, str activation, "
      "float? limit, float alpha, float shared_weight, bool int8_inputs, bool keep_h) "
      "-> (Tensor out, Tensor h, Tensor plan)");
  library.def(
      "_quantized_experts_backward(Tensor grad, Tensor h, Tensor plan, Tensor expert_weights, Tensor gate_up, "
      "Tensor gate_up_scale, Tensor down, Tensor down_scale, Tensor? down_bias, str activation, float? limit, "
      "float alpha, bool for_x, bool for_weights) -> (Tensor, Tensor)");
}

MOEFUSE_KERNELS(library) {
  library.impl("_quantized_experts", TORCH_BOX(&forward));
  library.impl("_quantized_experts_backward", TORCH_BOX(&backward));
}

}  // namespace moefuse::ops
