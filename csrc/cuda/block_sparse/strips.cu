// A CTA packs one strip. It sorts the steps by scattering them over a window of cells, which also merges the lines of
// small blocks and drops the closed ones.
#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/strips.cuh"

namespace moefuse::cuda::block_sparse {
namespace {

constexpr int kThreads = 1024;
constexpr int kWindow = 256;  // chunks
constexpr int kMostCells = kWindow * StepShape(8, 2).cells_in_chunk();

struct Window {
  uint32_t taken[kWindow];  // a bit for each of a chunk's cells
  int blocks[kMostCells];
  uint16_t list[kMostCells];  // the cells that are taken
  int counts[kWindow / kWarp];
};

template <class T, int kWidth>
struct Packer {
  static constexpr int kStepDepth = StepShape(kWidth, sizeof(T)).depth, kLines = kStrip / kWidth;
  static constexpr int kCells = StepShape(kWidth, sizeof(T)).cells_in_chunk();
  static constexpr int kRun = StepShape(kWidth, sizeof(T)).run();
  static constexpr int kRunsInStep = kWarp * StepShape(kWidth, sizeof(T)).words() / kRun;

  struct alignas(4 * kRun) Run {
    uint32_t word[kRun];
  };

  const SparseProduct& product;
  Window& window;
  float factor;

  __device__ void scatter(int line, EntryRange range, int first_chunk) const {
    const BlockLines& lines = product.lines();
    for (int i = range.begin + threadIdx.x; i < range.end; i += kThreads) {
      const BlockLines::Entry entry = lines.entries[i];
      int own_line = 0;
#pragma unroll
      for (int next = 1; next < kLines; ++next) own_line += i >= lines.starts[min(line + next, lines.count)];
      if (gate_of(product, entry) == 0) continue;
      const int feature = entry.position * product.plan.size - first_chunk * kChunk;
      if (!within(feature, kWindow * kChunk)) continue;
      for (int depth = 0; depth < product.plan.size; depth += kStepDepth) {
        const int cell = (feature + depth) / kStepDepth * kLines + own_line;
        window.blocks[cell] = entry.block;
        atomicOr(&window.taken[cell / kCells], 1u << cell % kCells);
      }
    }
  }

  // Fills the list and returns its length.
  __device__ int gather(uint32_t taken) const {
    const int warp = threadIdx.x / kWarp, through = running_sum(__popc(taken));
    if (lane_index() == kWarp - 1 && threadIdx.x < kWindow) window.counts[warp] = through;
    __syncthreads();
    int total = 0, next = through - __popc(taken);
#pragma unroll
    for (int i = 0; i < kWindow / kWarp; ++i) {
      total += window.counts[i];
      if (i < warp) next += window.counts[i];
    }
    for (; taken; taken &= taken - 1) window.list[next++] = threadIdx.x * kCells + __ffs(taken) - 1;
    __syncthreads();
    return total;
  }

  // Run `index` of the window's steps. The strip starts at `column0` within its blocks.
  __device__ __forceinline__ Run run(uint32_t index, int column0) const {
    constexpr StepShape kStep(kWidth, sizeof(T));
    constexpr int kInWord = 4 / sizeof(T);
    const uint32_t cell = window.list[index / kRunsInStep], lane = index % kWarp,
                   first = index % kRunsInStep / kWarp * kRun;
    const int size = kWidth < kStrip ? kWidth : product.plan.size, block = window.blocks[cell];
    const int depth = (cell / kLines * kStepDepth & size - 1) + lane % 4 * kInWord;
    const int column = column0 + first / kStep.halves * 8 + lane / 4;
    const int along = product.transposed ? 1 : size, across = product.transposed ? size : 1;
    const T* corner =
        static_cast<const T*>(product.w) + int64_t{block} * size * size + (depth * along + column * across);
    const float gate = product.gate ? static_cast<const float*>(product.gate)[block] : 1.f;
    Run result;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const T* from = corner + (i % kStep.halves * kPack<T> * along + i / kStep.halves * 8 * across);
      if constexpr (kInWord == 1) {
        result.word[i] = __float_as_uint(gate * from[0]);
      } else {
        result.word[i] = narrow_pair<T>(gate * widen(from[0]) * factor, gate * widen(from[along]) * factor);
      }
    }
    return result;
  }

