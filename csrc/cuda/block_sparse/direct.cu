// The product for few samples, where the time goes to reading the weight. A CTA has 32 samples of one line, or of one
// strip of a wider line. Each warp takes a share of the line's blocks through a pipeline of its own, so that very many
// loads are in flight, and the warps' sums are added in a fixed order.
#include <algorithm>

#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kMostWarps = 8, kMostResident = 3;
#if __CUDA_ARCH__ == 900
constexpr int kResident = kMostResident;
#else
constexpr int kResident = 2;  // There is no shared memory for more.
#endif
constexpr int kLargestGroup = 8;
constexpr int kBatchBytes = 64;  // of depth, from one block or several

// The part of an open block that lies within one batch.
struct alignas(16) Piece {
  int feature;  // of x
  float gate;
  int64_t w_offset;
};

// A warp's work, which it has no registers to keep in.
struct Share {
  int first_entry;  // of the line
  int end;          // of the warp's pieces, which are counted along the line
  int column0;      // of the strip, within its blocks
  int feature0;     // of the strip, within y
  int sample0;
};

// One operand of a batch in shared memory. Its lines run the way they do in global memory.
template <class T, int kOuter, bool kDepthIsContiguous>
struct Operand {
  static constexpr int kBytes = kOuter * kBatchBytes, kLine = kDepthIsContiguous ? kBatchBytes : kOuter * sizeof(T);

  uint32_t address;

  static __device__ __forceinline__ uint32_t offset(uint32_t outer, uint32_t depth) {
    return kDepthIsContiguous ? swizzled<kLine>(outer, depth * sizeof(T)) : swizzled<kLine>(depth, outer * sizeof(T));
  }

  // What an instruction takes of kOctets times 8 outer places.
  template <int kOctets>
  __device__ __forceinline__ Fragment<T, 2 * kOctets> read(uint32_t outer0, uint32_t depth0) const {
    using Loads = Matrices<T, kDepthIsContiguous, 2 * kOctets>;
    const auto at = [](uint32_t matrix, uint32_t outer, uint32_t depth) {
      return offset(matrix % kOctets * 8 | outer, matrix / kOctets * kPack<T> | depth);
    };
    uint32_t words[2 * kOctets];
    Loads::load(words, shifted(address + Loads::lane_offset(at), offset(outer0, depth0)), at);
    return fragment<T>(words);
  }

  // Calls `copy(to, outer, depth)` for this lane's share of the packs.
  template <class Copy>
  __device__ __forceinline__ void fill(Copy copy) const {
    constexpr int kAcross = kLine / 16;
    const uint32_t line0 = threadIdx.x % kWarp / kAcross, place = threadIdx.x % kAcross * kPack<T>;
    const uint32_t first = address + swizzled<kLine>(line0, place * sizeof(T));
#pragma unroll
    for (int i = 0; i < kBytes / (16 * kWarp); ++i) {
      const uint32_t down = i * (kWarp / kAcross), line = down | line0;
      copy(shifted(first, swizzled<kLine>(down, 0)), kDepthIsContiguous ? line : place,
           kDepthIsContiguous ? place : line);
    }
  }
};

// The gate is applied in fp32, whose range it may need.
template <class Rows, class Columns>
__device__ __forceinline__ void add_gated(float (&sums)[4], const Rows& rows, const Columns& columns, int index,
                                          float gate) {
  float part[4] = {};
  accumulate(part, rows, columns, index);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += gate * part[i];
}

