// The product for few samples, where the time goes to reading the weight. A CTA has 32 samples of one line, or of one
// strip of a wider line. Each warp takes a share of the line's blocks through a pipeline of its own, so that very many
// loads are in flight, and the warps' sums are added in a fixed order.
#include <algorithm>

#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/kernels.h"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kMostWarps = 8, kResident = 3;
constexpr int kBatchBytes = 64;  // of depth, from one block or several

// The part of an open block that lies within one batch.
struct alignas(16) Piece {
  int feature;  // of x
  float gate;
  int64_t w_offset;
};

// One operand of a batch in shared memory. Its lines run the way they do in global memory.
template <class T, int kOuter, bool kDepthIsContiguous>
struct Operand {
  static constexpr int kBytes = kOuter * kBatchBytes, kLine = kDepthIsContiguous ? kBatchBytes : kOuter * sizeof(T);

  uint32_t address;

  __device__ __forceinline__ uint32_t at(uint32_t outer, uint32_t depth) const {
    return address +
           (kDepthIsContiguous ? swizzled<kLine>(outer, depth * sizeof(T)) : swizzled<kLine>(depth, outer * sizeof(T)));
  }

  // Calls `copy(to, outer, depth)` for this lane's share of the packs.
  template <class Copy>
  __device__ __forceinline__ void fill(Copy copy) const {
    constexpr int kAcross = kLine / 16;
#pragma unroll
    for (int i = 0; i < kBytes / (16 * kWarp); ++i) {
      const uint32_t line = i * (kWarp / kAcross) | threadIdx.x % kWarp / kAcross,
                     place = threadIdx.x % kAcross * kPack<T>;
      copy(address + swizzled<kLine>(line, place * sizeof(T)), kDepthIsContiguous ? line : place,
           kDepthIsContiguous ? place : line);
    }
  }
};

template <class T, int kWidth, bool kBySamples, bool kTransposed>
struct Worker {
  using X = Operand<T, kDirectSamples, kBySamples>;
  using W = Operand<T, kWidth, kTransposed>;
  static constexpr int kBatchDepth = kBatchBytes / sizeof(T), kPieceDepth = std::min(kWidth, kBatchDepth);
  static constexpr int kPieces = kBatchDepth / kPieceDepth;  // in a batch
  static constexpr int kStages = 2, kStageBytes = X::kBytes + W::kBytes;
  // The sums lie as y does, padded against bank conflicts.
  static constexpr int kAcross = kBySamples ? kWidth : kDirectSamples, kPitch = kAcross + (kBySamples ? 8 : 4);

  struct Memory {
    union {
      uint8_t stages[kStages][kStageBytes];
      float sums[kDirectSamples * kWidth / kAcross][kPitch];
    };
    Piece pieces[kWarp];
  };

  const SparseProduct& product;
  Memory& memory;
  int sample0;
  float sums[kDirectSamples / 16][kWidth / 8][4] = {};

