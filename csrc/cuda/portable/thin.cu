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
  Stage rings[kThreads / kWarp][kStages];
  float sums[kRows][kSlabs * kSlab + 4];
};

template <class T>
__global__ __launch_bounds__(kThreads, 6) void thin_gemm(const __grid_constant__ Params params,
                                                         const __grid_constant__ Epilogues any) {
  __shared__ Shared shared;
  const Product& product = params.packed.product;
  if (!product.ends_settled) await_inputs();
  const int index = blockIdx.x / kQuarters, quarter = blockIdx.x % kQuarters, warp = uniform(threadIdx.x / kWarp);
  const Tile tile = Scheduler(product, params.tiling).find(index / 2, index % 2);
  if (tile.done() || !tile.has_rows_from(0)) return await_inputs();

  const Activate* activate = std::get_if<Activate>(&any);
  const int column =
      lane_index() / 4 + (activate && activate->hidden.interleaved ? (2 * quarter + warp / 2) * kStrip
                                                                   : warp / 2 * kSlab + quarter * kStrip);
  Sums sums = {};
  if (tile.blocks > 0) {
    Strip<T> strip(params, tile, shared.rings[warp], column, warp % 2);
    await_inputs();
    with_decoder<T>(params.packed.w, [&](auto decoder) {
      using Decoder = decltype(decoder);
      tile.has_rows_from(kBatch) ? strip.template multiply<Decoder, kBatches>(sums)
                                 : strip.template multiply<Decoder, 1>(sums);
    });
    if (warp % 2) strip.add_extensions(sums);
    wait_for_all_copies();  // The last ones bring only zeros, but to where the sums are about to go.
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

}  // namespace
}  // namespace thin

bool can_load(const PackedProduct& packed, const AnyEpilogue& epilogue) {
  using namespace thin;
  const auto& [product, w, backward, in_order] = packed;
  for (const auto& [depth, a, b] : product.extensions) {
    if (depth > 0 && (depth % 8 != 0 || !lies_in_chunks(a) || !lies_in_chunks(b))) return false;
  }
  return !backward && !in_order &&
         (std::holds_alternative<Store>(epilogue) || std::holds_alternative<Activate>(epilogue)) &&
         w.comes_in_chunks() && lies_in_chunks(product.a);
}

void multiply(Context& context, const PackedProduct& packed, const AnyEpilogue& any) {
  using namespace thin;
  const Product& product = packed.product;
  const Params params = {packed, Tiling(product, kRows, kSlabs), packed.w.column_shift()};
  const Store* store = std::get_if<Store>(&any);
  const Epilogues epilogue = store ? Epilogues(*store) : std::get<Activate>(any);
  // Each group may leave one tile without a partner.
  const int64_t tiles = params.tiling.most_tiles(product) + std::min(product.groups + 1, product.rows);
  with_half_type(product.dtype, [&](auto type) {
    launch(context, {dim3(tiles * kQuarters), kThreads}, thin_gemm<decltype(type)>, params, epilogue);
  });
}

}  // namespace moefuse::cuda::portable
