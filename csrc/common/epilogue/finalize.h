// The epilogue that finalises the routing: scale a row, add the bias, weigh it, and add it onto its row of the output.
#pragma once

#include "common/epilogue/epilogue.h"

namespace moefuse {

// On the GPU the additions are atomic. On CPU, rows must come one after another.
template <class R, int V>
MOEFUSE_INLINE void add_if(bool condition, R* sums, const R (&terms)[V]) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 900 && V == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                     int{condition}),
                 "l"(sums), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
  } else {
    for (int i = 0; i < V && condition; ++i) atomicAdd(sums + i, terms[i]);
  }
#else
  for (int i = 0; i < V && condition; ++i) sums[i] += terms[i];
#endif
}

// All arrays but the indices are Real.
struct Finalize {
  void* out;  // [out_rows, columns]
  int out_rows, columns, groups;
  // Each of these may be null.
  Indices row_index;           // [rows]
  const void* pertoken_scale;  // [rows]
  const void* logit;           // [rows]
  const void* bias;            // [groups, columns]

  bool takes_packs_of(int size) const { return columns % size == 0; }

  template <class T>
  struct Op : EpilogueOp<Real<T>, Finalize> {
    using R = Real<T>;
    using EpilogueOp<R, Finalize>::EpilogueOp;
    static constexpr int kVisits = 2, kSources = 1;
    static constexpr bool kScatters = true;

    struct Cursor {
      R* out;  // in row 0
      const R* bias;
      int columns_left;
    };

    struct Row {
      int destination;  // -1 to skip the row
      R of_product, of_bias;
    };

    MOEFUSE_INLINE Cursor locate(Corner corner) const {
      const Finalize& args = this->args;
      // Rows outside the groups come only with a malformed list, which has made the output NaN already.
      return {advance<R>(args.out, corner.column),
              advance<const R>(args.bias, int64_t{corner.group} * args.columns + corner.column),
              corner.group < args.groups ? args.columns - corner.column : 0};
    }

    MOEFUSE_INLINE Row describe(int, int row) const {
      const Finalize& args = this->args;
      const int64_t index = args.row_index.data ? args.row_index[row] : row;
      const R logit = args.logit ? load<R, 1>(args.logit, row)[0] : 1;
      const R scale = args.pertoken_scale ? load<R, 1>(args.pertoken_scale, row)[0] : 1;
      return {within(index, int64_t{args.out_rows}) ? static_cast<int>(index) : -1, logit * scale, logit};
    }

    template <int V, class Copy>
    MOEFUSE_INLINE void fetch(std::nullptr_t, Cursor cursor, Visit visit, int, Copy copy) const {
      const int column = visit.columns + visit.offset;
      copy((this->args.bias != nullptr) & visit.owned & (column < cursor.columns_left),
           as_pack<V>(shifted(cursor.bias, column)));
    }

    template <int V, class Values>
    MOEFUSE_INLINE void apply(std::nullptr_t, Cursor cursor, Visit visit, Values values,
                              const Inputs<Op, V>& inputs) const {
      const auto [destination, of_product, of_bias] = inputs.row;
      const int column = visit.columns + visit.offset;
      const Pack<R, V> product = values(visit.offset);
      R terms[V];
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i)
        terms[i] = of_product * product[i] + (this->args.bias ? of_bias * inputs.source[0][i] : 0);
      R* sums = advance<R>(shifted(cursor.out, column), uint64_t{uint32_t(destination)} * uint32_t(this->args.columns));
      add_if(visit.owned & (destination >= 0) & (column < cursor.columns_left), sums, terms);
    }
  };
};

}  // namespace moefuse