// Asks L2 for the first blocks of a line, or for one of `parts` of each, all at once and while the kernel before still
// runs. That one may yet change what is read here, which therefore must not stay in L1.
template <class T>
__device__ __forceinline__ void prefetch_line(const SparseProduct& product, int line, int part, int parts) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPrefetchedBytes = 32 << 10;  // More would push out of L2 what that kernel needs.
  const BlockLines& lines = product.lines();
  if (!within(line, lines.count)) return;
  const int bytes = product.plan.size * product.plan.size * sizeof(T) / parts;
  const int turn = lane_index() * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t entry = int64_t{__ldcg(lines.starts + line)} + turn;
  if (entry >= __ldcg(lines.starts + line + 1) || !within(entry, int64_t{product.plan.blocks}) ||
      turn * bytes >= kPrefetchedBytes)
    return;
  const int block = __ldcg(&lines.entries[entry].block);
  if (!within(block, product.plan.blocks) ||
      (product.gate && __ldcg(static_cast<const float*>(product.gate) + block) == 0))
    return;
  const char* from = static_cast<const char*>(product.w) + (int64_t{block} * parts + part) * bytes;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

template <class T, int kWidth, bool kBySamples, bool kTransposed>
struct Worker {
  using X = Operand<T, kDirectSamples, kBySamples>;
  using W = Operand<T, kWidth, kTransposed>;
  static constexpr int kBatchDepth = kBatchBytes / sizeof(T), kPieceDepth = std::min(kWidth, kBatchDepth);
  static constexpr int kPieces = kBatchDepth / kPieceDepth;  // in a batch
  static constexpr int kStages = 2, kStageBytes = X::kBytes + W::kBytes;
  // The sums lie as y does, padded against bank conflicts.
  static constexpr int kAcross = kBySamples ? kWidth : kDirectSamples, kPitch = kAcross + (kBySamples ? 8 : 4);

  struct alignas(128) Memory {
    union {
      uint8_t stages[kStages][kStageBytes];
      float sums[kDirectSamples * kWidth / kAcross][kPitch];
    };
    Piece pieces[kWarp];
    Share share;
  };

  const SparseProduct& product;
  Memory& memory;
  float sums[kDirectSamples / 16][kWidth / 8][4] = {};

  // Lists the open ones of up to 32 pieces, and returns how many they are.
  __device__ __forceinline__ int list(int first) {
    const BlockLines::Entry* entries = product.lines().entries + memory.share.first_entry;
    const int end = memory.share.end, column0 = memory.share.column0;
    const int size = kWidth < kStrip ? kWidth : product.plan.size, depth = (first + lane_index()) * kPieceDepth;
    const auto entry = first + lane_index() < end ? entries[depth >> __ffs(size) - 1] : BlockLines::Entry{-1, -1};
    const float gate = gate_of(product, entry);
    const uint32_t open = __ballot_sync(kAllLanes, gate != 0);
    if (gate != 0) {
      const int inner = depth & size - 1, offset = kTransposed ? column0 * size + inner : inner * size + column0;
      memory.pieces[__popc(open & (1u << lane_index()) - 1)] = {entry.position * size + inner, gate,
                                                                int64_t{entry.block} * (size * size) + offset};
    }
    __syncwarp();
    return __popc(open);
  }

  // Beyond the last piece a batch is filled with zeros.
  __device__ __forceinline__ void fetch(uint32_t batch, int count) const {
    if (batch * kPieces < count) {
      const uint32_t stage = shared_address(memory.stages[batch % kStages]);
      const int size = kWidth < kStrip ? kWidth : product.plan.size;
      const Piece* pieces = memory.pieces + batch * kPieces;
      const int sample0 = memory.share.sample0, left = kPieces == 1 ? 1 : count - batch * kPieces;
      W{stage + X::kBytes}.fill([&](uint32_t to, uint32_t column, uint32_t depth) {
        const int piece = depth / kPieceDepth, inner = depth % kPieceDepth;
        const T* from = static_cast<const T*>(product.w) + pieces[min(piece, left - 1)].w_offset;
        copy_chunk_start(to, from + uint32_t(kTransposed ? column * size + inner : inner * size + column),
                         piece < left ? 16 : 0);
      });
      X{stage}.fill([&](uint32_t to, uint32_t outer, uint32_t depth) {
        const int piece = depth / kPieceDepth, feature = pieces[min(piece, left - 1)].feature + depth % kPieceDepth,
                  sample = sample0 + outer;
        const int stride = kBySamples ? product.x.sample_stride : product.x.feature_stride;
        const int64_t index = kBySamples ? int64_t{sample} * stride + feature : int64_t{feature} * stride + sample;
        const int samples = piece < left ? max(product.samples - sample, 0) : 0;
        copy_chunk_start(to, static_cast<const T*>(product.x.data) + index,
                         kBySamples ? (samples ? 16 : 0) : min(samples, kPack<T>) * sizeof(T));
      });
    }
    commit_copies();
  }