  // Lists the open ones of up to 32 pieces, which are counted along the line, and returns how many they are.
  __device__ __forceinline__ int list(const BlockLines::Entry* entries, int first, int end, int column0) {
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
      const int left = count - batch * kPieces;
      W{stage + X::kBytes}.fill([&](uint32_t to, uint32_t column, uint32_t depth) {
        const int piece = depth / kPieceDepth, inner = depth % kPieceDepth;
        const T* from = static_cast<const T*>(product.w) + pieces[min(piece, left - 1)].w_offset;
        copy_chunk_start(to, from + (kTransposed ? column * size + inner : inner * size + column),
                         piece < left ? 16 : 0);
      });
      X{stage}.fill([&](uint32_t to, uint32_t outer, uint32_t depth) {
        const int piece = depth / kPieceDepth, feature = pieces[min(piece, left - 1)].feature + depth % kPieceDepth,
                  sample = sample0 + outer;
        const int64_t index =
            kBySamples ? sample * product.x.sample_stride + feature : feature * product.x.feature_stride + sample;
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
#pragma unroll
    for (int depth0 = 0; depth0 < kBatchDepth; depth0 += kDepth<T>) {
      Fragment<T, 4> rows[kDirectSamples / 16];
#pragma unroll
      for (int tile = 0; tile < kDirectSamples / 16; ++tile) {
        uint32_t words[4];
        load_operand<T, kBySamples>(words, [&](uint32_t matrix, uint32_t sample, uint32_t depth) {
          return x.at(16 * tile | matrix % 2 * 8 | sample, depth0 | matrix / 2 * kPack<T> | depth);
        });
        rows[tile] = fragment<T>(words);
      }
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        uint32_t words[2];
        load_operand<T, kTransposed>(words, [&](uint32_t matrix, uint32_t column, uint32_t depth) {
          return w.at(8 * octet | column, depth0 | matrix * kPack<T> | depth);
        });
        if (product.gate) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int piece = batch * kPieces + (depth0 + half * kPack<T>) / kPieceDepth;
            words[half] = scale_word<T>(words[half], piece < count ? memory.pieces[piece].gate : 0.f);
          }
        }
        const auto columns = fragment<T>(words);
#pragma unroll
        for (int tile = 0; tile < kDirectSamples / 16; ++tile) accumulate(sums[tile][octet], rows[tile], columns, 0);
      }
    }
  }

  __device__ __forceinline__ void run(const BlockLines::Entry* entries, int begin, int end, int column0) {
    for (int first = begin; first < end; first += kWarp) {
      const int count = list(entries, first, end, column0), batches = ceil_div(count, kPieces);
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
__global__ __launch_bounds__(kMostWarps* kWarp, sizeof(T) == 2 ? kResident : kResident - 1) void multiply_lines(
    const __grid_constant__ SparseProduct product, int sample_tiles, bool by_size) {
  using Work = Worker<T, kWidth, kBySamples, kTransposed>;
  extern __shared__ __align__(128) uint8_t bytes[];
  auto* memories = reinterpret_cast<typename Work::Memory*>(bytes);
  const BlockLines& lines = kTransposed ? product.plan.rows : product.plan.columns;
  const int size = kWidth < kStrip ? kWidth : product.plan.size, warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;
  const int strip = blockIdx.x / sample_tiles, sample0 = blockIdx.x % sample_tiles * kDirectSamples;
  const int rank = strip * kWidth / size, column0 = strip * kWidth % size;
  await_inputs();
  const int line = by_size ? lines.by_size[rank] : rank;
  if (!within(line, lines.count)) return;

  const EntryRange range(product, line, 1);
  const int pieces = min(range.end - range.begin, lines.length) * (size / Work::kPieceDepth);
  const int batches = ceil_div(pieces, Work::kPieces);
  Work{product, memories[warp], sample0}.run(lines.entries + range.begin, batches * warp / warps * Work::kPieces,
                                             min(batches * (warp + 1) / warps * Work::kPieces, pieces), column0);
  __syncthreads();

  for (int i = 4 * threadIdx.x; i < kDirectSamples * kWidth; i += 4 * blockDim.x) {
    const int down = i / Work::kAcross, across = i % Work::kAcross;
    const int sample = sample0 + (kBySamples ? down : across),
              feature = line * size + column0 + (kBySamples ? across : down);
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
  const int sample_tiles = ceil_div(product.samples, kDirectSamples),
            ctas = lines * ceil_div(size, kStrip) * sample_tiles;
  with_variant(product.dtype, size, product.x, [&](auto type, auto width, auto by_samples) {
    with_flag(product.transposed, [&](auto transposed) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value;
      constexpr bool kBySamples = decltype(by_samples)::value, kTransposed = decltype(transposed)::value;
      constexpr int kBytes = sizeof(typename Worker<T, kWidth, kBySamples, kTransposed>::Memory);
      // Lines are split only as far as it takes to fill the GPU.
      const int room = context.gpu().multiprocessors * std::min(kResident * kMostWarps, means.shared_bytes / kBytes);
      const int warps = std::clamp(room / ctas, 2, kMostWarps);
      // The order matters only if some CTAs must wait, and costs a dependent load.
      launch(context, {dim3(ctas), dim3(warps * kWarp), warps * kBytes},
             multiply_lines<T, kWidth, kBySamples, kTransposed>, product, sample_tiles, ctas > room / warps);
    });
  });
}

}  // namespace moefuse::cuda::block_sparse
