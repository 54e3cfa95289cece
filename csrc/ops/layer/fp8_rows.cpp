// The casts of activations and of their gradients.
#include "common/overrides.h"
#include "ops/layer/fp8.h"

namespace moefuse::ops {
namespace {

constexpr int kPairsInBlock = kFp8Block / 2;

// Transposing the tokens' side costs time in proportion to H, and FP8 saves it in proportion to H x I.
constexpr int kLeastUnitsForWgrad = 384;
// Each group's rows are rounded up to whole panels.
constexpr int kLeastRowsForWgrad = 2 * kFp8Block;
// The tensor cores keep about 14 bits of an FP8 sum. Over more rows than this, that would add to the casts' error.
constexpr int kMostRowsForWgrad = 1 << 17;

bool has_fp8_wgrad(const Layer& layer) {
  if (!layer.fp8 || layer.rows() == 0 || layer.experts == 0 || layer.tokens > kMostRowsForWgrad) return false;
  if (const int forced = overrides().fp8_wgrad; forced >= 0) return forced;
  return layer.hidden.units >= kLeastUnitsForWgrad && layer.rows() / layer.experts >= kLeastRowsForWgrad;
}

uint8_t* bytes_of(const Tensor& tensor) { return static_cast<uint8_t*>(tensor.data_ptr()); }
float* floats_of(const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }

}  // namespace

const Fp8Rows& in_fp8_rows(const Rows& rows, Input& input) {
  if (input.fp8) return *input.fp8;
  const Tensor& values = input.values;
  const int height = values.size(0);
  input.fp8 = {empty(values, sizes_of(values), ScalarType::Byte), empty(values, {height}, ScalarType::Float), false};
  rows.device.run(CastRows{height, input.width(), floats(values), values.stride(0), bytes_of(input.fp8->codes),
                           floats_of(input.fp8->scales), input.gather.index ? Order{} : rows.order});
  return *input.fp8;
}

const Panels& Fp8Panels::panels() {
  if (lists_) return panels_;
  const int most = Panels::most_for(rows_.order);
  lists_ = empty(rows_.layer.x, {2 * most + rows_.order.experts}, ScalarType::Int);
  auto* data = static_cast<int32_t*>(lists_->data_ptr());
  panels_ = {most, data + int64_t{2} * most, reinterpret_cast<Panels::Rows*>(data)};
  rows_.device.run(ListPanels{rows_.order, panels_});
  return panels_;
}

CastSlots Fp8Panels::start_cast(Input& slots, int dgrad_parts) {
  const int parts = std::max(dgrad_parts, 1);
  CastSlots cast = {rows_.order, panels(), parts, slots.width() / parts, floats(slots.values)};
  if (dgrad_parts) {
    const int height = rows_.order.rows, blocks = parts * cast.part_blocks();
    slots.fp8 = {empty(slots.values, {height, int64_t{blocks} * kFp8Block}, ScalarType::Byte),
                 empty(slots.values, {blocks, height}, ScalarType::Float), true};
    cast.row_codes = bytes_of(slots.fp8->codes);
    cast.row_scales = floats_of(slots.fp8->scales);
  }
  return cast;
}

void Fp8Panels::cast_for_dgrad(Input& slots, int parts) { rows_.device.run(start_cast(slots, parts)); }

std::optional<Fp8Wgrad> Fp8Panels::cast_for_wgrad(Input& tokens, Input& slots, int dgrad_parts) {
  if (!has_fp8_wgrad(rows_.layer)) return std::nullopt;
  const Fp8Rows& by_token = in_fp8_rows(rows_, tokens);
  const Tensor& x = rows_.layer.x;
  const int most = panels().most;
  Fp8Wgrad wgrad = {{{dtype_of(rows_.layer.type),
                      Split::kDepth,
                      rows_.order.experts,
                      0,
                      most * kPairsInBlock,
                      {tokens.width()},
                      {panels_.ends},
                      {}},
                     {}},
                    empty(x, {most, tokens.width(), kFp8Block}, ScalarType::Byte),
                    empty(x, {most, slots.width(), kFp8Block}, ScalarType::Byte),
                    empty(x, {most, slots.width()}, ScalarType::Float)};
  rows_.device.run(
      TransposeCodes{panels_, tokens.width(), bytes_of(by_token.codes), tokens.gather, bytes_of(wgrad.tokens)});
  CastSlots cast = start_cast(slots, dgrad_parts);
  cast.panel_codes = bytes_of(wgrad.slots), cast.panel_scales = floats_of(wgrad.slot_scales);
  cast.other_scales = floats_of(by_token.scales), cast.other_rows = tokens.gather;
  rows_.device.run(cast);
  return wgrad;
}

Fp8Product Fp8Wgrad::product(int first, int columns) const {
  Product pairs = shape;
  pairs.rows = columns;
  pairs.a = {bytes_of(slots) + int64_t{first} * kFp8Block, slots.stride(0) / 2, kPairsInBlock, 1};
  pairs.b = {bytes_of(tokens), tokens.stride(0) / 2, kPairsInBlock, 1};
  return {pairs, {floats_of(slot_scales) + first, slot_scales.stride(0)}, {}};
}

}  // namespace moefuse::ops
