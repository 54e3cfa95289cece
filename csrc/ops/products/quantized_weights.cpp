#include "ops/products/quantized_weights.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <numeric>

namespace moefuse::ops {
namespace {

// The layouts differ in rank. In bytes, plain is [E, K, N], prepacked [E, panels, K, 128], NZ [E, panels, K/16, 16,
// 32].
constexpr int kPlain = 3, kPrepacked = 4;
constexpr int kNzRows = 16;

int bits_of(const Tensor& w) { return w.scalar_type() == ScalarType::Char ? 8 : 4; }
int panel_shift_of(const Tensor& w) {
  return w.dim() == kPlain ? QuantizedWeights::kOnePanel : w.dim() == kPrepacked ? 7 : 5;
}

void check_layout(const char* name, const Tensor& w, int64_t depth, int64_t width) {
  const ScalarType type = w.scalar_type();
  MOEFUSE_REQUIRE(type == ScalarType::Char || type == ScalarType::Int, name,
                  " must be int8, or int32 words of int4, but is ", describe(type));
  MOEFUSE_REQUIRE(w.dim() >= 3 && w.dim() <= 5, name,
                  " must have shape [E, K, N], or be prepacked or in the NZ layout, but has ", describe_shape(w));
  const int per_element = bits_of(w) == 8 ? 1 : 8;
  const Argument argument(name, w);
  if (w.dim() == kPlain) {
    MOEFUSE_REQUIRE(width % per_element == 0, name, " holds int4, so N must be a multiple of 8, but is ", width);
    argument.has_shape({w.size(0), depth, width / per_element}, per_element == 1 ? "[E, K, N]" : "[E, K, N/8]");
    return;
  }
  const int panel_columns = (8 << panel_shift_of(w)) / bits_of(w);
  const int64_t panels = ceil_div(width, panel_columns), elements = panel_columns / per_element;
  if (w.dim() == kPrepacked) {
    argument.has_shape({w.size(0), panels, depth, elements}, "[E, panels, K, panel], as prepacked");
  } else {
    argument.has_shape({w.size(0), panels, ceil_div(depth, kNzRows), kNzRows, elements},
                       "[E, N/C0, K/16, 16, C0], as NZ");
  }
}

void check_factors(const char* name, const Tensor& factors, int64_t groups, int64_t depth, int64_t width,
                   const Argument& anchor) {
  const Argument argument(name, factors);
  argument.is_float().is_with(anchor);
  if (factors.dim() != 3) {
    argument.has_shape({groups, width}, "[E, G, N] or [E, N]");
    return;
  }
  const int64_t spans = factors.size(1);
  argument.has_shape({groups, spans, width}, "[E, G, N]");
  MOEFUSE_REQUIRE(spans == 1 || (spans > 0 && depth > 0 && depth % (spans * kSpanMultiple) == 0), name,
                  " must have G = 1, or K / G a multiple of ", kSpanMultiple, ", but G is ", spans, " and K is ",
                  depth);
}

int64_t spans_of(const OptionalTensor& factors) { return factors && factors->dim() == 3 ? factors->size(1) : 1; }

// Dense fp32, with `spans` of them for each column.
OptionalTensor as_factors(const OptionalTensor& factors, int64_t spans) {
  const int64_t own = spans_of(factors);
  if (!factors || own == spans) return as_dense(factors, ScalarType::Float);
  const int64_t groups = factors->size(0), width = factors->size(factors->dim() - 1);
  Tensor repeated = empty(*factors, {groups, own, spans / own, width}, ScalarType::Float);
  torch::stable::copy_(repeated, torch::stable::reshape(*factors, {groups, own, 1, width}));
  return torch::stable::reshape(repeated, {groups, spans, width});
}

}  // namespace

QuantizedArgument::QuantizedArgument(Names names, const Tensor& w, const OptionalTensor& scale,
                                     const OptionalTensor& offset, int64_t depth, int64_t width, const Argument& anchor)
    : w_(w), scale_(scale), offset_(offset), depth_(depth), width_(width) {
  Argument(names.w, w).is_with(anchor);
  MOEFUSE_REQUIRE(width >= 0, names.w, " cannot have ", width, " columns");
  check_layout(names.w, w, depth, width);
  check_limit(names.w, "experts", w.size(0), kMaxExperts);
  check_limit(names.w, "rows", depth, kMaxWidth / 8);
  check_limit(names.w, "columns", width, kMaxWidth / 8);
  if (scale) check_factors(names.scale, *scale, w.size(0), depth, width, anchor);
  if (offset) check_factors(names.offset, *offset, w.size(0), depth, width, anchor);
}

QuantizedProduct QuantizedArgument::product(const Tensor& rows, int count, Indices ends, ScalarType type,
                                            bool transposed) {
  const int spans = std::lcm(spans_of(scale_), spans_of(offset_)), groups = w_.size(0);
  scale_ = as_factors(scale_, spans), offset_ = as_factors(offset_, spans);
  w_ = w_.dim() == kPlain ? as_matrices(w_, w_.scalar_type(), false) : as_dense(w_);

  QuantizedProduct product{};
  product.dtype = dtype_of(type);
  product.split = Split::kRows;
  product.groups = groups;
  product.rows = count;
  product.depth = transposed ? width_ : depth_;
  product.columns.count = transposed ? depth_ : width_;
  product.ends = ends;
  product.a = keeping_rows(rows);

  QuantizedWeights& w = product.w;
  w.data = static_cast<const uint8_t*>(w_.data_ptr());
  w.bits = bits_of(w_), w.height = depth_, w.width = width_, w.panel_shift = panel_shift_of(w_);
  w.scale = static_cast<const float*>(data_of(scale_)), w.offset = static_cast<const float*>(data_of(offset_));
  w.spans = spans, w.span = std::max(depth_ / spans, 1);
  // An axis of one element may have any stride, so such strides are not read.
  if (w_.dim() == kPlain) {
    const int element = w.bits == 8 ? 1 : 4;
    w.panel_stride = w.line_stride = w_.stride(1) * element;
    w.group_stride = w_.stride(groups > 1 ? 0 : 1) * element;
  } else {
    w.line_stride = 1 << w.panel_shift;
    w.panel_stride = w.line_stride * (w_.dim() == kPrepacked ? depth_ : round_up(depth_, kNzRows));
    w.group_stride = w.panel_stride * w_.size(1);
  }
  product.transposed = transposed;
  product.integer = rows.scalar_type() == ScalarType::Char;
  product.expected_rows = count / std::max(groups, 1);
  return product;
}

}  // namespace moefuse::ops
