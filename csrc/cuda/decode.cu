// Packed weights to floats. A warp takes one row, and a lane V neighbouring weights at a time.
#include "cuda/decoders.cuh"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 4;  // loads in flight for each lane

template <int kBytes>
using Word =
    std::conditional_t<kBytes == 8, uint64_t,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>;

// `book` is the codebook, in shared memory.
template <class T, int kBits, int V, class Codes>
__device__ __forceinline__ Pack<T, V> weights_of(const PackedMatrices& w, const float* book, Codes codes, float zero,
                                                 float scale) {
  if constexpr (kBits == 8 && V == 8 && sizeof(T) == 2) {
    const auto run = [&](auto decoder) {
      const uint2 words = bit_cast<uint2>(codes);
      decoder.set(w.codebook, zero, scale);
      return bit_cast<Pack<T, V>>(decoder(&words.x));
    };
    return w.element == Element::kE4m3 ? run(ByteDecoder<T, Element::kE4m3>{}) : run(ByteDecoder<T, Element::kInt8>{});
  } else {
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) {
      const uint32_t code = codes >> j * kBits & (1 << kBits) - 1;
      values[j] = ((kBits == 4 ? book[code] : w.value_of(code, book)) - zero) * scale;
    }
    return Pack<T, V>::round(values);
  }
}

template <class T, int kBits, int V>
__global__ __launch_bounds__(kWarps* kWarp) void decode_rows(const __grid_constant__ Decode decode, int column_shift) {
  using Codes = Word<V * kBits / 8>;
  __shared__ float book[16];
  const PackedMatrices& w = decode.w;
  if (threadIdx.x < 16) book[threadIdx.x] = w.codebook.value[threadIdx.x];
  __syncthreads();
  await_inputs();
  const int group = decode.window.first + blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (row >= w.rows || !decode.is_needed(group)) return;

  const Codes* line = reinterpret_cast<const Codes*>(w.line(group, row));
  const int64_t first_block = w.blocks_of(group, row),
                start = blockIdx.y * decode.group_stride + row * decode.row_stride;
  const float outer = w.outer_of(group, row);
  for (int first = lane_index() * V; first < w.columns; first += kBatch * kWarp * V) {
    Codes codes[kBatch];
    float scales[kBatch], zeros[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned column = min(first + i * kWarp * V, w.columns - V);
      const int64_t block = first_block + (column_shift >= 0 ? column >> column_shift : column / w.block_columns);
      codes[i] = line[column / V], scales[i] = w.scale_of(block) * outer, zeros[i] = w.zero_of(block);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int column = first + i * kWarp * V; column < w.columns)
        store(decode.out.data, start + column, weights_of<T, kBits, V>(w, book, codes[i], zeros[i], scales[i]));
    }
  }
}

}  // namespace

void run(Context& context, const Decode& decode) {
  const PackedMatrices& w = decode.w;
  if (decode.window.count == 0 || w.rows == 0 || w.columns == 0) return;
  const bool aligned = aligned_rows(w.codes, w.columns) && aligned_rows(decode.out.data, decode.row_stride);
  with_cuda_type(decode.out.dtype, [&](auto type) {
    using T = decltype(type);
    launch(context, {dim3(ceil_div(w.rows, kWarps), decode.window.count), kWarps * kWarp},
           w.bits == 4 ? (aligned ? decode_rows<T, 4, 8> : decode_rows<T, 4, 2>)
                       : (aligned ? decode_rows<T, 8, 8> : decode_rows<T, 8, 1>),
           decode, w.column_shift());
  });
}

}  // namespace moefuse::cuda
