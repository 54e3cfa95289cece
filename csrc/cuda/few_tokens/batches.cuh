// Groups the slots by expert, which each CTA does for itself in place of a sort.
#pragma once

#include "cuda/few_tokens/layer.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda::few_tokens {

// A batch is slots of one expert, at most as many as there are tokens. It is known by its first slot.
struct Batches {
  int bin[FewTokens::kMostSlots];
  uint8_t token[FewTokens::kMostSlots];
  uint8_t size[FewTokens::kMostSlots];  // 0 if no batch starts with this slot
  uint8_t member[FewTokens::kMostSlots][FewTokens::kMostTokens];

  // The whole CTA calls this.
  __device__ void find(const Sort& sort) {
    const Plan& plan = sort.plan;
    for (int slot = threadIdx.x; slot < plan.slots(); slot += blockDim.x) {
      bin[slot] = sort.bin(slot);
      token[slot] = slot / plan.top_k;
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < plan.slots(); slot += blockDim.x) {
      const int own = bin[slot];
      uint64_t same = 0;
      for (int other = 0; other < plan.slots(); ++other) same |= uint64_t{bin[other] == own} << other;
      uint64_t later = same >> slot << slot;
      const bool starts = own < plan.experts && __popcll(same ^ later) % plan.tokens == 0;
      size[slot] = starts ? min(__popcll(later), plan.tokens) : 0;
      for (int i = 0; i < size[slot]; ++i, later &= later - 1) member[slot][i] = __ffsll(later) - 1;
    }
    __syncthreads();
  }

  // A bit for each batch of this warp, when the CTA's warps take batches in turn.
  __device__ uint64_t dealt(int slots) const {
    const int lane = lane_index(), warps = blockDim.x / kWarp;
    uint64_t mine = 0;
    for (int first = 0, before = 0; first < slots; first += kWarp) {
      const bool starts = first + lane < slots && size[first + lane] > 0;
      const unsigned all = __ballot_sync(kAllLanes, starts);
      const int turn = (before + __popc(all & ((1u << lane) - 1))) % warps;
      mine |= uint64_t{__ballot_sync(kAllLanes, starts && turn == threadIdx.x / kWarp)} << first;
      before += __popc(all);
    }
    return mine;
  }

  // Nothing here needs the plan, but it is one of the operator's results.
  __device__ void write_plan(const Sort& sort) const {
    const Plan& plan = sort.plan;
    const auto slots_before = [&](int its_bin, int slot) {
      int count = 0;
      for (int other = 0; other < plan.slots(); ++other) count += bin[other] < its_bin + (other < slot);
      return count;
    };
    for (int expert = threadIdx.x; expert < plan.experts; expert += blockDim.x)
      plan.ends()[expert] = slots_before(expert + 1, 0);
    for (int slot = threadIdx.x; slot < plan.slots(); slot += blockDim.x)
      sort.place(slot, bin[slot], slots_before(bin[slot], slot));
  }
};

}  // namespace moefuse::cuda::few_tokens