  __device__ void copy(uint32_t* to, int steps, int column0) const {
    constexpr int kBatch = kRun == 1 ? 4 : 2;  // runs in flight for each thread
    const int runs = steps * kRunsInStep;
#pragma unroll 1
    for (int first = threadIdx.x; first < runs; first += kBatch * kThreads) {
      Run batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = run(min(first + i * kThreads, runs - 1), column0);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i * kThreads < runs) reinterpret_cast<Run*>(to)[first + i * kThreads] = batch[i];
    }
  }
};

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads, 1) void pack(const __grid_constant__ SparseProduct product, const Strips out) {
  constexpr StepShape kStep(kWidth, sizeof(T));
  __shared__ Window window;
  await_inputs();
  const Packer<T, kWidth> packer{product, window, out.scale.factor()};
  if (blockIdx.x == 0 && threadIdx.x == 0) *out.tickets = 0;

  // Lines of like length share a band, whose warps then end together, and the longest start first.
  const int size = product.plan.size, parts = size / kWidth, part = blockIdx.x % parts;
  int line = kWidth == kStrip ? product.lines().by_size[blockIdx.x / parts] : blockIdx.x / parts * kStep.lines();
  if (!within(line, product.lines().count)) line = 0;
  const EntryRange range(product, line, kStep.lines());
  const int64_t first_step =
      (int64_t{range.begin} * parts + int64_t{range.end - range.begin} * part) * (size / kStep.depth);

  int64_t step = first_step;
  for (int chunk = 0; chunk < out.mask_words * kWarp; chunk += kWindow) {
    if (threadIdx.x < kWindow) window.taken[threadIdx.x] = 0;
    __syncthreads();
    packer.scatter(line, range, chunk);
    __syncthreads();
    const uint32_t taken = threadIdx.x < kWindow ? window.taken[threadIdx.x] : 0;
    const uint32_t mask = __ballot_sync(kAllLanes, taken);
    const int mask_word = (chunk + threadIdx.x) / kWarp;
    if (lane_index() == 0 && threadIdx.x < kWindow && mask_word < out.mask_words) {
      out.masks[int64_t{blockIdx.x} * out.mask_words + mask_word] = mask;
    }
    const int steps = packer.gather(taken);
    for (int i = threadIdx.x; i < steps; i += kThreads) {
      out.cells[step + i] =
          chunk * kChunk + window.list[i] / kStep.lines() * kStep.depth + window.list[i] % kStep.lines();
    }
    packer.copy(out.weights + step * (kWarp * kStep.words()), steps, part * kWidth);
    step += steps;
  }
  if (threadIdx.x == 0) out.strips[blockIdx.x] = {first_step, int(step - first_step), line * size + part * kWidth};
}

}  // namespace

Strips pack_strips(Context& context, const SparseProduct& product) {
  const int size = product.plan.size;
  const StepShape shape(size, size_of(product.dtype));
  const int64_t steps = int64_t{product.plan.blocks} * (size / shape.depth) * (size / shape.width);
  Strips out{ceil_div(product.lines().count * size, kStrip), ceil_div(product.lines().length * size, kChunk * kWarp)};

  const int64_t weight_words = steps * kWarp * shape.words(), strip_words = out.count * sizeof(Strips::Strip) / 4;
  const int64_t mask_words = int64_t{out.count} * out.mask_words;
  out.weights = static_cast<uint32_t*>(context.scratch(4 * (weight_words + strip_words + mask_words + steps + 1)));
  out.strips = reinterpret_cast<Strips::Strip*>(out.weights + weight_words);
  out.masks = out.weights + weight_words + strip_words;
  out.cells = out.masks + mask_words;
  out.tickets = reinterpret_cast<int*>(out.cells + steps);
  out.scale = find_gate_scale(context, product);

  with_variant(product.dtype, size, product.x, [&](auto type, auto width, auto) {
    launch(context, {dim3(out.count), kThreads}, pack<decltype(type), decltype(width)::value>, product, out);
  });
  return out;
}

}  // namespace moefuse::cuda::block_sparse
