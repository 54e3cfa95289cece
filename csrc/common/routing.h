// The steps around the layer's products, described without torch.
//
// A slot is one choice of one token, numbered token * top_k + choice. Sorted by expert, the slots are the products'
// rows.
#pragma once

#include <cmath>

#include "common/product.h"

namespace moefuse {

// Which expert, slot and token each of the products' rows belongs to.
struct Order {
  int experts, rows;
  Indices ends;
  // These are absent for rows that came sorted: each is its own slot and token.
  const int32_t* slots = nullptr;
  Gather tokens = {};
  const int32_t* rows_of_slots = nullptr;
  int rowless = 0;  // as in `Plan`

  MOEFUSE_INLINE int slot_count() const { return rows + rowless; }
  MOEFUSE_INLINE bool is_grouped(int64_t row) const { return experts > 0 && row < rows && row < ends[experts - 1]; }

  // These give -1 if there is none.
  MOEFUSE_INLINE int slot_of(int row) const { return gathered({slots, slot_count()}, row); }
  MOEFUSE_INLINE int row_of(int slot) const { return gathered({rows_of_slots, rows}, slot); }
  MOEFUSE_INLINE int token_of(int row) const { return gathered(tokens, row); }

  // The expert whose group holds `row`, or `experts` if none does.
  MOEFUSE_INLINE int expert_of(int row) const {
    int low = 0, high = experts;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (ends[middle] > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

// The result of the sort, as views of one int32 array.
struct Plan {
  int experts, tokens, top_k;
  int32_t* data;
  int rowless = 0;  // The last slots in sorted order have no row. If one is not skipped, the groups are malformed.

  static constexpr int64_t size(int64_t experts, int64_t slots) { return experts + 3 * slots; }

  MOEFUSE_INLINE int slots() const { return tokens * top_k; }
  MOEFUSE_INLINE int rows() const { return slots() - rowless; }
  MOEFUSE_INLINE int32_t* ends() const { return data; }
  MOEFUSE_INLINE int32_t* slot_of_row() const { return ends() + experts; }  // skipped slots follow the last group
  MOEFUSE_INLINE int32_t* token_of_row() const { return slot_of_row() + slots(); }
  MOEFUSE_INLINE int32_t* row_of_slot() const { return token_of_row() + slots(); }  // -1 if skipped

  Order order() const {
    return {experts, rows(), {ends()}, slot_of_row(), {token_of_row(), tokens}, row_of_slot(), rowless};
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

// row_weights[row] = weights[slot of row], or 1 if there are none; 0 past the last group.
struct SortWeights {
  Order order;
  Floats weights, row_weights;

  template <class R>
  MOEFUSE_INLINE void move(int row) const {
    const int slot = order.slot_of(row);
    row_weights.set(row, slot < 0 || !order.is_grouped(row) ? R(0) : weights ? weights.get<R>(slot) : R(1));
  }
};

// out[row] = factor * source[token of row]; zeros past the last group.
//
// The factor is the row's weight, if there are any. With `powers` it is only a power of two near that weight, which is
// divided by it. That keeps fp16 gradients in the range where the eager layer has them, which weighs dout first.
struct SortRows {
  Order order;
  int width;
  Floats source;
  int64_t source_stride;
  void* out;  // of the source's type
  int64_t out_stride;
  void* row_weights = nullptr;  // [rows] Real
  float* powers = nullptr;      // [rows], written

  // The routing weight's gradient does not shrink with that weight, so the row must stay clear of the subnormals.
  static MOEFUSE_INLINE float power_for(float weight, float greatest) {
    const float wanted = fminf(fmaxf(fabsf(weight), 0x1p-5f / greatest), 1);
    return bit_cast<float>(bit_cast<uint32_t>(fmaxf(wanted, 0x1p-24f)) & 0x7f800000u);
  }
};

// out[slot] = its row's slab sums / power + <tokens[token], partners[expert or row]>, or 0 if it was skipped.
struct WeightGrad {
  Order order;
  int slabs;
  const void* slab_sums;  // [slabs, rows] Real
  const float* powers;    // [rows], from SortRows; 1 if absent
  int width;
  Floats tokens;
  int64_t token_stride;
  Floats partners;  // dense, of the tokens' type; optional
  bool partners_by_row;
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
