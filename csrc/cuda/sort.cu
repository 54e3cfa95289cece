// The stable counting sort of slots by expert. Each warp owns a run of slots and a histogram of them. One kernel counts
// for each CTA; the other turns all counts into first rows and places the slots. A single CTA needs only the second.
#include <algorithm>

#include "cuda/steps.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kHistogramBytes = 40 * 1024;  // for all of a CTA's warps
constexpr int kUnroll = 4;                  // loads in flight for each lane

struct Runs {
  int warps;   // in each CTA, that own a run
  int length;  // of each run
  int bins;
  int* counts;  // [CTAs, bins]
};

// Calls visit(slot, bin) in every lane for each 32 slots of this warp's run, with bin -1 past its end.
template <class Visit>
__device__ void walk_run(const Sort& sort, const Runs& runs, Visit visit) {
  const int warp = threadIdx.x / kWarp;
  if (warp >= runs.warps) return;
  const int64_t begin = (int64_t{blockIdx.x} * runs.warps + warp) * runs.length;
  const int64_t end = min(begin + runs.length, int64_t{sort.plan.slots()});
  for (int64_t first = begin; first < end; first += kUnroll * kWarp) {
    int bins[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t slot = first + i * kWarp + lane_index();
      bins[i] = slot < end ? sort.bin(slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kWarp < end) visit(int(first + i * kWarp + lane_index()), bins[i]);
    }
  }
}

// Fills histograms[warp][bin].
__device__ void count_runs(const Sort& sort, const Runs& runs, int* histograms) {
  for (int i = threadIdx.x; i < runs.warps * runs.bins; i += kThreads) histograms[i] = 0;
  __syncthreads();
  await_inputs();
  walk_run(sort, runs, [&](int, int bin) {
    if (bin >= 0) atomicAdd(&histograms[threadIdx.x / kWarp * runs.bins + bin], 1);
  });
  __syncthreads();
}

__device__ int count_of_cta(const Runs& runs, const int* histograms, int bin) {
  int count = 0;
  for (int warp = 0; warp < runs.warps; ++warp) count += histograms[warp * runs.bins + bin];
  return count;
}

__global__ __launch_bounds__(kThreads) void count_slots(Sort sort, Runs runs) {
  extern __shared__ int histograms[];
  count_runs(sort, runs, histograms);
  for (int bin = threadIdx.x; bin < runs.bins; bin += kThreads) {
    runs.counts[blockIdx.x * runs.bins + bin] = count_of_cta(runs, histograms, bin);
  }
}

__global__ __launch_bounds__(kThreads) void place_slots(Sort sort, Runs runs) {
  extern __shared__ int histograms[];
  __shared__ int warp_totals[kThreads / kWarp];
  count_runs(sort, runs, histograms);

  // Each count becomes the row of the first slot that it counted.
  int rows_so_far = 0;
  for (int first_bin = 0; first_bin < runs.bins; first_bin += kThreads) {
    const int bin = first_bin + threadIdx.x;
    int total = 0, in_earlier_ctas = 0;
    if (bin < runs.bins && gridDim.x == 1) {
      total = count_of_cta(runs, histograms, bin);
    } else if (bin < runs.bins) {
#pragma unroll 16
      for (int cta = 0; cta < gridDim.x; ++cta) {
        const int count = runs.counts[cta * runs.bins + bin];
        total += count;
        in_earlier_ctas += cta < blockIdx.x ? count : 0;
      }
    }
    int end = running_sum(total);
    if (lane_index() == kWarp - 1) warp_totals[threadIdx.x / kWarp] = end;
    __syncthreads();
    const int warp_total = lane_index() < kThreads / kWarp ? warp_totals[lane_index()] : 0;
    end += rows_so_far + __reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / kWarp ? warp_total : 0);
    rows_so_far += __reduce_add_sync(kAllLanes, warp_total);

    if (bin < sort.plan.experts && blockIdx.x == 0) sort.plan.ends()[bin] = end;
    for (int warp = 0, row = end - total + in_earlier_ctas; warp < runs.warps && bin < runs.bins; ++warp) {
      const int count = histograms[warp * runs.bins + bin];
      histograms[warp * runs.bins + bin] = row;
      row += count;
    }
    __syncthreads();
  }

  walk_run(sort, runs, [&](int slot, int bin) {
    int* next_rows = &histograms[threadIdx.x / kWarp * runs.bins];
    const unsigned same = __match_any_sync(kAllLanes, bin);
    const int earlier = __popc(same & ((1u << lane_index()) - 1));
    const int row = bin >= 0 ? next_rows[bin] + earlier : 0;
    __syncwarp();
    if (bin >= 0) {
      sort.place(slot, bin, row);
      if (earlier == 0) next_rows[bin] = row + __popc(same);
    }
    __syncwarp();
  });
}

}  // namespace

void run(Context& context, const Sort& sort) {
  const int slots = sort.plan.slots(), bins = sort.plan.experts + 1;
  const int most_warps = std::min<int>(kThreads / kWarp, kHistogramBytes / (bins * sizeof(int)));
  const int warps = std::clamp(ceil_div(slots, kWarp), 1, most_warps);
  // Every CTA reads every other's counts, so more CTAs than this would cost more than they save.
  const int ctas = std::clamp(ceil_div(slots, warps * kUnroll * kWarp), 1, 64);

  Runs runs = {warps, round_up(ceil_div(slots, ctas * warps), kWarp), bins, nullptr};
  const Shape shape = {dim3(ctas), kThreads, int(warps * bins * sizeof(int))};
  if (ctas > 1) {
    runs.counts = static_cast<int*>(context.scratch(ctas * bins * sizeof(int)));
    launch(context, shape, count_slots, sort, runs);
  }
  launch(context, shape, place_slots, sort, runs);
}

}  // namespace moefuse::cuda
