// The thin GEMM: packed weights by a few rows, as in generation, where the time goes to reading the weights once.
//
// A CTA takes 128 columns of up to 32 rows, and a warp 16 columns over half of the depth. The weights are the tensor
// cores' first operand, and go from global memory straight to registers. Each lane takes 16 neighbouring bytes of two
// lines, and the same depths of the rows: the order within a sum does not matter. A table in shared memory turns a byte
// into values, which are then scaled in 16 bits.
#include "cuda/mma.cuh"
#include "cuda/portable/finish_rows.cuh"
#include "cuda/portable/gemm.h"

namespace moefuse::cuda::portable {
namespace {

using ThinEpilogue = std::variant<Store, Activate>;

constexpr int kRows = 32, kSlabs = 2, kColumns = kSlabs * kSlab;
constexpr int kStrip = 16, kStrips = kColumns / kStrip, kThreads = 2 * kStrips * kWarp;
constexpr int kBatch = 8, kBatches = kRows / kBatch;  // rows of one instruction
constexpr int kLaneBytes = 16, kStepBytes = 4 * kLaneBytes;
constexpr int kBytesAhead = 512;  // of each line, on their way to L2

struct Shared {
  uint32_t table[256][kWarp];  // Each lane has a bank to itself.
  float sums[kRows][kColumns + 4];
};

struct Thin {
  PackedProduct packed;
  Tiling tiling;
  int column_shift;
  float unit;  // A power of two near the greatest code's value. In these units a scale is as large as its weights.
};

// a * b + c, on pairs.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

__device__ __forceinline__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class T, int kBits, bool kHasZeros>
class Strip {
  static constexpr int kLaneDepth = kLaneBytes * 8 / kBits;

 public:
  __device__ Strip(const Thin& thin, const Tile& tile, const Shared& shared)
      : thin_(thin), w_(thin.packed.w), product_(thin.packed.product), tile_(tile), table_(&shared.table[0][lane_index()]) {
    const int steps = ceil_div(w_.line_bytes(), kStepBytes), middle = steps / 2 * kStepBytes;
    begin_ = is_second_half() ? middle : 0;
    end_ = tile.blocks == 0 ? 0 : is_second_half() ? w_.line_bytes() : middle;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      lines_[i] = min(product_.columns.stored(tile.column0 + column() + 8 * i), w_.rows - 1);  // Others are ignored.
  }

  static __device__ bool is_second_half() { return threadIdx.x >= kThreads / 2; }
  static __device__ int column() { return threadIdx.x / kWarp % kStrips * kStrip + lane_index() / 4; }

  __device__ __forceinline__ void prefetch_from(int first) const {
    const int byte = first + lane_index() % 4 * (kBytesAhead / 4);
    if (byte >= end_) return;
#pragma unroll
    for (const int line : lines_) {
      prefetch(w_.line(tile_.group, line) + byte);
      prefetch(advance<const char>(w_.scales, (w_.blocks_of(tile_.group, line) + block_at(byte)) * size_of(w_.scale_type)));
    }
  }

  __device__ void start() const { prefetch_from(begin_); }

  __device__ __forceinline__ void multiply(float (&sums)[kBatches][4]) const {
    if (tile_.blocks == 0) return;
    int rows[kBatches];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int row = batch * kBatch + lane_index() / 4;
      rows[batch] = tile_.has_rows_from(row) ? gathered(product_.gather, tile_.row0 + row) : -1;
    }
    const int64_t blocks[] = {w_.blocks_of(tile_.group, lines_[0]), w_.blocks_of(tile_.group, lines_[1])};
    const float outers[] = {w_.outer_of(tile_.group, lines_[0]) * thin_.unit, w_.outer_of(tile_.group, lines_[1]) * thin_.unit};
#pragma unroll 1
    for (int first = begin_; first < end_; first += kStepBytes) {
      if ((first - begin_) % kBytesAhead == 0) prefetch_from(first + kBytesAhead);
      const bool exists = first + lane_index() % 4 * kLaneBytes < end_;
      const int byte = exists ? first + lane_index() % 4 * kLaneBytes : first;
      uint4 codes[2];
      Factors factors[2][kLaneDepth / 16];
#pragma unroll
      for (int i = 0; i < 2; ++i) codes[i] = __ldg(reinterpret_cast<const uint4*>(w_.line(tile_.group, lines_[i]) + byte));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        factors[i][0] = factors_of(blocks[i] + block_at(byte), outers[i]);
        if constexpr (kBits == 4) factors[i][1] = thin_.column_shift == 4 ? factors_of(blocks[i] + block_at(byte) + 1, outers[i]) : factors[i][0];
      }
#pragma unroll
      for (int eighth = 0; eighth < kLaneDepth / 8; ++eighth) {
        const uint4 upper = decode(codes[0], eighth, factors[0][eighth / 2]), lower = decode(codes[1], eighth, factors[1][eighth / 2]);
        add(sums, upper, lower, [&](int batch) {
          return read(product_.a, exists ? rows[batch] : -1, byte * 8 / kBits + 8 * eighth);
        });
      }
    }
    if (!is_second_half()) add_extensions(sums);
  }

