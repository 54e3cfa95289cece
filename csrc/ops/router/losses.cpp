// The experts' counts, and the router's auxiliary losses with their gradient.
#include "ops/device.h"
#include "ops/library.h"
#include "ops/router/logits.h"

namespace moefuse::ops {
namespace {

Argument checked_ids(const Tensor& ids) {
  const Argument argument("ids", ids);
  argument.is_index();
  MOEFUSE_REQUIRE(ids.dim() >= 1, "ids must have shape [..., k], but has ", describe_shape(ids));
  check_limit("ids", "experts per token", last_size(ids), kMaxTopK);
  check_limit("ids", "slots", ids.numel(), kMaxRows);
  return argument;
}

void check_mask(const OptionalTensor& mask, const Tensor& logits, const Argument& anchor) {
  if (!mask) return;
  Argument("mask", *mask).has_type(ScalarType::Bool, "").has_shape(token_sizes(logits), "[...]").is_with(anchor);
}

Tensor count(Device& device, const Tensor& any_ids, int experts, TokenMask mask) {
  const Tensor ids = as_dense(any_ids), counts = empty(ids, {experts}, ScalarType::Long);
  const int tokens = count_rows(ids), top_k = last_size(ids);
  device.run(CountExperts{tokens, top_k, experts, indices(ids), mask, data_as<int64_t>(counts)});
  return counts;
}

Tensor count_experts(Tensor ids, int64_t experts) {
  checked_ids(ids);
  MOEFUSE_REQUIRE(experts >= 1 && experts <= kMaxExperts, "experts must be from 1 to ", kMaxExperts, ", but is ",
                  experts);
  Device device(ids);
  return count(device, ids, experts, {});
}

// The balance loss with ids, and the z-loss without. The other two results are for backward.
std::tuple<Tensor, Tensor, Tensor> router_loss(Tensor any_logits, OptionalTensor ids, OptionalTensor any_mask) {
  const Argument anchor = checked_logits(any_logits);
  if (ids) checked_ids(*ids).has_shape(slot_sizes(any_logits, last_size(*ids)), "[..., k]").is_with(anchor);
  check_mask(any_mask, any_logits, anchor);

  Device device(any_logits);
  const Tensor logits = as_dense(any_logits);
  const OptionalTensor mask = as_dense(any_mask);
  const TokenMask kept{data_as<uint8_t>(mask)};
  const Tensor counts = ids ? count(device, *ids, last_size(logits), kept) : empty(logits, {0}, ScalarType::Long);
  const ScalarType real = real_type(logits.scalar_type());
  const Tensor loss = empty(logits, {}, real), factor = empty(logits, {}, real);
  device.run(RouterLoss{logits_of(logits), kept, ids ? data_as<int64_t>(counts) : nullptr,
                        ids ? static_cast<int>(last_size(*ids)) : 0, floats(loss), floats(factor)});
  return {loss, factor, counts};
}

Tensor router_loss_backward(Tensor grad, Tensor any_logits, OptionalTensor any_mask, Tensor factor,
                            OptionalTensor any_counts) {
  const Argument anchor = checked_logits(any_logits);
  check_mask(any_mask, any_logits, anchor);
  Argument("grad", grad).is_float().has_rank(0, "[]").is_with(anchor);
  Argument("factor", factor).is_float().has_rank(0, "[]").is_with(anchor);
  if (any_counts) Argument("counts", *any_counts).is_index().has_shape({last_size(any_logits)}, "[E]").is_with(anchor);

  Device device(any_logits);
  const Tensor logits = as_dense(any_logits), d_logits = empty(logits, sizes_of(logits), logits.scalar_type());
  const OptionalTensor mask = as_dense(any_mask), counts = as_dense(any_counts, ScalarType::Long);
  device.run(RouterLossGrad{logits_of(logits), TokenMask{data_as<uint8_t>(mask)}, data_as<int64_t>(counts),
                            floats(grad), floats(factor), d_logits.data_ptr()});
  return d_logits;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def("_count_experts(Tensor ids, SymInt experts) -> Tensor");
  library.def("_router_loss(Tensor logits, Tensor? ids, Tensor? mask) -> (Tensor, Tensor, Tensor)");
  library.def(
      "_router_loss_backward(Tensor grad, Tensor logits, Tensor? mask, Tensor factor, Tensor? counts) -> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_count_experts", TORCH_BOX(&count_experts));
  library.impl("_router_loss", TORCH_BOX(&router_loss));
  library.impl("_router_loss_backward", TORCH_BOX(&router_loss_backward));
}

}  // namespace moefuse::ops
