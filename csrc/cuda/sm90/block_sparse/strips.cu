// The pass before a product. It reads the plan and the gates, so that the product itself needs neither.
#include "cuda/sm90/block_sparse/strips.cuh"

#include "cuda/block_sparse/gate_scale.cuh"
#include "cuda/sm90/block_sparse/select.cuh"

namespace moefuse::cuda::sm90::block_sparse {
namespace {

using cuda::block_sparse::GateScale;

constexpr int kListThreads = 4 * kWarp;

// The block at `position` among a line's entries, if it is there and open, or -1.
__device__ int find_block(const SparseProduct& product, int begin, int end, int position) {
  const BlockLines::Entry* entries = product.lines().entries;
  if (begin >= end) return -1;
  for (int count = end - begin; count > 1; count -= count / 2) {
    if (entries[begin + count / 2].position <= position) begin += count / 2;
  }
  const BlockLines::Entry entry = entries[begin];
  if (entry.position != position || !within(entry.block, product.plan.blocks)) return -1;
  return product.gate && static_cast<const float*>(product.gate)[entry.block] == 0 ? -1 : entry.block;
}

__device__ void list_steps(const SparseProduct& product, const Strips& strips, int index) {
  const BlockLines& lines = product.lines();
  const int size = product.plan.size, blocks = product.plan.blocks;
  Strip strip{};
  int begin[kConsumerGroups], end[kConsumerGroups];
#pragma unroll
  for (int group = 0; group < kConsumerGroups; ++group) {
    const int place = index * kTileRows + group * kSlab;
    const int line = place / size < lines.count ? lines.by_size[place / size] : -1;
    const bool exists = within(line, lines.count);
    strip.feature[group] = exists ? line * size + place % size : -1;
    begin[group] = exists ? max(lines.starts[line], 0) : 0;
    end[group] = exists ? min(lines.starts[line + 1], blocks) : 0;
  }
  for (int first = 0; first < strips.most_steps; first += kListThreads) {
    const int slab = first + threadIdx.x;
    Step step = {slab * kSlab};
    bool needed = false;
#pragma unroll
    for (int group = 0; group < kConsumerGroups; ++group) {
      step.block[group] = find_block(product, begin[group], end[group], step.feature / size);
      needed |= slab < strips.most_steps && step.block[group] >= 0;
    }
    append_if(needed, step, strips.steps_of(index), strip.steps);
  }
  if (threadIdx.x == 0) strips.strips[index] = strip;
}

__device__ void summarize(const SparseProduct& product, const Strips& strips, float factor) {
  const BlockLines& lines = product.lines();
  const int64_t usual = 2 * int64_t{ceil_div(product.plan.blocks, lines.count)};
  int heavy = 0;
  for (int first = 0; first < lines.count; first += kListThreads) {
    const int line = first + threadIdx.x;
    heavy += __syncthreads_count(line < lines.count && int64_t{lines.starts[line + 1]} - lines.starts[line] > usual);
  }
  if (threadIdx.x == 0) *strips.summary = {0, ceil_div(heavy * product.plan.size, kTileRows), 1 / factor};
}

// wgmma cannot scale an operand that lies in shared memory. Each CTA takes a slab's worth of w.
template <class T>
__device__ void apply_gate(const SparseProduct& product, float factor, void* gated, int piece) {
  constexpr int kPacks = kSlab * kSlab / kChunk / kListThreads;
  const int slabs = product.plan.size / kSlab;
  const float gate = static_cast<const float*>(product.gate)[piece / (slabs * slabs)];
  if (gate == 0) return;
  const int64_t first = int64_t{piece} * kSlab * kSlab + threadIdx.x * kChunk;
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
  const int slabs = product.plan.size / kSlab;
  Strips strips{ceil_div(product.lines().count * slabs, kConsumerGroups), product.lines().length * slabs};
  const int64_t steps = int64_t{strips.count} * strips.most_steps;
  strips.strips = static_cast<Strip*>(
      context.scratch(strips.count * sizeof(Strip) + steps * sizeof(Step) + sizeof(Strips::Summary)));
  strips.steps = reinterpret_cast<Step*>(strips.strips + strips.count);
  strips.summary = reinterpret_cast<Strips::Summary*>(strips.steps + steps);
  const int pieces = product.gate ? product.plan.blocks * slabs * slabs : 0;
  if (product.gate) strips.gated = context.scratch(pieces * int64_t{sizeof(Slab)});
  const GateScale scale = cuda::block_sparse::find_gate_scale(context, product);
  with_half_type(product.dtype, [&](auto type) {
    launch(context, {dim3(strips.count + 1 + pieces), kListThreads}, sparse_strips<decltype(type)>, product, strips,
           scale);
  });
  return strips;
}

}  // namespace moefuse::cuda::sm90::block_sparse