 private:
  struct Factors {
    uint32_t scale, shift;
  };

  __device__ int block_at(int byte) const { return byte * 8 / kBits >> thin_.column_shift; }

  __device__ __forceinline__ Factors factors_of(int64_t block, float outer) const {
    const float scale = w_.scale_of(block) * outer, shift = kHasZeros ? (w_.usual_zero - w_.zeros[block]) / (1 << (kBits - 1)) : 0;
    return {narrow_pair<T>(scale, scale), narrow_pair<T>(shift, shift)};
  }

  __device__ __forceinline__ uint4 decode(uint4 codes, int eighth, Factors factors) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const auto entry = [&](int byte) { return table_[(words[byte / 4] >> byte % 4 * 8 & 0xff) * kWarp]; };
    const auto pair = [&](int i) {
      uint32_t values = kBits == 4 ? entry(4 * eighth + i) : __byte_perm(entry(8 * eighth + 2 * i), entry(8 * eighth + 2 * i + 1), 0x5410);
      if constexpr (kHasZeros) values = fma_pairs<T>(values, std::is_same_v<T, BFloat16> ? 0x3f803f80 : 0x3c003c00, factors.shift);
      return fma_pairs<T>(values, factors.scale, 0);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // Eight values, or zeros for row -1.
  static __device__ __forceinline__ uint4 read(const Operand& operand, int row, int64_t index) {
    return row < 0 ? uint4{} : bit_cast<uint4>(load<T, 8>(operand.data, row * operand.outer_stride + index));
  }

  // `upper` and `lower` are eight weights of each of the lane's lines.
  template <class Inputs>
  __device__ __forceinline__ void add(float (&sums)[kBatches][4], uint4 upper, uint4 lower, Inputs inputs_of) const {
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (batch > 0 && !tile_.has_rows_from(batch * kBatch)) break;
      const uint4 inputs = inputs_of(batch);
      multiply_add<T>(sums[batch], {upper.x, lower.x, upper.y, lower.y}, inputs.x, inputs.y);
      multiply_add<T>(sums[batch], {upper.z, lower.z, upper.w, lower.w}, inputs.z, inputs.w);
    }
  }

  __device__ __forceinline__ void add_extensions(float (&sums)[kBatches][4]) const {
#pragma unroll 1
    for (const Extension& extension : product_.extensions) {
#pragma unroll 1
      for (int first = 0; first < extension.depth; first += 4 * 8) {
        const int depth = first + lane_index() % 4 * 8;
        const auto weights = [&](int i) {
          return read(extension.b, depth < extension.depth ? lines_[i] : -1, tile_.group * extension.b.group_stride + depth);
        };
        add(sums, weights(0), weights(1), [&](int batch) {
          const int row = batch * kBatch + lane_index() / 4;
          return read(extension.a, depth < extension.depth && tile_.has_rows_from(row) ? tile_.row0 + row : -1, depth);
        });
      }
    }
  }

  const Thin& thin_;
  const PackedMatrices& w_;
  const Product& product_;
  const Tile& tile_;
  const uint32_t* const table_;
  int begin_, end_;  // in a line's bytes
  int lines_[2];
};

