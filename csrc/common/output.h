// The step that starts an output for the Finalize epilogue to add onto, described without torch.
#pragma once

#include "common/pack.h"

namespace moefuse {

// The sizes or the ends of the groups that divide `rows` rows.
struct GroupList {
  Indices values;
  bool counts;
  int groups, rows;
};

// out[r] = shared_weight * shared[r - shared_offset] + the sum, in order of m, of terms[m] where row_index[m] = r.
//
// It also turns the group list into ends. A malformed list raises on CPU. On CUDA it makes `out` NaN, and the last
// end -1.
struct StartOutput {
  GroupList list;
  int32_t* ends;
  Floats out;  // [rows, width] Real
  int rows, width;

  Floats shared = {};
  int shared_rows = 0, shared_offset = 0;
  double shared_weight = 0;

  Floats terms = {};  // [list.rows, width] Real; optional
  Indices row_index = {};
  const int64_t* order = nullptr;  // sorts row_index, stably

  template <class R, int V>
  MOEFUSE_INLINE void fill(int row, int column, R start) const {
    R sum[V] = {};
    if (within(row - shared_offset, shared_rows)) shared.read(int64_t{row - shared_offset} * width + column, sum);
    MOEFUSE_UNROLL
    for (int i = 0; i < V; ++i) sum[i] = start + R(shared_weight) * sum[i];
    for (int rank = terms ? first_rank(row) : list.rows; rank < list.rows && row_at(rank) == row; ++rank) {
      const auto term = load<R, V>(terms.data, order[rank] * width + column);
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i) sum[i] += term[i];
    }
    store(out.data, int64_t{row} * width + column, Pack<R, V>::round(sum));
  }

 private:
  MOEFUSE_INLINE int64_t row_at(int rank) const {
    return within(order[rank], int64_t{list.rows}) ? row_index[order[rank]] : -1;
  }

  MOEFUSE_INLINE int first_rank(int row) const {
    int low = 0;
    for (int high = list.rows; low < high;) {
      const int middle = low + (high - low) / 2;
      row_at(middle) < row ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

}  // namespace moefuse
