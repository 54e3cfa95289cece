// The experts layer, forward: sort, up projection with its activation, down projection, combine. Rows that came sorted
// need only the two projections.
#include "ops/fields.h"
#include "ops/layer/few_tokens.h"
#include "ops/layer/low_rank.h"
#include "ops/layer/project.h"
#include "ops/library.h"

namespace moefuse::ops {
namespace {

struct ForwardArguments {
  LayerArguments layer;
  OptionalTensor expert_ids, shared;  // both None if there are `offs`
  double shared_weight;
  bool keep_h;
  bool deterministic;  // whether a token's bits must not depend on the size of its batch

  template <class Visit>
  void fields(Visit&& visit) {
    layer.fields(visit);
    visit("", "expert_ids", expert_ids);
    visit("", "shared", shared);
    visit("", "shared_weight", shared_weight);
    visit("", "keep_h", keep_h);
    visit("", "deterministic", deterministic);
  }
};

void check_ids(const ForwardArguments& arguments) {
  const LayerArguments& layer = arguments.layer;
  MOEFUSE_REQUIRE(
      layer.offs ? !arguments.expert_ids && !arguments.shared : arguments.expert_ids && layer.expert_weights,
      "the layer needs either offs, or expert_ids and expert_weights");
  if (layer.offs) return;
  check_slots("expert_ids", *arguments.expert_ids, layer.x);
  Argument("expert_ids", *arguments.expert_ids).is_index();
  Argument("expert_weights", *layer.expert_weights)
      .has_shape(sizes_of(*arguments.expert_ids), "[..., k], like expert_ids");
}

// The results of the two projections, and each adapter's thin factor.
struct Projected {
  Tensor rows, gate_up_thin, down_thin;
};

// Writes h too, if there is a place for it.
Projected run_experts(Rows& rows, Tensor* h) {
  const Layer& layer = rows.layer;
  Input act = {rows.empty(layer.hidden.units)};
  const Tensor gate_up_thin = [&] {
    Input x = rows.of_tokens(layer.x);
    if (layer.scale_inputs) x = rows.sorted(x, rows.weights());
    // Skipped rows must not be old memory where h leaves the operator, or where all of act is read.
    const Rest rest = h || layer.down.w.is_panels() ? Rest::kZeros : Rest::kSkipped;
    const Tensor thin = ThinProducts::of_a(rows, x, layer.gate_up.lora).thin();
    project(rows, x, thin, layer.gate_up, Pass::kForward, rest,
            Activate{layer.hidden, h ? h->data_ptr() : nullptr, act.values.data_ptr()}, h);
    return thin;
  }();

  rows.ends_settled = true;
  Tensor out = rows.empty(layer.width);
  const Tensor down_thin = ThinProducts::of_a(rows, act, layer.down.lora).thin();
  // With a plan it is the combine that weighs the rows.
  const bool weighs = layer.offs && layer.expert_weights && !layer.scale_inputs;
  const OptionalTensor weights = weighs ? OptionalTensor(rows.weights()) : std::nullopt;
  project(rows, act, down_thin, layer.down, Pass::kForward, layer.offs ? Rest::kZeros : Rest::kSkipped,
          Store{DenseResult::of_rows(floats(out), layer.width), data_of(weights)}, weighs ? nullptr : &out);
  return {out, gate_up_thin, down_thin};
}

// Returns the output, and for backward h, the plan and the adapters' thin factors. h has no rows unless `keep_h`.
std::vector<Tensor> forward(ForwardArguments& arguments) {
  check_ids(arguments);
  const Layer layer(std::move(arguments.layer));
  const Tensor& x = layer.x;
  if (arguments.shared)
    layer.check_operand(
        Argument("shared", *arguments.shared).has_shape(sizes_of(x), "[..., H], like x").is_with({"x", x}));

  Device device(x);
  const Tensor plan = empty(x, {layer.plan_size()}, ScalarType::Int);
  Tensor h = empty(x, {arguments.keep_h ? layer.rows() : 0, layer.hidden.width()}, layer.type);
  Tensor* const kept_h = arguments.keep_h ? &h : nullptr;
  Rows rows(device, layer, plan);
  rows.in_order = arguments.keep_h || arguments.deterministic;
  if (layer.offs) {
    const auto [out, gate_up_thin, down_thin] = run_experts(rows, kept_h);
    return {out, h, plan, gate_up_thin, down_thin};
  }

  const Tensor ids = as_dense(*arguments.expert_ids);
  const OptionalTensor weights = layer.scale_inputs ? std::nullopt : as_dense(layer.expert_weights);
  const OptionalTensor shared = as_dense(arguments.shared);
  const Sort sort = {indices(ids), *rows.plan};
  const auto combine = [&](Floats from, const Tensor& out) {
    return Combine{
        *rows.plan, layer.width, from, floats(out), floats(weights), floats(shared), arguments.shared_weight};
  };
  if (!arguments.keep_h && !(rows.by_torch && rows.in_order) && has_few_tokens(layer, rows.in_order)) {
    const Tensor out = empty(x, sizes_of(x), layer.type);
    run_few_tokens(device, layer, sort, combine({}, out));
    return {out, h, plan, rows.empty(0), rows.empty(0)};
  }

  device.run(sort);
  if (layer.slots() <= layer.experts) rows.forecast = {indices(ids), layer.slots()};
  const Projected projected = run_experts(rows, kept_h);
  const Tensor out = empty(x, sizes_of(x), layer.type);
  device.run(combine(floats(projected.rows), out));
  return {out, h, plan, projected.gate_up_thin, projected.down_thin};
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(("_experts" + schema_of<ForwardArguments>() +
               " -> (Tensor out, Tensor h, Tensor plan, Tensor gate_up_thin, Tensor down_thin)")
                  .c_str());
}

MOEFUSE_KERNELS(library) { library.impl("_experts", boxed<ForwardArguments, forward>); }

}  // namespace moefuse::ops