template <class T, int kBits>
__device__ __forceinline__ void fill_table(Shared& shared, const Thin& thin) {
  const PackedMatrices& w = thin.packed.w;
  const auto value = [&](int code) { return (w.value_of(code, w.codebook.value) - w.usual_zero) / thin.unit; };
  const int byte = threadIdx.x / 2;
  const uint32_t entry = kBits == 4 ? narrow_pair<T>(value(byte % 16), value(byte / 16)) : narrow_pair<T>(value(byte), 0);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<uint4*>(shared.table[byte])[threadIdx.x % 2 + (byte + i) % 4 * 2] = {entry, entry, entry, entry};
}

template <class T, int kBits, bool kHasZeros>
__global__ __launch_bounds__(kThreads, 2) void thin_gemm(const __grid_constant__ Thin thin, const __grid_constant__ ThinEpilogue any) {
  extern __shared__ Shared thin_memory[];
  __shared__ Tile tile;
  Shared& shared = thin_memory[0];
  const Product& product = thin.packed.product;
  fill_table<T, kBits>(shared, thin);
  if (!product.ends_settled) await_inputs();

  for (int index = blockIdx.x;; index += gridDim.x) {
    if (threadIdx.x < kWarp) {
      const Tile found = Scheduler(product, thin.tiling).find(index / 2, index % 2);
      if (threadIdx.x == 0) tile = found;
    }
    __syncthreads();
    const Strip<T, kBits, kHasZeros> strip(thin, tile, shared);
    const bool works = !tile.done() && tile.has_rows_from(0);
    if (works) strip.start();
    if (product.ends_settled) await_inputs();
    if (tile.done()) return;

    float sums[kBatches][4] = {};
    if (works) strip.multiply(sums);
#pragma unroll 1
    for (const bool second : {false, true}) {
      if (second == strip.is_second_half()) {
#pragma unroll
        for (int i = 0; i < 4 * kBatches; ++i) {
          float& place = shared.sums[i / 4 * kBatch + lane_index() % 4 * 2 + i % 2][strip.column() + i / 2 % 2 * 8];
          place = sums[i / 4][i % 4] + (second ? place : 0);
        }
      }
      __syncthreads();
    }
    with_epilogue(any, [&](const auto& epilogue) { finish_rows<T>(shared.sums, product, tile, tile.row0, op_of<T>(epilogue)); });
    __syncthreads();
  }
}

bool lies_in_chunks(const Operand& operand) {
  return operand.depth_stride == 1 && aligned_rows(operand.data, operand.outer_stride | operand.group_stride);
}

}  // namespace

bool can_load(const PackedProduct& packed, const AnyEpilogue& epilogue) {
  const auto& [product, w, backward] = packed;
  for (const auto& [depth, a, b] : product.extensions) {
    if (depth > 0 && (depth % 8 != 0 || !lies_in_chunks(a) || !lies_in_chunks(b))) return false;
  }
  return !backward && (std::holds_alternative<Store>(epilogue) || std::holds_alternative<Activate>(epilogue)) &&
         w.groups > 0 && w.columns > 0 && w.line_bytes() % kLaneBytes == 0 && w.column_shift() >= 0 && lies_in_chunks(product.a);
}

void multiply(Context& context, const PackedProduct& packed, const AnyEpilogue& any) {
  const PackedMatrices& w = packed.w;
  const float unit = w.element == Element::kE4m3 ? 256 : w.element == Element::kE2m1 ? 4 : std::max(w.usual_zero, 1.f);
  const Thin thin = {packed, Tiling(packed.product, kRows, kSlabs), w.column_shift(), unit};
  const Store* store = std::get_if<Store>(&any);
  const ThinEpilogue epilogue = store ? ThinEpilogue(*store) : std::get<Activate>(any);
  const int64_t tiles = thin.tiling.most_tiles(packed.product) + std::min(packed.product.groups, packed.product.rows);
  with_half_type(packed.product.dtype, [&](auto type) {
    using T = decltype(type);
    launch(context, {dim3(std::min<int64_t>(tiles, 1 << 16)), kThreads, sizeof(Shared)},
           w.bits == 4 ? (w.zeros ? thin_gemm<T, 4, true> : thin_gemm<T, 4, false>) : (w.zeros ? thin_gemm<T, 8, true> : thin_gemm<T, 8, false>),
           thin, epilogue);
  });
}

}  // namespace moefuse::cuda::portable
