// The experts layer, forward: sort, up projection with its activation, down projection, combine.
#include <tuple>

#include "common/overrides.h"
#include "cuda/few_tokens/layer.h"
#include "ops/device.h"
#include "ops/layer/adapter.h"
#include "ops/layer/layer.h"
#include "ops/library.h"

namespace moefuse::ops {
namespace {

// Returns act(h), and writes h if there is a place for it. `thin` receives the adapter's thin product.
Tensor project_up(Device& device, const Layer& layer, const LayerArguments& arguments, const Plan& plan,
                  Forecast forecast, void* h, OptionalTensor& thin) {
  const Tensor x = as_rows(arguments.x, layer.type), weights = as_matrices(arguments.gate_up, layer.type);
  const OptionalTensor bias = as_dense(arguments.gate_up_bias, layer.type);
  const Tensor act = empty(x, {layer.slots(), layer.hidden.units}, layer.type);

  Product product = layer.by_rows(plan, x, keeping_rows(weights), layer.hidden.width());
  product.columns.halves = layer.hidden.gated() && !layer.hidden.interleaved;
  product.gather = plan.gather();
  product.bias = data_of(bias);
  product.forecast = forecast;
  product.zero_rest = h != nullptr;  // h leaves the operator, so its skipped rows must not be old memory
  const LowRankTerm low_rank(device, layer, product, weights, arguments.gate_up_lora, Pass::kForward);
  product.extension = low_rank.extension();
  thin = low_rank.thin();
  device.run(product, Activate{layer.hidden, h, act.data_ptr()});
  return act;
}

Tensor project_down(Device& device, const Layer& layer, const LayerArguments& arguments, const Plan& plan,
                    Forecast forecast, const Tensor& act) {
  const Tensor weights = as_matrices(arguments.down, layer.type);
  const OptionalTensor bias = as_dense(arguments.down_bias, layer.type);
  const Tensor rows = empty(act, {layer.slots(), layer.width}, layer.type);

  Product product = layer.by_rows(plan, act, keeping_rows(weights), layer.width);
  product.bias = data_of(bias);
  product.forecast = forecast;
  product.ends_settled = true;
  const LowRankTerm low_rank(device, layer, product, weights, arguments.down_lora, Pass::kForward);
  product.extension = low_rank.extension();
  device.run(product, Store::dense(floats(rows), product));
  return rows;
}

bool has_few_tokens(const Layer& layer, const LayerArguments& arguments) {
  using cuda::FewTokens;
  const auto is_whole_strips = [](int width) { return width > 0 && width % FewTokens::kStrip == 0; };
  return !arguments.x.is_cpu() && size_of(dtype_of(layer.type)) == 2 && overrides().slabs == 0 &&
         layer.tokens <= FewTokens::kMostTokens && within(layer.slots() - 1, FewTokens::kMostSlots) &&
         layer.experts > 0 && is_whole_strips(layer.width) && is_whole_strips(layer.hidden.units) &&
         !is_transposed(arguments.gate_up) && !is_transposed(arguments.down) && !arguments.gate_up_lora.a &&
         !arguments.down_lora.a;
}

void run_few_tokens(Device& device, const Layer& layer, const LayerArguments& arguments, const Sort& sort,
                    const Combine& combine) {
  const ScalarType type = layer.type;
  const Tensor x = as_rows(arguments.x, type), act = empty(x, {layer.slots(), layer.hidden.units}, type);
  const Tensor gate_up = as_matrices(arguments.gate_up, type), down = as_matrices(arguments.down, type);
  const OptionalTensor up_bias = as_dense(arguments.gate_up_bias, type),
                       down_bias = as_dense(arguments.down_bias, type);
  device.run_on_gpu(
      cuda::FewTokens{dtype_of(type),
                      sort,
                      layer.hidden,
                      {keeping_rows(x), keeping_rows(gate_up), layer.width, layer.hidden.width(), data_of(up_bias)},
                      {keeping_rows(act), keeping_rows(down), layer.hidden.units, layer.width, data_of(down_bias)},
                      act.data_ptr(),
                      combine});
}

// Returns the output, and for backward h, the plan and x A^T of gate_up's adapter. h has no rows unless `keep_h`.
std::tuple<Tensor, Tensor, Tensor, Tensor> experts(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up,
                                                   Tensor down, OptionalTensor gate_up_bias, OptionalTensor down_bias,
                                                   OptionalTensor gate_up_a, OptionalTensor gate_up_b,
                                                   OptionalTensor down_a, OptionalTensor down_b, OptionalTensor shared,
                                                   std::string activation, bool interleaved,
                                                   std::optional<double> limit, double alpha, double shared_weight,
                                                   std::optional<ScalarType> autocast, bool keep_h) {
  check_slots("expert_ids", expert_ids, x);
  Argument("expert_ids", expert_ids).is_index();
  Argument("expert_weights", expert_weights)
      .has_shape(sizes_of(expert_ids), "[..., k], like expert_ids,")
      .is_with({"x", x});
  const LayerArguments arguments = {
      x,           expert_weights, gate_up, down,     gate_up_bias,           down_bias,       activation,
      interleaved, limit,          alpha,   autocast, {gate_up_a, gate_up_b}, {down_a, down_b}};
  const Layer layer(arguments);
  if (shared)
    layer.check_operand(Argument("shared", *shared).has_shape(sizes_of(x), "[..., H], like x,").is_with({"x", x}));

  Device device(x);
  const Tensor ids = as_dense(expert_ids), weights = as_dense(expert_weights);
  shared = as_dense(shared);
  const Tensor plan_data = empty(x, {layer.plan_size()}, ScalarType::Int);
  const Plan plan = layer.plan_in(plan_data);
  const Sort sort = {indices(ids), plan};
  const Tensor h = empty(x, {keep_h ? layer.slots() : 0, layer.hidden.width()}, layer.type);
  const auto combine = [&](Floats rows, const Tensor& out) {
    return Combine{plan, layer.width, rows, floats(out), floats(weights), floats(shared), shared_weight};
  };
  if (!keep_h && has_few_tokens(layer, arguments)) {
    const Tensor out = empty(x, sizes_of(x), layer.type);
    run_few_tokens(device, layer, arguments, sort, combine({}, out));
    return {out, h, plan_data, empty(x, {layer.slots(), 0}, layer.type)};
  }

  device.run(sort);
  const Forecast forecast = {indices(ids), layer.slots() <= layer.experts ? layer.slots() : 0};
  OptionalTensor thin;
  const Tensor rows =
      project_down(device, layer, arguments, plan, forecast,
                   project_up(device, layer, arguments, plan, forecast, keep_h ? h.data_ptr() : nullptr, thin));
  const Tensor out = empty(x, sizes_of(x), layer.type);
  device.run(combine(floats(rows), out));
  return {out, h, plan_data, *thin};
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_experts(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
      "Tensor? down_bias, Tensor? gate_up_lora_a, Tensor? gate_up_lora_b, Tensor? down_lora_a, Tensor? down_lora_b, "
      "Tensor? shared, str activation, bool interleaved, float? limit, float alpha, "
      "float shared_weight, ScalarType? autocast, bool keep_h) -> (Tensor out, Tensor h, Tensor plan, Tensor thin)");
}

MOEFUSE_KERNELS(library) { library.impl("_experts", TORCH_BOX(&experts)); }

}  // namespace moefuse::ops
