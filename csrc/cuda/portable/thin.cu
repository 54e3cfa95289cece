// The thin GEMM: packed weights by a few rows, as in generation, where the time goes to reading the weights once.
//
// One token has few tiles, so each is cut into four CTAs, small enough for all to be resident at once and to spread
// evenly. A CTA has 32 columns that the epilogue needs together: two strips, each shared by two warps.
#include "cuda/portable/finish_rows.cuh"
#include "cuda/portable/gemm.h"
#include "cuda/portable/thin_strip.cuh"

namespace moefuse::cuda::portable {
namespace thin {
namespace {

using Epilogues = std::variant<Store, Activate>;

constexpr int kSlabs = 2, kStrip = 16, kQuarters = kSlab / kStrip;
constexpr int kThreads = 4 * kWarp;

union alignas(16) Shared {
  Table table;
  float sums[kRows][kSlabs * kSlab + 4];
};

template <class T, int kBits>
__device__ __forceinline__ void fill(Table& table, const Params& params) {
  const PackedMatrices& w = params.packed.w;
  const float per_unit = 1 / params.unit, own = w.codebook.value[lane_index() % 16];
  const auto value = [&](int code) {
    return ((kBits == 4 ? __shfl_sync(kAllLanes, own, code) : w.value_of(code, nullptr)) - w.usual_zero) * per_unit;
  };
#pragma unroll
  for (int byte = threadIdx.x; byte < 256; byte += kThreads) {
    const uint32_t entry =
        kBits == 4 ? narrow_pair<T>(value(byte % 16), value(byte / 16)) : narrow_pair<T>(value(byte), 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) reinterpret_cast<uint4*>(table[byte])[(byte + i) % 8] = {entry, entry, entry, entry};
  }
}

template <class T, int kBits, bool kHasZeros>
__global__ __launch_bounds__(kThreads, kHasZeros ? 4 : 6) void thin_gemm(const __grid_constant__ Params params,
                                                                         const __grid_constant__ Epilogues any) {
  __shared__ Shared shared;
  const Product& product = params.packed.product;
  if (!product.ends_settled) fill<T, kBits>(shared.table, params), await_inputs();
  const int index = blockIdx.x / kQuarters, quarter = blockIdx.x % kQuarters, warp = uniform(threadIdx.x / kWarp);
  const Tile tile = Scheduler(product, params.tiling).find(index / 2, index % 2);
  if (tile.done() || !tile.has_rows_from(0)) return await_inputs();

  const Activate* activate = std::get_if<Activate>(&any);
  const int column =
      lane_index() / 4 + (activate && activate->hidden.interleaved ? (2 * quarter + warp / 2) * kStrip
                                                                   : warp / 2 * kSlab + quarter * kStrip);
  Sums sums = {};
  if (tile.blocks > 0) {
    Strip<T, kBits, kHasZeros> strip(params, tile, column, warp % 2);  // It starts on the weights.
    if (product.ends_settled) fill<T, kBits>(shared.table, params), await_inputs();
    __syncthreads();
    strip.multiply(sums, shared.table);
  }
  await_inputs();
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    __syncthreads();
    if (turn != warp % 2) continue;
#pragma unroll
    for (int i = 0; i < 4 * kBatches; ++i) {
      float& place = shared.sums[i / 4 * kBatch + lane_index() % 4 * 2 + i % 2][column + i / 2 % 2 * 8];
      place = sums[i / 4][i % 4] + (turn > 0 ? place : 0);
    }
  }
  __syncthreads();
  with_epilogue(any, [&](const auto& epilogue) {
    finish_rows<T>(shared.sums, product, tile, tile.row0, op_of<T>(epilogue), quarter * kStrip, (quarter + 1) * kStrip);
  });
}

bool lies_in_chunks(const Operand& operand) {
  return operand.depth_stride == 1 && aligned_rows(operand.data, operand.outer_stride | operand.group_stride);
}

// A lane's 32 weights may have two scales, if those are in one word.
bool has_simple_scales(const PackedMatrices& w) {
  const int least_shift = w.bits == 4 && (w.zeros || w.scale_type.bytes == 4) ? 5 : 4;
  return w.has_scales_in_words() && w.column_shift() >= least_shift;
}

}  // namespace
}  // namespace thin

bool can_load(const PackedProduct& packed, const AnyEpilogue& epilogue) {
  using namespace thin;
  const auto& [product, w, backward, exact] = packed;
  for (const auto& [depth, a, b] : product.extensions) {
    if (depth > 0 && (depth % 8 != 0 || !lies_in_chunks(a) || !lies_in_chunks(b))) return false;
  }
  return !backward && !exact &&
         (std::holds_alternative<Store>(epilogue) || std::holds_alternative<Activate>(epilogue)) && w.groups > 0 &&
         w.rows > 0 && w.columns > 0 && int64_t{w.rows} * w.line_bytes() >> 31 == 0 &&
         w.line_bytes() % kLaneBytes == 0 && has_simple_scales(w) && lies_in_chunks(product.a);
}

void multiply(Context& context, const PackedProduct& packed, const AnyEpilogue& any) {
  using namespace thin;
  const auto& [product, w, backward, exact] = packed;
  const float unit = w.element == Element::kE4m3 ? 256 : w.element == Element::kE2m1 ? 4 : std::max(w.usual_zero, 1.f);
  const Params params = {packed, Tiling(product, kRows, kSlabs), w.column_shift(), unit};
  const Store* store = std::get_if<Store>(&any);
  const Epilogues epilogue = store ? Epilogues(*store) : std::get<Activate>(any);
  // Each group may leave one tile without a partner.
  const int64_t tiles = params.tiling.most_tiles(product) + std::min(product.groups + 1, product.rows);
  const bool nibbles = w.bits == 4, has_zeros = w.zeros;
  with_half_type(product.dtype, [&](auto type) {
    using T = decltype(type);
    launch(context, {dim3(tiles * kQuarters), kThreads},
           nibbles ? (has_zeros ? thin_gemm<T, 4, true> : thin_gemm<T, 4, false>)
                   : (has_zeros ? thin_gemm<T, 8, true> : thin_gemm<T, 8, false>),
           params, epilogue);
  });
}

}  // namespace moefuse::cuda::portable
