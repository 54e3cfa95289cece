// The pass before a product. It reads the plan and the gates, so that the product itself needs neither.
#include "cuda/block_sparse/gate_scale.cuh"
#include "cuda/sm90/block_sparse/select.cuh"
#include "cuda/sm90/block_sparse/strips.cuh"

namespace moefuse::cuda::sm90::block_sparse {
namespace {

using cuda::block_sparse::GateScale;

constexpr int kListThreads = 4 * kWarp;

struct Entries {
  int begin, end;

  // Those of `count` lines from `first` on, as far as they are among these.
  __device__ Entries of_lines(const BlockLines& lines, int first, int count) const {
    const int from = min(max(lines.starts[min(first, lines.count)], begin), end);
    return {from, min(max(lines.starts[min(first + count, lines.count)], from), end)};
  }
  __device__ int count() const { return end - begin; }
};

__device__ Entries entries_of(const SparseProduct& product, int strip) {
  const int lines = kTileRows / product.plan.size;
  return Entries{0, product.plan.blocks}.of_lines(product.lines(), strip * lines, lines);
}

// How many strips have more than `blocks`, or as many and come before `before`.
__device__ int count_longer(const SparseProduct& product, const Strips& strips, int blocks, int before) {
  int longer = 0;
  for (int first = 0; first < strips.count; first += kListThreads) {
    const int other = first + threadIdx.x;
    longer +=
        __syncthreads_count(other < strips.count && entries_of(product, other).count() + (other < before) > blocks);
  }
  return longer;
}

// Half of the threads look after each warpgroup's line. They scatter its open blocks over a window of steps, of which
// a thread then has one.
__device__ void list_steps(const SparseProduct& product, const Strips& strips, int index) {
  constexpr int kTeam = kListThreads / kConsumerGroups;
  __shared__ int window[kConsumerGroups][kListThreads];
  const BlockLines& lines = product.lines();
  const int size = product.plan.size, group = threadIdx.x / kTeam;
  const Entries all = entries_of(product, index);
  const Entries own = all.of_lines(lines, (index * kTileRows + group * kSlab) / size, 1);
  const int rank = count_longer(product, strips, all.count(), index);

  Strip strip = {index * kTileRows, all.begin * (size / kSlab)};
  for (int first = 0; first < lines.length; first += kListThreads * kSlab / size) {
    for (auto& blocks : window) blocks[threadIdx.x] = -1;
    __syncthreads();
    for (int i = own.begin + threadIdx.x % kTeam; i < own.end; i += kTeam) {
      const auto [position, block] = lines.entries[i];
      if (position < first || position >= min(first + kListThreads, lines.length)) continue;
      if (!within(block, product.plan.blocks)) continue;
      if (!product.gate || static_cast<const float*>(product.gate)[block] != 0) window[group][position - first] = block;
    }
    __syncthreads();
    const int slab = threadIdx.x, place = slab * kSlab / size;
    const Step step = {first * size + slab * kSlab, {window[0][place], window[1][place]}};
    append_if(step.block[0] >= 0 || step.block[1] >= 0, step, strips.steps + strip.first_step, strip.steps);
  }
  if (threadIdx.x == 0) strips.strips[rank] = strip;
}

__device__ void summarize(const SparseProduct& product, const Strips& strips, float factor) {
  const int heavy = count_longer(product, strips, 2 * ceil_div(product.plan.blocks, strips.count), 0);
  if (threadIdx.x == 0) *strips.summary = {0, heavy, 1 / factor};
}

// wgmma cannot scale an operand that lies in shared memory. Each CTA takes a slab's worth of w.
template <class T>
__device__ void apply_gate(const SparseProduct& product, float factor, void* gated, int piece) {
  constexpr int kPacks = kSlab * kSlab / kChunk / kListThreads;
  const int slabs = product.plan.size / kSlab;
  const int64_t first = int64_t{piece} * kSlab * kSlab + threadIdx.x * kChunk;
  const float gate = static_cast<const float*>(product.gate)[piece / (slabs * slabs)];
  if (gate == 0) return;
  Pack<T, kChunk> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) packs[i] = load<T, kChunk>(product.w, first + i * kListThreads * kChunk);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    float values[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = gate * packs[i][j] * factor;
    store(gated, first + i * kListThreads * kChunk, Pack<T, kChunk>::round(values));
  }
}

template <class T>
__global__ __launch_bounds__(kListThreads) void sparse_strips(const __grid_constant__ SparseProduct product,
                                                              const __grid_constant__ Strips strips,
                                                              const GateScale scale) {
  await_inputs();
  const int index = blockIdx.x;
  if (index < strips.count) return list_steps(product, strips, index);
  if (index == strips.count) return summarize(product, strips, scale.factor());
  apply_gate<T>(product, scale.factor(), strips.gated, index - strips.count - 1);
}

}  // namespace

Strips list_strips(Context& context, const SparseProduct& product) {
  const int size = product.plan.size;
  Strips strips{ceil_div(product.lines().count * size, kTileRows)};
  const int64_t steps = product.plan.blocks * (size / kSlab);  // if no two lines share any
  strips.strips = static_cast<Strip*>(
      context.scratch(strips.count * sizeof(Strip) + steps * sizeof(Step) + sizeof(Strips::Summary)));
  strips.steps = reinterpret_cast<Step*>(strips.strips + strips.count);
  strips.summary = reinterpret_cast<Strips::Summary*>(strips.steps + steps);
  const int64_t gated = product.gate ? int64_t{product.plan.blocks} * size * size : 0;
  if (product.gate) strips.gated = context.scratch(gated * size_of(product.dtype));
  const GateScale scale = cuda::block_sparse::find_gate_scale(context, product);
  const Shape shape = {dim3(strips.count + 1 + gated / (kSlab * kSlab)), kListThreads};
  with_half_type(product.dtype,
                 [&](auto type) { launch(context, shape, sparse_strips<decltype(type)>, product, strips, scale); });
  return strips;
}

}  // namespace moefuse::cuda::sm90::block_sparse
