// out[row] = alpha[row] * product[row] + beta[row] * source[row], from the unrounded sums, into any type.
#pragma once

#include "common/epilogue/dense.h"

namespace moefuse {

// A number, times one for each row of the result if there are any.
struct RowFactor {
  double exact = 1;
  float single = 1;            // the same number, so that kernels convert nothing
  const void* rows = nullptr;  // Real

  template <class R>
  MOEFUSE_INLINE R at(int64_t row) const {
    const R number = std::is_same_v<R, double> ? exact : single;
    return rows ? number * load<R, 1>(rows, row)[0] : number;
  }
};

struct Addmm {
  DenseResult out;
  Floats source = {};  // Laid out like `out`, and may be it. No wider than the sums. Not read if null.
  RowFactor alpha = {}, beta = {};
  int rows_in_group = 0;  // of the factors; 0 where the groups share one matrix

  bool takes_packs_of(int size) const { return out.takes_packs_of(size); }

  template <class T>
  struct Op : EpilogueOp<Real<T>, Addmm> {
    using R = Real<T>;
    using EpilogueOp<R, Addmm>::EpilogueOp;
    using Cursor = DenseResult::Cursor;
    static constexpr int kVisits = 2, kSources = 1;

    template <class S, class O>
    struct Types {
      using Source = S;
      using Out = O;
    };

    struct Row {
      R alpha, beta;
    };

    MOEFUSE_INLINE Cursor locate(Corner corner) const { return this->args.out.locate(corner); }

    MOEFUSE_INLINE Row describe(int group, int row) const {
      const Addmm& args = this->args;
      const int64_t index = int64_t{group} * args.rows_in_group + row;
      return {args.alpha.at<R>(index), args.beta.at<R>(index)};
    }

    template <class Body>
    MOEFUSE_INLINE void choose(Body&& body) const {
      with_type_within<R>(this->args.source.dtype, [&](auto source) {
        with_type_within<R>(this->args.out.data.dtype,
                            [&](auto out) { body(Types<decltype(source), decltype(out)>{}); });
      });
    }

    template <int V, class Choice, class Copy>
    MOEFUSE_INLINE void fetch(Choice, Cursor cursor, Visit visit, int, Copy copy) const {
      const Addmm& args = this->args;
      copy(bool(args.source) & args.out.exists(cursor, visit),
           as_pack<V>(args.out.address<const typename Choice::Source>(args.source.data, cursor, visit)));
    }

    template <class Choice, int V, class Values>
    MOEFUSE_INLINE void apply(Choice, Cursor cursor, Visit visit, Values values, const Inputs<Op, V>& inputs) const {
      using Out = typename Choice::Out;
      const Addmm& args = this->args;
      const auto source = first_bits<Pack<typename Choice::Source, V>>(inputs.source[0]);
      const Pack<R, V> product = values(visit.offset);
      R sum[V];
      MOEFUSE_UNROLL
      for (int i = 0; i < V; ++i)
        sum[i] = inputs.row.alpha * product[i] + (args.source ? inputs.row.beta * source[i] : 0);
      store_if(args.out.exists(cursor, visit), args.out.address<Out>(args.out.data.data, cursor, visit),
               Pack<Out, V>::round(sum));
    }
  };
};

}  // namespace moefuse
