// The steps around the layer's products, described without torch.
//
// A slot is one choice of one token, numbered token * top_k + choice. Sorted by expert, the slots are the products'
// rows.
#pragma once

#include "common/product.h"

namespace moefuse {

// The result of the sort, as views of one int32 array.
struct Plan {
  int experts, tokens, top_k;
  int32_t* data;

  static constexpr int64_t size(int64_t experts, int64_t slots) { return experts + 3 * slots; }

  MOEFUSE_INLINE int slots() const { return tokens * top_k; }
  MOEFUSE_INLINE int32_t* ends() const { return data; }
  MOEFUSE_INLINE int32_t* slot_of_row() const { return ends() + experts; }  // skipped slots follow the last group
  MOEFUSE_INLINE int32_t* token_of_row() const { return slot_of_row() + slots(); }
  MOEFUSE_INLINE int32_t* row_of_slot() const { return token_of_row() + slots(); }  // -1 if skipped

  MOEFUSE_INLINE Gather gather() const { return {token_of_row(), tokens}; }

  // The expert whose group holds `row`, or `experts` if none does.
  MOEFUSE_INLINE int expert_of_row(int row) const {
    int low = 0, high = experts;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (ends()[middle] > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

// Fills a plan by a stable counting sort.
struct Sort {
  Indices expert_ids;
  Plan plan;

  // Skipped slots sort into one more bin than there are experts.
  MOEFUSE_INLINE int bin(int slot) const {
    const int64_t id = expert_ids[slot];
    return within(id, int64_t{plan.experts}) ? static_cast<int>(id) : plan.experts;
  }

  MOEFUSE_INLINE void place(int slot, int bin, int row) const {
    plan.slot_of_row()[row] = slot;
    plan.token_of_row()[row] = slot / plan.top_k;
    plan.row_of_slot()[slot] = bin < plan.experts ? row : -1;
  }
};

// out[token] = shared_weight * shared[token] + the sum, in order of choice, of weights[slot] * rows[row of slot].
struct Combine {
  Plan plan;
  int width;
  Floats rows;
  Floats out;
  Floats weights = {};  // 1 if absent
  Floats shared = {};
  double shared_weight = 0;
};

// row_weights[row] = weights[slot of row].
struct SortWeights {
  Plan plan;
  Floats weights, row_weights;

  template <class R>
  MOEFUSE_INLINE void move(int row) const {
    const int slot = plan.slot_of_row()[row];
    row_weights.set(row, within(slot, plan.slots()) ? weights.get<R>(slot) : R(0));
  }
};

// out[slot] = the sum of its row's slab sums + <dout[token], down_bias[expert]>, or 0 if it was skipped.
struct WeightGrad {
  Plan plan;
  int slabs;
  const void* slab_sums;  // [slabs, slots] Real
  int width;
  Floats dout;
  int64_t dout_stride;
  Floats down_bias;  // of dout's type; optional
  Floats out;
};

// out[group] = the sum over the group's rows of row_weights[row] * source[row, or the row that it gathers].
struct GroupSum {
  int groups, rows, width;
  Indices ends;
  Floats source;
  int64_t source_stride;
  Floats out;
  Gather gather = {};
  const void* row_weights = nullptr;  // [rows] Real; 1 if absent
};

}  // namespace moefuse
