// The product for many samples. Reading x once for each block would be bound by L2, so a CTA reads it once for a band
// of strips. Each warp keeps the sums of one strip and takes from the passing stages what its own blocks need; the
// ring's depth lets the warps drift apart where their blocks bunch up.
#include <algorithm>

#include "cuda/block_sparse/ring.cuh"
#include "cuda/block_sparse/strip_sums.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kQueueBytes = 4096, kAlignment = 1024;

// A strip's steps. The weights are fetched ahead into shared memory, where each lane reads only what it has copied.
template <class T, int kWidth>
class StepQueue {
 public:
  static constexpr int kWords = StepShape(kWidth, sizeof(T)).words(), kRun = StepShape(kWidth, sizeof(T)).run();
  static constexpr int kStepBytes = 4 * kWarp * kWords, kAhead = std::min(kQueueBytes / kStepBytes, 16);
  using Run = Pack<float, kRun>;

  __device__ StepQueue(const Strips& strips, Strips::Strip strip, uint32_t address)
      : strips_(strips), first_(strip.first_step), steps_(strip.steps), address_(address + lane_index() * sizeof(Run)) {
    cells_ahead_ = read_cells(0);
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) fetch(step);
  }

  __device__ __forceinline__ uint32_t cell(uint32_t step) {
    if (step % kWarp == 0) {
      cells_ = cells_ahead_;
      cells_ahead_ = read_cells(step + kWarp);
    }
    return __shfl_sync(kAllLanes, cells_, step);
  }

  __device__ __forceinline__ Fragment<T, kWords> weights(uint32_t step) const {
    wait_for_copies<kAhead - 1>();
    Fragment<T, kWords> result;
#pragma unroll
    for (int run = 0; run < kWords / kRun; ++run) {
      const Run words = in_shared<Run>(place(step, run));
#pragma unroll
      for (int i = 0; i < kRun; ++i) result.set(run * kRun + i, __float_as_uint(words[i]));
    }
    return result;
  }

  __device__ __forceinline__ void fetch(uint32_t step) const {
    const Run* from = reinterpret_cast<const Run*>(strips_.weights + (first_ + step) * (kWarp * kWords)) + lane_index();
#pragma unroll
    for (int run = 0; run < kWords / kRun; ++run) copy_chunk_if(step < steps_, place(step, run), from + run * kWarp);
    commit_copies();
  }

 private:
  __device__ uint32_t place(uint32_t step, int run) const {
    return address_ + step % kAhead * kStepBytes + run * kWarp * sizeof(Run);
  }

  __device__ uint32_t read_cells(uint32_t step) const {
    return step + lane_index() < steps_ ? strips_.cells[first_ + step + lane_index()] : 0;
  }

  const Strips& strips_;
  int64_t first_;
  uint32_t steps_, address_, cells_, cells_ahead_;
};

