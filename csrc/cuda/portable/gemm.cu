// The host's decisions for one launch: whether the operands suit, the tiles' height, the grid and the main loop.
#include "common/overrides.h"
#include "cuda/portable/launch.h"

namespace moefuse::cuda::portable {
namespace {

constexpr int kLowRows = 32;
constexpr int kManyGroups = 256;

// Strides count bytes. A line's address is one product of 32 by 32 bits.
bool can_copy(const void* data, int64_t line_stride, int64_t other_strides = 0) {
  return (reinterpret_cast<uintptr_t>(data) | line_stride | other_strides) % kChunkBytes == 0 && line_stride >> 32 == 0;
}

bool can_copy(const Operand& operand, int element_bytes) {
  const bool along_depth = lies_along_depth(operand);
  return (along_depth || operand.outer_stride == 1) &&
         can_copy(operand.data, (along_depth ? operand.outer_stride : operand.depth_stride) * element_bytes,
                  operand.group_stride * element_bytes);
}

template <class Epilogues>
bool is_transposed(const Epilogues& any) {
  return std::visit([](const auto& epilogue) { return transposes(epilogue); }, any);
}

// High tiles move the least data for their arithmetic. Low ones are better only where high ones would leave half of
// the multiprocessors idle.
int choose_rows(const Problem& product, int highest, int multiprocessors) {
  if (!lies_along_depth(product.a)) return highest;
  if (const int forced = overrides().slabs) return forced == 2 ? kLowRows : highest;
  const Tiling high(product, highest, kTileColumns / kSlab);
  return high.most_tiles(product) <= multiprocessors / 2 ? kLowRows : highest;
}

template <class AnyProduct, class Epilogues>
Launch prepare(const Context& context, const AnyProduct& product, const Epilogues& epilogue, int highest) {
  const int multiprocessors = context.gpu().multiprocessors;
  Tiling tiling(product, choose_rows(product, highest, multiprocessors), kTileColumns / kSlab);
  tiling.align_start = product.split == Split::kRows && !lies_along_depth(product.a);
  // The hardware balances the CTAs, the better the more there are. But each must first look at every group.
  const int64_t tiles = tiling.most_tiles(product);
  const int64_t balanced = multiprocessors * (product.groups > kManyGroups ? 8 : 32);
  const int64_t ctas = std::max(ceil_div(tiles, int64_t{kMostTiles}), std::min(tiles, balanced));
  const bool wide = std::visit([](auto each) { return kTakesSums<decltype(each)>; }, epilogue);
  return {tiling, {dim3(ctas), kThreads, kSharedBytes}, wide, is_transposed(epilogue)};
}

}  // namespace

bool can_load(const Product& product, const AnyEpilogue& epilogue) {
  const bool a_along = lies_along_depth(product.a), b_along = lies_along_depth(product.b);
  // An extension passes through the same main loop as the operands, so it must lie as they do.
  const int bytes = size_of(product.dtype);
  for (const auto& [depth, a, b] : product.extensions) {
    if (depth == 0) continue;
    if (!can_copy(a, bytes) || !can_copy(b, bytes) || lies_along_depth(a) != a_along || lies_along_depth(b) != b_along)
      return false;
  }
  if (is_transposed(epilogue) && (a_along || b_along || product.bias)) return false;
  if (product.gather.index && a_along != (product.split == Split::kRows)) return false;
  if (product.gather.index && !a_along && (b_along || product.rows % (kChunkBytes / 2) != 0)) return false;
  return product.depth == 0 ||
         (can_copy(product.a, bytes) && can_copy(product.b, bytes) && product.up_gap() % kChunkBytes == 0);
}

bool can_load(const QuantizedProduct& product, const QuantizedEpilogue&) {
  const QuantizedWeights& w = product.w;
  if (product.depth == 0) return true;
  return lies_along_depth(product.a) && can_copy(product.a, product.integer ? 1 : 2) &&
         can_copy(w.data, w.line_stride, w.panel_stride | w.group_stride) && w.width * sizeof(float) % kChunkBytes == 0;
}

void multiply(Context& context, const Product& product, const AnyEpilogue& epilogue) {
  Launch launch = prepare(context, product, epilogue, kTileRows);
  if (size_of(product.dtype) == 4) return launch_loop<FloatLoop<float, Lean>>(context, product, epilogue, launch);
  const bool is_lean = context.gpu().shared_bytes < 2 * kSharedBytes && !launch.wide;
  if (is_lean) launch.shape.shared_bytes = Lean::kSharedBytes;
  with_half_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    is_lean ? launch_loop<FloatLoop<T, Lean>>(context, product, epilogue, launch)
            : launch_loop<FloatLoop<T, Roomy>>(context, product, epilogue, launch);
  });
}

void multiply(Context& context, const QuantizedProduct& product, const QuantizedEpilogue& epilogue) {
  // Integer sums that are scaled span by span need a second set of registers.
  const bool two_sets = product.integer && !scales_last(product);
  const Launch launch = prepare(context, product, epilogue, two_sets ? kTileRows / 2 : kTileRows);
  if (product.integer) return launch_loop<QuantizedLoop<int8_t, false>>(context, product, epilogue, launch);
  with_half_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    product.transposed ? launch_loop<QuantizedLoop<T, true>>(context, product, epilogue, launch)
                       : launch_loop<QuantizedLoop<T, false>>(context, product, epilogue, launch);
  });
}

}  // namespace moefuse::cuda::portable
