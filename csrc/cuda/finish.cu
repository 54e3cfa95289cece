// The steps around PyTorch's grouped GEMM. Each is one pass over memory.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

using T = BFloat16;

constexpr int kThreads = 128, kPack = 8, kSlabLanes = kSlab / kPack;
constexpr int kCtasEach = 7;  // on a multiprocessor

__global__ void copy_ends(const CopyEnds copy) {
  await_inputs();
  const bool good = well_formed(copy.ends, copy.groups, copy.rows);
  for (int group = threadIdx.x; group < copy.groups; group += blockDim.x) copy.out[group] = good ? copy.ends[group] : 0;
}

// A row of CTAs has one matrix of the result.
__global__ __launch_bounds__(kThreads) void fill_gaps(const FillGaps fill) {
  await_inputs();
  const Problem& product = fill.product;
  const bool by_rows = product.split == Split::kRows;
  const bool good = well_formed(product.ends, product.groups, by_rows ? product.rows : product.depth);
  const int group = blockIdx.y;
  const bool is_empty = product.ends[group] == (group > 0 ? product.ends[group - 1] : 0);
  const int64_t written = !good ? 0 : by_rows ? product.ends[product.groups - 1] : is_empty ? 0 : product.rows;
  const int64_t packs = product.columns.count / kPack;
  const uint32_t word = good ? 0 : 0x7fff7fff;
  for (int64_t i = written * packs + blockIdx.x * kThreads + threadIdx.x; i < product.rows * packs;
       i += gridDim.x * kThreads)
    static_cast<uint4*>(fill.out)[group * packs * product.rows + i] = {word, word, word, word};
}

// Eight lanes have one slice of a row.
template <class Epilogue>
__global__ __launch_bounds__(kThreads, kCtasEach) void finish(const __grid_constant__ SummedProduct product,
                                                              const __grid_constant__ Epilogue epilogue) {
  using Op = typename Epilogue::template Op<T>;
  await_inputs();
  const Op op(epilogue);
  const bool good = well_formed(product.ends, product.groups, product.rows);
  const int covered = good ? product.ends[product.groups - 1] : 0,
            rows = good && !product.zero_rest ? covered : product.rows;
  const unsigned slices = ceil_div(product.columns.computed(), Op::kSlabs * kSlab), all = rows * slices;
  const unsigned step = gridDim.x * kThreads / kSlabLanes, offset = threadIdx.x % kSlabLanes * kPack;
  const unsigned own = lane_index() / kSlabLanes;

  for (unsigned first = (blockIdx.x * kThreads + threadIdx.x) / kSlabLanes - own; first < all; first += step) {
    const unsigned item = min(first + own, all - 1);
    const int row = item / slices, column0 = item % slices * Op::kSlabs * kSlab;
    const bool has_bias = product.bias && row < covered;
    const int group = has_bias ? Order{product.groups, product.rows, product.ends}.expert_of(row) : 0;
    const auto values = [&](int position) {
      const int column = product.columns.stored(column0 + position);
      float sums[kPack];
      const auto add = [&](const void* data, int64_t index) {
        const auto pack = load<T, kPack>(data, index);
#pragma unroll
        for (int i = 0; i < kPack; ++i) sums[i] += pack[i];
      };
#pragma unroll
      for (float& sum : sums) sum = good ? 0 : __int_as_float(0x7fffffff);
#pragma unroll
      for (const auto& [data, from, count] : product.terms) {
        if (row < covered && within(column - from, count)) add(data, int64_t{row} * count + column - from);
      }
      if (has_bias && column < product.columns.count)
        add(product.bias, int64_t{group} * product.columns.count + column);
      return Pack<T, kPack>::round(sums);
    };
    if constexpr (Op::kSlabs > 1) {  // Its second slab would be asked for only when the first has come.
      const auto& [data, from, count] = product.terms[0];
      if (const int column = product.columns.stored(column0 + kSlab + offset); column < count)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(advance<const T>(data, int64_t{row} * count + column)));
    }
    const Corner corner = {group, row, column0};
    const bool owned = first + own < all;
    [[maybe_unused]] const float sum = apply_directly<kPack>(op, corner, offset, values, owned);
    if constexpr (Op::kSumsRows)
      op.put_sum(op.locate(corner), {0, 0, 0, owned && offset == 0}, sum_lanes<kSlabLanes>(sum));
  }
}

template <class Epilogue>
bool try_finish(Context& context, const SummedProduct& product, const AnyEpilogue& any) {
  const Epilogue* epilogue = std::get_if<Epilogue>(&any);
  if (epilogue)
    launch(context, {dim3(kCtasEach * context.gpu().multiprocessors), kThreads}, finish<Epilogue>, product, *epilogue);
  return epilogue;
}

}  // namespace

void run(Context& context, const CopyEnds& copy) { launch(context, {1, kThreads}, copy_ends, copy); }

void run(Context& context, const FillGaps& fill) {
  const int matrices = fill.product.split == Split::kRows ? 1 : fill.product.groups;
  const int ctas = ceil_div(2 * kCtasEach * context.gpu().multiprocessors, matrices);
  launch(context, {dim3(ctas, matrices), kThreads}, fill_gaps, fill);
}

void run(Context& context, const SummedProduct& product, const AnyEpilogue& any) {
  if (!try_finish<Store>(context, product, any) && !try_finish<Activate>(context, product, any) &&
      !try_finish<ActivateGrad>(context, product, any))
    throw std::logic_error("moefuse: PyTorch's products were given an epilogue that the layer does not use");
}

}  // namespace moefuse::cuda
