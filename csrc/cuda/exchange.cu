// The steps around expert parallelism's all-to-alls. A thread has an index to write, or a warp a row to move.
#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

template <class Step>
__global__ __launch_bounds__(kThreads) void index_copies(const Step step) {
  await_inputs();
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < step.items()) step.write(item);
}

struct GreatestInWarp {
  __device__ uint32_t operator()(uint32_t own) const { return __reduce_max_sync(kAllLanes, own); }
};

template <class Step, class T, int V>
__global__ __launch_bounds__(kThreads, 4) void move_copies(const Step step) {
  await_inputs();
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (row < step.items()) step.template move<T, V>(row, {lane_index(), kWarp}, GreatestInWarp{});
}

template <class Step>
void write_items(Context& context, const Step& step) {
  if (step.items() > 0) launch(context, {dim3(ceil_div(step.items(), kThreads)), kThreads}, index_copies<Step>, step);
}

template <class Step, class T>
void move_rows_of(Context& context, const Step& step, int width, T) {
  constexpr int V = 16 / sizeof(T);
  launch(context, {dim3(ceil_div(step.items(), kWarps)), kThreads},
         width % V == 0 ? move_copies<Step, T, V> : move_copies<Step, T, 1>, step);
}

// In fp64 too: routing weights may have that type, and it is for the layer to refuse such an x, on every rank.
template <class Step>
void move_rows(Context& context, const Step& step, DType dtype, int width) {
  if (step.items() == 0) return;
  if (dtype == DType::kFloat64) return move_rows_of(context, step, width, double{});
  with_cuda_type(dtype, [&](auto type) { move_rows_of(context, step, width, type); });
}

}  // namespace

void run(Context& context, const KeyCopies& key) { write_items(context, key); }
void run(Context& context, const ListCopies& list) { write_items(context, list); }
void run(Context& context, const SumCopies& sum) { move_rows(context, sum, sum.out.dtype, sum.width); }

void run(Context& context, const SpreadCopies& spread) {
  move_rows(context, spread, spread.envelope.dtype, spread.envelope.width);
}

void run(Context& context, const OpenMessage& open) {
  move_rows(context, open, open.envelope.dtype, open.envelope.width);
}

}  // namespace moefuse::cuda