// One step into line kLine of the strip. `chunk` is an address, and `feature` lies within it.
template <class T, int kWidth, bool kBySamples, int kLine, class Weights>
__device__ __forceinline__ void multiply(StripSums<T>& sums, const Weights& weights, uint32_t chunk, uint32_t feature) {
  constexpr int kHalves = StepShape(kWidth, sizeof(T)).halves, kOctets = kWidth / 8;
  constexpr int kAtOnce = 2 / kHalves;  // tiles in four matrices
#pragma unroll
  for (int tile = 0; tile < sums.kTiles; tile += kAtOnce) {
    if constexpr (sizeof(T) == 4) __syncwarp();  // There are no registers to split all the tiles ahead.
    uint32_t words[4];
    load_operand<T, kBySamples>(words, [&](uint32_t matrix, uint32_t sample, uint32_t depth) {
      return chunk + ChunkLayout<T, kBySamples>::offset(16 * tile | matrix % (2 * kAtOnce) * 8 | sample,
                                                        feature | matrix / (2 * kAtOnce) * kPack<T> | depth);
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Fragment<T, 2 * kHalves> x;
#pragma unroll
      for (int j = 0; j < 2 * kHalves; ++j) x.set(j, words[2 * i + j]);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        accumulate(sums.at[tile + i][kLine * kOctets + octet], x, weights, octet);
    }
  }
}

// Registers have no run-time index, so each line has its own copy of the step.
template <int kFirst, int kCount, class Body>
__device__ __forceinline__ void with_line(uint32_t cell, Body body) {
  if constexpr (kCount == 1) {
    body(std::integral_constant<int, kFirst>{});
  } else if (cell & kCount / 2) {
    with_line<kFirst + kCount / 2, kCount / 2>(cell, body);
  } else {
    with_line<kFirst, kCount / 2>(cell, body);
  }
}

template <class T, int kWidth, bool kBySamples>
__device__ __forceinline__ void multiply_tiles(const Stream& stream, RingState& ring, uint32_t stages, int warp) {
  constexpr StepShape kStep(kWidth, sizeof(T));
  const SparseProduct& product = stream.product;
  const int features = product.lines().count * product.plan.size;
  Reader reader(ring, stream.stages);

  for (int tile = reader.tile(); tile < stream.tiles; tile = reader.tile()) {
    const int index = tile % stream.bands * stream.band + warp;
    const Strips::Strip strip =
        index < stream.strips.count ? stream.strips.strips[index] : Strips::Strip{0, 0, features};
    StepQueue<T, kWidth> queue(stream.strips, strip, stages + stream.stages * kStageBytes + warp * kQueueBytes);
    StripSums<T> sums;
    sums.start(product.bias ? static_cast<const T*>(product.bias) + strip.feature : nullptr, features - strip.feature);
    reader.advance();

#pragma unroll 1
    for (int step = 0; step < strip.steps; ++step) {
      const uint32_t cell = queue.cell(step), feature = cell / kStep.lines() * kStep.depth;
      const auto weights = queue.weights(step);
      const int chunk = feature / kChunk;
      reader.seek(chunk);
      const uint32_t address = stages + reader.slot() * kStageBytes + (chunk == reader.last_chunk() ? kChunkBytes : 0);
      with_line<0, kStep.lines()>(cell, [&](auto line) {
        multiply<T, kWidth, kBySamples, decltype(line)::value>(sums, weights, address, feature % kChunk);
      });
      queue.fetch(step + queue.kAhead);
    }
    reader.seek(Label::kAnnouncement);

    const int sample = tile / stream.bands * streamed_samples(sizeof(T));
    const Features& y = product.y;
    T* corner =
        static_cast<T*>(const_cast<void*>(y.data)) + sample * y.sample_stride + strip.feature * y.feature_stride;
    sums.template store<kBySamples>(corner, kBySamples ? y.sample_stride : y.feature_stride, product.samples - sample,
                                    features - strip.feature);
  }
}

template <class T, int kWidth, bool kBySamples>
__global__ __launch_bounds__((kWidestBand + 1) * kWarp, 1) void stream_tiles(const __grid_constant__ Stream stream) {
  extern __shared__ __align__(kAlignment) uint8_t memory[];
  __shared__ RingState ring;
  const uint32_t stages = shared_address(memory);
  if (threadIdx.x < stream.stages) {
    ring.full[threadIdx.x].init(stream.uses_tma() ? 1 : kWarp + 1);
    ring.empty[threadIdx.x].init(stream.band);
    if (stream.uses_tma()) sm90::Barrier::publish();
  }
  __syncthreads();
  await_inputs();
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp == stream.band) {
    Loader<T, kBySamples>{stream, ring, stages}.run();
  } else {
    multiply_tiles<T, kWidth, kBySamples>(stream, ring, stages, warp);
  }
}

CUtensorMap map_of(const SparseProduct& product) {
  const Features& x = product.x;
  const int bytes = size_of(product.dtype), features = product.lines().length * product.plan.size;
  if (x.lies_by_samples()) {
    return sm90::tensor_map<2>(x.data, bytes, {features, product.samples}, {x.sample_stride * bytes},
                               dim3(kChunk, streamed_samples(bytes)), true);
  }
  return sm90::tensor_map<2>(x.data, bytes, {product.samples, features}, {x.feature_stride * bytes},
                             dim3(streamed_samples(bytes) / 2, kChunk), true);
}

}  // namespace

void multiply_streaming(Context& context, const SparseProduct& product, Means means, int band) {
  Stream stream{means.tma ? map_of(product) : CUtensorMap{}, product, pack_strips(context, product), band};
  stream.bands = ceil_div(stream.strips.count, band);
  stream.tiles = stream.bands * ceil_div(product.samples, streamed_samples(size_of(product.dtype)));
  // The ring's state takes up the first kAlignment bytes.
  stream.stages = std::min((means.shared_bytes - kAlignment - band * kQueueBytes) / kStageBytes, kMostStages);
  stream.tma = means.tma;
  const Shape shape{dim3(std::min(stream.tiles, context.gpu().multiprocessors)), dim3((band + 1) * kWarp),
                    stream.stages * kStageBytes + band * kQueueBytes};
  with_variant(product.dtype, product.plan.size, product.x, [&](auto type, auto width, auto by_samples) {
    launch(context, shape, stream_tiles<decltype(type), decltype(width)::value, decltype(by_samples)::value>, stream);
  });
}

}  // namespace moefuse::cuda::block_sparse
