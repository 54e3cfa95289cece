// The product for few samples, where the time goes to reading the weight. A CTA has 32 samples of one line, or of one
// strip of a wider line. Its warps share the line's blocks, so that very many loads are in flight, and their sums are
// added in a fixed order.
#include <algorithm>

#include "cuda/block_sparse/direct_worker.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kMostWarps = 8, kMostResident = 3;
#if __CUDA_ARCH__ == 900
constexpr int kResident = kMostResident;
#else
constexpr int kResident = 2;  // There is no shared memory for more.
#endif
constexpr int kLargestGroup = 8;  // of sample tiles

// Asks L2 for the first blocks of a line, or for one of `parts` of each, while the kernel before still runs. That
// one may yet change what is read here, which therefore must not stay in L1.
template <class T>
__device__ __forceinline__ void prefetch_line(const SparseProduct& product, int line, int part, int parts) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPrefetchedBytes = 24 << 10;  // More would not stay in L2 until they are read.
  const BlockLines& lines = product.lines();
  if (!within(line, lines.count)) return;
  const int64_t begin = __ldcg(lines.starts + line), length = __ldcg(lines.starts + line + 1) - begin;
  const int bytes = product.plan.size * product.plan.size * sizeof(T) / parts;
  const int turn = lane_index() * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t entry = begin + turn;
  if (turn >= length || turn * bytes >= kPrefetchedBytes || !within(entry, int64_t{product.plan.blocks})) return;
  const int block = __ldcg(&lines.entries[entry].block);
  if (!within(block, product.plan.blocks)) return;
  if (product.gate && __ldcg(static_cast<const float*>(product.gate) + block) == 0) return;
  const char* from = static_cast<const char*>(product.w) + (int64_t{block} * parts + part) * bytes;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

template <class T, int kWidth, bool kBySamples, bool kTransposed>
__global__ __launch_bounds__(kMostWarps* kWarp, sizeof(T) == 2 ? kResident : 2) void multiply_lines(
    const __grid_constant__ SparseProduct product, int group, bool by_size) {
  using Work = Worker<T, kWidth, kBySamples, kTransposed>;
  extern __shared__ __align__(128) uint8_t bytes[];
  auto* memories = reinterpret_cast<typename Work::Memory*>(bytes);
  const BlockLines& lines = kTransposed ? product.plan.rows : product.plan.columns;
  const int size = kWidth < kStrip ? kWidth : product.plan.size, warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;
  // The samples of a group count fastest and then the strips, so that L2 keeps both operands for their next readers.
  const int parts = size / kWidth, strips = lines.count * parts, strip = blockIdx.x / group % strips;
  const int sample0 = (blockIdx.x / group / strips * group + blockIdx.x % group) * kDirectSamples;
  const int rank = strip / parts, column0 = strip % parts * kWidth;
  if (kWidth == kStrip && product.samples <= kDirectSamples)
    prefetch_line<T>(product, by_size ? __ldcg(lines.by_size + rank) : rank, strip % parts, parts);
  await_inputs();
  const int line = by_size ? lines.by_size[rank] : rank;
  if (!within(line, lines.count) || sample0 >= product.samples) return;

  const EntryRange range(product, line, 1);
  const int pieces = min(range.end - range.begin, lines.length) * (size / Work::kPieceDepth);
  const int batches = ceil_div(pieces, Work::kPieces);
  const auto start_of = [&](int turn) { return min(batches * turn / warps * Work::kPieces, pieces); };
  if (lane_index() == 0)
    memories[warp].share = {range.begin, start_of(warp + 1), column0, line * size + column0, sample0};
  __syncwarp();
  Work{product, memories[warp]}.run(start_of(warp));
  __syncthreads();

  for (int i = 4 * threadIdx.x; i < kDirectSamples * kWidth; i += 4 * blockDim.x) {
    const int down = i / Work::kAcross, across = i % Work::kAcross;
    const int sample = memories->share.sample0 + (kBySamples ? down : across);
    const int feature = memories->share.feature0 + (kBySamples ? across : down);
    if (sample >= product.samples) continue;
    float total[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      total[j] = product.bias ? widen(static_cast<const T*>(product.bias)[feature + kBySamples * j]) : 0;
    for (int other = 0; other < warps; ++other) {
      const auto part = load<float, 4>(memories[other].sums[down], across);
#pragma unroll
      for (int j = 0; j < 4; ++j) total[j] += part[j];
    }
    store(const_cast<void*>(product.y.data), sample * product.y.sample_stride + feature * product.y.feature_stride,
          Pack<T, 4>::round(total));
  }
}

}  // namespace

void multiply_directly(Context& context, const SparseProduct& product) {
  const Gpu& gpu = context.gpu();
  const int size = product.plan.size, lines = product.lines().count;
  const int tiles = ceil_div(product.samples, kDirectSamples);
  const int groups = ceil_div(tiles, kLargestGroup), group = ceil_div(tiles, groups);
  const int ctas = lines * ceil_div(size, kStrip) * groups * group;
  with_variant(product.dtype, size, product.x, [&](auto type, auto width, auto by_samples) {
    with_flag(product.transposed, [&](auto transposed) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value;
      constexpr bool kBySamples = decltype(by_samples)::value, kTransposed = decltype(transposed)::value;
      constexpr int kBytes = sizeof(typename Worker<T, kWidth, kBySamples, kTransposed>::Memory);
      static_assert(kMostWarps * kBytes <= kLeastSharedBytes, "more shared memory than some GPUs have");
      // Lines are split until the GPU is full, or a warp has only a few batches.
      constexpr int kFewBatches = 4;
      const int64_t batches = int64_t{product.plan.blocks} * size * sizeof(T) / kBatchBytes / lines;
      const int room = gpu.multiprocessors * std::min(kMostResident * kMostWarps, gpu.shared_bytes / kBytes);
      const int warps = std::clamp<int64_t>(std::max<int64_t>(room / ctas, batches / kFewBatches), 2, kMostWarps);
      // The order matters only if some CTAs must wait, and costs a dependent load.
      launch(context, {dim3(ctas), dim3(warps * kWarp), warps * kBytes},
             multiply_lines<T, kWidth, kBySamples, kTransposed>, product, group, ctas > room / warps);
    });
  });
}

}  // namespace moefuse::cuda::block_sparse
