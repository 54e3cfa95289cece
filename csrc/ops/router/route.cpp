// The router's choice of experts, and its gradient.
#include "ops/device.h"
#include "ops/library.h"
#include "ops/router/logits.h"

namespace moefuse::ops {
namespace {

Weighting checked_weighting(const Tensor& logits, int64_t k, bool softmax, bool renormalize, double scale) {
  MOEFUSE_REQUIRE(within(k, last_size(logits) + 1), "k must be from 0 to the ", last_size(logits),
                  " experts of logits, but is ", k);
  MOEFUSE_REQUIRE(k <= kMaxTopK, "k is ", k, ", but the limit is ", kMaxTopK);
  check_limit("logits", "slots (tokens times k)", count_rows(logits) * k, kMaxRows);
  return {static_cast<int>(k), softmax, renormalize, scale};
}

void check_groups(int64_t experts, int64_t k, std::optional<int64_t> groups, std::optional<int64_t> top_groups) {
  MOEFUSE_REQUIRE(groups.has_value() == top_groups.has_value(), "groups and top_groups go together, but only ",
                  groups ? "groups" : "top_groups", " is given");
  if (!groups) return;
  MOEFUSE_REQUIRE(*groups >= 1 && experts % *groups == 0, "groups must divide the ", experts, " experts, but is ",
                  *groups);
  const int64_t size = experts / *groups;
  MOEFUSE_REQUIRE(*top_groups >= 1 && *top_groups <= *groups, "top_groups must be from 1 to groups, ", *groups,
                  ", but is ", *top_groups);
  MOEFUSE_REQUIRE(size >= 2 || *top_groups == *groups, "groups must leave two of the ", experts,
                  " experts to rank each group by, but is ", *groups);
  MOEFUSE_REQUIRE(*top_groups * size >= k, "top_groups must leave k = ", k, " experts eligible, but is ", *top_groups,
                  ", which leaves ", *top_groups * size);
}

std::tuple<Tensor, Tensor> route(Tensor any_logits, int64_t k, bool softmax, bool renormalize, double scale,
                                 OptionalTensor any_bias, std::optional<int64_t> groups,
                                 std::optional<int64_t> top_groups, OptionalTensor expert_ids) {
  const Argument anchor = checked_logits(any_logits);
  const Weighting weighting = checked_weighting(any_logits, k, softmax, renormalize, scale);
  const Sizes slots = slot_sizes(any_logits, k);
  check_groups(last_size(any_logits), k, groups, top_groups);
  if (any_bias) Argument("bias", *any_bias).is_float().has_shape({last_size(any_logits)}, "[E]").is_with(anchor);
  if (expert_ids) Argument("expert_ids", *expert_ids).is_index().has_shape(slots, "[..., k]").is_with(anchor);

  Device device(any_logits);
  const ScalarType real = real_type(any_logits.scalar_type());
  const Tensor logits = as_dense(any_logits);
  const OptionalTensor bias = as_dense(any_bias, real), replay = as_dense(expert_ids);
  const Tensor weights = empty(logits, slots, real), ids = empty(logits, slots, ScalarType::Int);
  device.run(Route{logits_of(logits), weighting, data_of(bias), static_cast<int>(groups.value_or(1)),
                   static_cast<int>(top_groups.value_or(1)), replay ? indices(*replay) : Indices{}, weights.data_ptr(),
                   data_as<int32_t>(ids)});
  return {weights, ids};
}

Tensor route_backward(Tensor grad, Tensor any_logits, Tensor any_ids, int64_t k, bool softmax, bool renormalize,
                      double scale) {
  const Argument anchor = checked_logits(any_logits);
  const Weighting weighting = checked_weighting(any_logits, k, softmax, renormalize, scale);
  const Sizes slots = slot_sizes(any_logits, k);
  Argument("grad", grad).is_float().has_shape(slots, "[..., k]").is_with(anchor);
  Argument("ids", any_ids).has_type(ScalarType::Int, "").has_shape(slots, "[..., k]").is_with(anchor);

  Device device(any_logits);
  const Tensor logits = as_dense(any_logits), ids = as_dense(any_ids);
  const Tensor d_weights = as_dense(grad, real_type(logits.scalar_type()));
  const Tensor d_logits = empty(logits, sizes_of(logits), logits.scalar_type());
  device.run(RouteGrad{logits_of(logits), weighting, data_as<int32_t>(ids), d_weights.data_ptr(), d_logits.data_ptr()});
  return d_logits;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_route(Tensor logits, SymInt k, bool softmax, bool renormalize, float scale, Tensor? bias, int? groups, "
      "int? top_groups, Tensor? expert_ids) -> (Tensor, Tensor)");
  library.def(
      "_route_backward(Tensor grad, Tensor logits, Tensor ids, SymInt k, bool softmax, bool renormalize, float scale) "
      "-> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_route", TORCH_BOX(&route));
  library.impl("_route_backward", TORCH_BOX(&route_backward));
}

}  // namespace moefuse::ops