  __device__ __forceinline__ void multiply(uint32_t batch, int count) {
    const X x{shared_address(memory.stages[batch % kStages])};
    const W w{x.address + X::kBytes};
#pragma unroll(kWidth < kStrip ? 2 : 1)
    for (int depth0 = 0; depth0 < kBatchDepth; depth0 += kDepth<T>) {
      const Fragment<T, 4> rows[] = {x.template read<2>(0, depth0), x.template read<2>(16, depth0)};
      const int piece = batch * kPieces + depth0 / kPieceDepth;
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        const auto columns = w.template read<1>(8 * octet, depth0);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          if constexpr (kPieceDepth >= kDepth<T>) {
            add_gated(sums[tile][octet], rows[tile], columns, 0, gate_at(piece, count));
          } else {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              const Fragment<T, 2> short_rows = {{rows[tile].word[2 * half], rows[tile].word[2 * half + 1]}};
              add_gated(sums[tile][octet], short_rows, columns, half, gate_at(piece + half, count));
            }
          }
        }
      }
    }
  }

  __device__ __forceinline__ float gate_at(int piece, int count) const {
    return kPieces == 1 || piece < count ? memory.pieces[piece].gate : 0.f;
  }

  __device__ __forceinline__ void run(int begin) {
    for (int first = begin; first < memory.share.end; first += kWarp) {
      const int count = list(first), batches = ceil_div(count, kPieces);
#pragma unroll 1
      for (int batch = -kStages; batch < batches; ++batch) {
        if (batch >= 0) {
          wait_for_copies<kStages - 1>();
          __syncwarp();
          multiply(batch, count);
          __syncwarp();
        }
        fetch(batch + kStages, count);
      }
    }
#pragma unroll
    for (int i = 0; i < kDirectSamples * kWidth / kWarp; ++i) {
      const int tile = i / 4 / (kWidth / 8), octet = i / 4 % (kWidth / 8);
      const int sample = 16 * tile + i % 4 / 2 * 8 + lane_index() / 4,
                column = 8 * octet + lane_index() % 4 * 2 + i % 2;
      (kBySamples ? memory.sums[sample][column] : memory.sums[column][sample]) = sums[tile][octet][i % 4];
    }
  }
};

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
  if (sample0 == 0) prefetch_line<T>(product, by_size ? __ldcg(lines.by_size + rank) : rank, strip % parts, parts);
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
    const int sample = memories->share.sample0 + (kBySamples ? down : across),
              feature = memories->share.feature0 + (kBySamples ? across : down);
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

void multiply_directly(Context& context, const SparseProduct& product, Means means) {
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
      // Lines are split until the GPU is full, or a warp has only a few batches.
      constexpr int kFewBatches = 4;
      const int64_t batches = int64_t{product.plan.blocks} * size * sizeof(T) / kBatchBytes / lines;
      const int room =
          context.gpu().multiprocessors * std::min(kMostResident * kMostWarps, means.shared_bytes / kBytes);
      const int warps = std::clamp<int64_t>(std::max<int64_t>(room / ctas, batches / kFewBatches), 2, kMostWarps);
      // The order matters only if some CTAs must wait, and costs a dependent load.
      launch(context, {dim3(ctas), dim3(warps * kWarp), warps * kBytes},
             multiply_lines<T, kWidth, kBySamples, kTransposed>, product, group, ctas > room / warps);
    });
  });
}

}  // namespace moefuse::cuda::block_sparse
