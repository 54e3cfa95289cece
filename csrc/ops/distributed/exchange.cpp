// Expert parallelism's operators: a token's copies for other ranks are planned, written, read on arrival, and summed.
#include <tuple>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/tensors.h"

namespace moefuse::ops {
namespace {

template <class T>
T* typed(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

void check_slots(const char* name, const Tensor& slots) {
  Argument(name, slots).has_rank(2, "[T, k]");
  check_limit(name, "choices for a token", slots.size(1), kMaxTopK);
  check_limit(name, "slots", std::max(slots.numel(), slots.size(0)), kMaxRows);
}

void check_rows(const char* name, const Tensor& rows) {
  Argument(name, rows).is_float().has_rank(2, "[rows, width]");
  check_limit(name, "columns", rows.size(1), kMaxWidth);
}

// `ids` is dense.
Choices choices_of(const Tensor& ids, int64_t experts_per_rank, int64_t ranks) {
  check_slots("expert_ids", ids);
  Argument("expert_ids", ids).is_index();
  MOEFUSE_REQUIRE(within(experts_per_rank - 1, kMaxExperts) && within(ranks - 1, kMaxExperts),
                  "the numbers of ranks and of experts on each must be from 1 to ", kMaxExperts, ", but are ", ranks,
                  " and ", experts_per_rank);
  return {indices(ids), int(ids.size(1)), int(experts_per_rank), int(ranks)};
}

// `plan` is dense.
Copies copies_of(const Tensor& plan) {
  check_slots("plan", plan);
  Argument("plan", plan).has_type(ScalarType::Int, "");
  return {int(plan.size(0)), int(plan.size(1)), typed<int32_t>(plan)};
}

// For bare values, into nothing yet. The tensors are dense.
SpreadCopies spread_of(const Tensor& plan, const Tensor& x, int64_t first_row, int64_t rows) {
  const Copies copies = copies_of(plan);
  check_rows("x", x);
  Argument("x", x).has_shape({copies.tokens, x.size(1)}, "[T, H]").is_with({"plan", plan});
  MOEFUSE_REQUIRE(within(first_row, kMaxRows) && within(rows, kMaxRows), "there cannot be ", rows, " rows from row ",
                  first_row, " on");
  const Envelope envelope = {int(x.size(1)), copies.top_k, dtype_of(x.scalar_type()), {}, false};
  return {copies, int(first_row), int(rows), envelope, x.data_ptr(), nullptr};
}

// Returns the plan, which is each slot's row or -1, and the numbers of rows by part and rank.
std::tuple<Tensor, Tensor> plan_copies(Tensor ids, int64_t experts_per_rank, int64_t ranks, std::vector<int64_t> cuts,
                                       int64_t own_rank) {
  Device device(ids);
  ids = as_dense(ids);
  const Choices choices = choices_of(ids, experts_per_rank, ranks);
  const int tokens = ids.size(0), slots = ids.numel(), parts = cuts.size() + 1 + (own_rank >= 0);
  check_limit("the exchange", "parts", parts, kMostParts);
  check_limit("the exchange", "parts times ranks", parts * ranks, kMaxExperts);
  MOEFUSE_REQUIRE(own_rank >= -1 && own_rank < ranks, "own_rank must be -1 or a rank, but is ", own_rank);

  const Tensor keys = empty(ids, {slots}, ScalarType::Int);
  const Tensor sorted = empty(ids, {Plan::size(parts * ranks, slots)}, ScalarType::Int);
  const Tensor plan = empty(ids, sizes_of(ids), ScalarType::Int), counts = empty(ids, {parts, ranks}, ScalarType::Long);
  KeyCopies key = {choices, slots, parts, {}, int(own_rank), typed<int32_t>(keys)};
  cuts.resize(kMostParts - 1, tokens);
  for (int i = 0; i < kMostParts - 1; ++i) key.cuts[i] = std::clamp<int64_t>(cuts[i], 0, tokens);
  const Sort sort = {indices(keys), {parts * choices.ranks, tokens, choices.top_k, typed<int32_t>(sorted)}};
  device.run(key);
  device.run(sort);
  device.run(ListCopies{sort.plan, typed<int32_t>(plan), typed<int64_t>(counts)});
  return {plan, counts};
}

Tensor spread_copies(Tensor plan, Tensor x, int64_t first_row, int64_t rows) {
  Device device(plan);
  plan = as_dense(plan), x = as_dense(x);
  SpreadCopies spread = spread_of(plan, x, first_row, rows);
  const Tensor out = empty(x, {rows, x.size(1)}, x.scalar_type());
  spread.out = typed<uint8_t>(out);
  device.run(spread);
  return out;
}

Tensor write_message(Tensor plan, Tensor x, int64_t first_row, int64_t rows, Tensor ids, Tensor weights,
                     int64_t experts_per_rank, int64_t ranks, bool fp8) {
  Argument("expert_ids", ids).has_shape(sizes_of(plan), "[T, k]").is_with({"plan", plan});
  Argument("expert_weights", weights).is_float().has_shape(sizes_of(plan), "[T, k]").is_with({"plan", plan});
  Device device(plan);
  plan = as_dense(plan), x = as_dense(x), ids = as_dense(ids), weights = as_dense(weights);
  SpreadCopies spread = spread_of(plan, x, first_row, rows);
  spread.choices = choices_of(ids, experts_per_rank, ranks), spread.weights = floats(weights);
  spread.envelope.weights_dtype = spread.weights.dtype, spread.envelope.fp8 = fp8;
  const Tensor message = empty(x, {rows, spread.envelope.size()}, ScalarType::Byte);
  spread.out = typed<uint8_t>(message);
  device.run(spread);
  return message;
}

// Returns x, the ids and the routing weights. x has no columns unless it had to be decoded.
std::tuple<Tensor, Tensor, Tensor> open_message(Tensor message, int64_t width, int64_t top_k, ScalarType type,
                                                ScalarType weights_type, bool fp8) {
  MOEFUSE_REQUIRE(
      within(width, kMaxWidth + 1) && within(top_k, kMaxTopK + 1) && is_float(type) && is_float(weights_type),
      "no message holds ", width, " values of ", describe(type), " and ", top_k, " of ", describe(weights_type));
  const Envelope envelope = {int(width), int(top_k), dtype_of(type), dtype_of(weights_type), fp8};
  Argument("message", message).has_type(ScalarType::Byte, "").has_rank(2, "[rows, bytes]");
  const int64_t rows = message.size(0);
  Argument("message", message).has_shape({rows, envelope.size()}, "[rows, bytes]");
  check_limit("message", "rows", rows, kMaxRows);

  Device device(message);
  message = as_dense(message);
  const Tensor x = empty(message, {rows, fp8 ? width : 0}, type), ids = empty(message, {rows, top_k}, ScalarType::Int);
  const Tensor weights = empty(message, {rows, top_k}, weights_type);
  device.run(
      OpenMessage{int(rows), envelope, typed<uint8_t>(message), x.data_ptr(), typed<int32_t>(ids), weights.data_ptr()});
  return {x, ids, weights};
}

Tensor sum_copies(Tensor plan, std::vector<Tensor> parts) {
  MOEFUSE_REQUIRE(within(int(parts.size()) - 1, kMostParts), "there must be from 1 to ", kMostParts,
                  " parts, but there are ", parts.size());
  for (const Tensor& part : parts) check_rows("a part", part);
  Device device(plan);
  plan = as_dense(plan);
  const Copies copies = copies_of(plan);
  const Tensor out = empty(plan, {copies.tokens, parts[0].size(1)}, parts[0].scalar_type());
  SumCopies sum = {copies, int(out.size(1)), floats(out)};
  int64_t rows = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    Argument("a part", parts[i])
        .has_type(out.scalar_type(), ", like the first")
        .has_shape({parts[i].size(0), sum.width}, "[rows, width]")
        .is_with({"plan", plan});
    parts[i] = as_dense(parts[i]);
    sum.parts[i] = parts[i].data_ptr(), sum.first_rows[i] = rows, sum.rows[i] = parts[i].size(0);
    check_limit("the parts", "rows", rows += parts[i].size(0), kMaxRows);
  }
  device.run(sum);
  return out;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_plan_copies(Tensor expert_ids, int experts_per_rank, int ranks, int[] cuts, int own_rank) -> (Tensor, Tensor)");
  library.def("_spread_copies(Tensor plan, Tensor x, SymInt first_row, SymInt rows) -> Tensor");
  library.def(
      "_write_message(Tensor plan, Tensor x, SymInt first_row, SymInt rows, Tensor expert_ids, Tensor expert_weights, "
      "int experts_per_rank, int ranks, bool fp8) -> Tensor");
  library.def(
      "_open_message(Tensor message, SymInt width, SymInt top_k, ScalarType dtype, ScalarType weights_dtype, bool fp8) "
      "-> (Tensor, Tensor, Tensor)");
  library.def("_sum_copies(Tensor plan, Tensor[] parts) -> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_plan_copies", TORCH_BOX(&plan_copies));
  library.impl("_spread_copies", TORCH_BOX(&spread_copies));
  library.impl("_write_message", TORCH_BOX(&write_message));
  library.impl("_open_message", TORCH_BOX(&open_message));
  library.impl("_sum_copies", TORCH_BOX(&sum_copies));
}

}  // namespace moefuse::ops
