// The product for many samples. Reading x once for each block would be bound by L2, so a CTA reads it once for a band
// of strips. Each warp keeps the sums of one strip and takes from the passing stages what its own blocks need; the
// ring's depth lets the warps drift apart where their blocks bunch up.
#include <algorithm>

#include "cuda/block_sparse/ring.cuh"
#include "cuda/block_sparse/strip_sums.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kQueueBytes = 4096;
#if __CUDA_ARCH__ == 900
constexpr int kLoadsAhead = 3;  // of x, as far as there are registers
#else
constexpr int kLoadsAhead = 2;
#endif

// A strip's weights. They are fetched ahead into shared memory, where each lane reads only what it has copied.
template <class T, int kWidth>
class WeightQueue {
 public:
  static constexpr int kWords = StepShape(kWidth, sizeof(T)).words(), kRun = StepShape(kWidth, sizeof(T)).run();
  static constexpr int kStepBytes = 4 * kWarp * kWords, kAhead = std::min(kQueueBytes / kStepBytes, 16);
  using Run = Pack<float, kRun>;

  __device__ __forceinline__ WeightQueue(const Strips& strips, Strips::Strip strip, uint32_t address)
      : from_(
            settled(reinterpret_cast<const Run*>(strips.weights + strip.first_step * (kWarp * kWords)) + lane_index())),
        address_(settled<uint32_t>(address + lane_index() * sizeof(Run))) {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step, step < strip.steps);
  }

  __device__ __forceinline__ Fragment<T, kWords> take(uint32_t step) const {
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

  // Fetches the next step's, into the place of `step`.
  __device__ __forceinline__ void fetch(uint32_t step, bool exists) {
#pragma unroll
    for (int run = 0; run < kWords / kRun; ++run) copy_chunk_if(exists, place(step, run), from_ + run * kWarp);
    commit_copies();
    from_ += kStepBytes / sizeof(Run);
  }

 private:
  __device__ uint32_t place(uint32_t step, int run) const {
    return address_ + step % kAhead * kStepBytes + run * kWarp * sizeof(Run);
  }

  const Run* from_;
  uint32_t address_;
};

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
struct Step {
  using Layout = ChunkLayout<T, kBySamples>;
  using X = Matrices<T, kBySamples, 4>;
  static constexpr int kHalves = StepShape(kWidth, sizeof(T)).halves, kOctets = kWidth / 8;
  static constexpr int kAtOnce = 2 / kHalves;  // tiles in one load
  static constexpr int kLoads = StripSums<T>::kTiles / kAtOnce, kAhead = kLoadsAhead;

  static __device__ __forceinline__ uint32_t at(uint32_t matrix, uint32_t sample, uint32_t depth) {
    return Layout::offset(matrix % (2 * kAtOnce) * 8 | sample, matrix / (2 * kAtOnce) * kPack<T> | depth);
  }

