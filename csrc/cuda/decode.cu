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
  if constexpr (V == 8 && sizeof(T) == 2) {
    const auto run = [&](auto decoder) {
      const uint2 words = bit_cast<uint2>(uint64_t{codes});
      decoder.set(w.codebook, zero, scale);
      return bit_cast<Pack<T, V>>(decoder(&words.x));
    };
    if (kBits == 8 && w.element == Element::kE4m3) return run(ByteDecoder<T, Element::kE4m3>{});
    if (kBits == 8) return run(ByteDecoder<T, Element::kInt8>{});
    if (std::is_same_v<T, BFloat16> && w.is_mxfp4) return run(Mxfp4Decoder{});
  }
  float values[V];
#pragma unroll
  for (int j = 0; j < V; ++j) {
    const uint32_t code = codes >> j * kBits & (1 << kBits) - 1;
    values[j] = ((kBits == 4 ? book[code] : w.value_of(code, book)) - zero) * scale;
  }
  return Pack<T, V>::round(values);
}

// If `kSharesScales`, blocks are whole runs of kBatch * V columns, and each lane fetches the scale of one of those.
template <class T, int kBits, int V, bool kSharesScales>
__global__ __launch_bounds__(kWarps* kWarp, 5) void decode_rows(const __grid_constant__ Decode decode,
                                                                int column_shift) {
  using Codes = Word<V * kBits / 8>;
  __shared__ float book[16];
  const PackedMatrices& w = decode.w;
  if (threadIdx.x < 16) book[threadIdx.x] = w.codebook.value[threadIdx.x];
  __syncthreads();
  await_inputs();
  const int group = decode.window.first + blockIdx.y, row = blockIdx.x * kWarps + uniform(threadIdx.x / kWarp);
  if (row >= w.rows || !decode.is_needed(group)) return;

  const Codes* line = reinterpret_cast<const Codes*>(w.line(group, row));
  const int64_t first_block = w.blocks_of(group, row);
  T* const out = advance<T>(decode.out.data, blockIdx.y * decode.group_stride + row * decode.row_stride);
  const float outer = w.outer_of(group, row);
  const auto scale_and_zero = [&](int column) {
    const unsigned inside = min(column, w.columns - 1);
    const int64_t block =
        first_block + (kSharesScales || column_shift >= 0 ? inside >> column_shift : inside / w.block_columns);
    return float2{w.scale_of(block) * outer, w.zero_of(block)};
  };
  for (int first = 0; first < w.columns; first += kBatch * kWarp * V) {
    const auto column_of = [&](int i) { return first + (i * kWarp + lane_index()) * V; };
    Codes codes[kBatch];
    float2 factors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      codes[i] = column_of(i) < w.columns ? line[unsigned(column_of(0)) / V + i * kWarp] : 0;
      if (!kSharesScales) factors[i] = scale_and_zero(column_of(i));
    }
    if constexpr (kSharesScales) {
      const float2 own = scale_and_zero(first + lane_index() * kBatch * V);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) factors[i] = from_lane(own, (i * kWarp + lane_index()) / kBatch);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_if(column_of(i) < w.columns, out + column_of(0) + i * kWarp * V,
               weights_of<T, kBits, V>(w, book, codes[i], factors[i].y, factors[i].x));
    }
  }
}

template <class T, int kBits>
auto kernel_for(const Decode& decode) {
  const PackedMatrices& w = decode.w;
  if (!aligned_rows(w.codes, w.columns) || !aligned_rows(decode.out.data, decode.row_stride))
    return decode_rows<T, kBits, 8 / kBits, false>;
  return w.column_shift() >= 5 ? decode_rows<T, kBits, 8, true> : decode_rows<T, kBits, 8, false>;
}

}  // namespace

void run(Context& context, const Decode& decode) {
  const PackedMatrices& w = decode.w;
  if (decode.window.count == 0 || w.rows == 0 || w.columns == 0) return;
  with_cuda_type(decode.out.dtype, [&](auto type) {
    using T = decltype(type);
    launch(context, {dim3(ceil_div(w.rows, kWarps), decode.window.count), kWarps * kWarp},
           w.bits == 4 ? kernel_for<T, 4>(decode) : kernel_for<T, 8>(decode), decode, w.column_shift());
  });
}

}  // namespace moefuse::cuda