  // `chunk` includes the lane's offset.
  template <class Weights>
  static __device__ __forceinline__ void run(StripSums<T>& sums, const Weights& weights, uint32_t chunk,
                                             uint32_t cell) {
    constexpr StepShape kStep(kWidth, sizeof(T));
    const uint32_t address = shifted(chunk, Layout::offset(0, cell & (kChunk - kStep.depth)));
    uint32_t words[kAhead][4];
    const auto load = [&](int i) {
      X::load(words[i % kAhead], shifted(address, Layout::offset(16 * kAtOnce * i, 0)), at);
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(i);

    with_line<0, kStep.lines()>(cell, [&](auto line) {
#pragma unroll
      for (int tile = 0; tile < kLoads * kAtOnce; ++tile) {
        if constexpr (sizeof(T) == 4) __syncwarp();  // There are no registers to split all the tiles ahead.
        Fragment<T, 2 * kHalves> x;
#pragma unroll
        for (int j = 0; j < 2 * kHalves; ++j) x.set(j, words[tile / kAtOnce % kAhead][tile % kAtOnce * 2 + j]);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          accumulate(sums.at[tile][line.value * kOctets + octet], x, weights, octet);
        if (tile % kAtOnce == kAtOnce - 1 && tile / kAtOnce + kAhead < kLoads) load(tile / kAtOnce + kAhead);
      }
    });
  }
};

template <class T, int kWidth, bool kBySamples>
__device__ __forceinline__ void multiply_strip(StripSums<T>& sums, const Strips& strips, const Strips::Strip& strip,
                                               Reader& reader, uint32_t queue_address) {
  const int steps = uniform(strip.steps);
  WeightQueue<T, kWidth> queue(strips, strip, queue_address);
  const auto read_cells = [&](int first) {
    return first + lane_index() < steps ? strips.cells[strip.first_step + first + lane_index()] : 0;
  };
  uint32_t cells_ahead = read_cells(0);
  reader.advance();
#pragma unroll 1
  for (int step = 0; step < steps;) {
    const uint32_t cells = cells_ahead;
    cells_ahead = read_cells(step + kWarp);
    uint32_t cell = __shfl_sync(kAllLanes, cells, 0);
#pragma unroll 1
    do {
      const auto weights = queue.take(step);
      const uint32_t chunk = reader.seek(cell), next_cell = __shfl_sync(kAllLanes, cells, step + 1);
      Step<T, kWidth, kBySamples>::run(sums, weights, chunk, cell);
      queue.fetch(step, step + queue.kAhead < steps);
      cell = next_cell;
    } while (++step % kWarp != 0 && step < steps);
  }
  reader.seek_announcement();
}

// A warp's part of a tile, which it has no registers to keep in.
struct Task {
  Strips::Strip strip;
  int sample;
};

template <class T, int kWidth, bool kBySamples>
__device__ __forceinline__ void multiply_tiles(const Stream& stream, Slots& slots, Task& task, uint32_t stages,
                                               int warp) {
  using Step = Step<T, kWidth, kBySamples>;
  const SparseProduct& product = stream.product;
  const int features = product.lines().count * product.plan.size;
  Reader reader(Cursor(slots, stages + Step::X::lane_offset(Step::at), stream.stages));

  for (int tile = reader.tile(); tile < stream.tiles; tile = reader.tile()) {
    const int index = tile % stream.bands * stream.band + warp;
    __syncwarp();
    if (lane_index() == 0) {
      task.strip = index < stream.strips.count ? stream.strips.strips[index] : Strips::Strip{0, 0, features};
      task.sample = tile / stream.bands * streamed_samples(sizeof(T));
    }
    __syncwarp();
    const Strips::Strip& strip = task.strip;
    StripSums<T> sums;
    multiply_strip<T, kWidth, kBySamples>(sums, stream.strips, strip, reader,
                                          stages + stream.stages * kStageBytes + warp * kQueueBytes);
    if (product.bias || stream.strips.scale.peaks) {
      const T* bias = product.bias ? static_cast<const T*>(product.bias) + strip.feature : nullptr;
      sums.finish(__fdividef(1, stream.strips.scale.factor()), bias, features - strip.feature);
    }

    const Features& y = product.y;
    T* corner =
        static_cast<T*>(const_cast<void*>(y.data)) + task.sample * y.sample_stride + strip.feature * y.feature_stride;
    sums.template store<kBySamples>(corner, kBySamples ? y.sample_stride : y.feature_stride,
                                    product.samples - task.sample, features - strip.feature);
  }
}

template <class T, int kWidth, bool kBySamples>
__global__ __launch_bounds__((kWidestBand + 1) * kWarp, 1) void stream_tiles(const __grid_constant__ Stream stream) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  __shared__ Slots slots;
  __shared__ Task tasks[kWidestBand];
  const uint32_t stages = shared_address(memory);
  if (threadIdx.x < kMostStages) {
    slots.slots[threadIdx.x].full.init(uses_tma(stream.tma) ? 1 : kWarp + 1);
    slots.slots[threadIdx.x].empty.init(stream.band * kWarp);
    if (uses_tma(stream.tma)) sm90::Barrier::publish();
  }
  __syncthreads();
  await_inputs();
  const int warp = threadIdx.x / kWarp;
  if (uniform(warp) != stream.band) {
    multiply_tiles<T, kWidth, kBySamples>(stream, slots, tasks[warp], stages, warp);
  } else if (uses_tma(stream.tma)) {
    Loader<T, kBySamples, true>{stream, {slots, stages, stream.stages}}.run();
  } else {
    Loader<T, kBySamples, false>{stream, {slots, stages, stream.stages}}.run();
  }
}

}  // namespace

void multiply_streaming(Context& context, const SparseProduct& product, int band) {
  const Gpu& gpu = context.gpu();
  const int samples = streamed_samples(size_of(product.dtype));
  const Extent whole = {product.samples, product.lines().length * product.plan.size};
  const Extent box = {product.x.lies_by_samples() ? samples : samples / 2, kChunk};
  Stream stream{gpu.is_tuned() ? map_of(product.x, product.dtype, whole, box) : CUtensorMap{}, product,
                pack_strips(context, product), band};
  stream.bands = ceil_div(stream.strips.count, band);
  stream.tiles = stream.bands * ceil_div(product.samples, samples);
  // The slots and tasks take up the first kSwizzleAlignment bytes.
  stream.stages = std::min((gpu.shared_bytes - kSwizzleAlignment - band * kQueueBytes) / kStageBytes, kMostStages);
  stream.tma = gpu.is_tuned();
  const Shape shape{dim3(std::min(stream.tiles, gpu.multiprocessors)), dim3((band + 1) * kWarp),
                    stream.stages * kStageBytes + band * kQueueBytes};
  with_variant(product.dtype, product.plan.size, product.x, [&](auto type, auto width, auto by_samples) {
    launch(context, shape, stream_tiles<decltype(type), decltype(width)::value, decltype(by_samples)::value>, stream);
  });
}

}  // namespace moefuse::cuda::block_sparse
