// What every epilogue shares. An epilogue says what becomes of a product's values, per row and column; the kernels and
// the CPU operators decide which thread sees which values, and when.
//
// An epilogue is a plain struct of arguments that says whether it `takes_packs_of(V)` columns, and has a member
// template `Op<T>` for operands of type T. `op.locate(corner)` does the wide address arithmetic for a block of them,
// and
//
//   op.apply(choice, cursor, visit, values, inputs)
//
// handles V neighbouring columns of one row, near the cursor that `locate` gave. `values(i)` gives the V values from
// column i of the slice, as `Op::Value`. On Hopper, `apply` runs in the shadow of the tensor cores with nothing to hide
// its latencies but its own instructions, so it should be free of branches and of 64-bit products.
#pragma once

#include "common/product.h"

namespace moefuse {

// Where a slice starts in one row.
struct Corner {
  int group, row;
  int column;  // in computed order
};

// Some columns of one row, in the same tile as a corner.
struct Visit {
  int rows, columns;  // from the corner to the row and its slice
  int offset;         // within the slice: a multiple of V below kSlab
  bool owned;         // If not, nothing may be written.
};

// The strides that a visit steps along must be below this, so that a visit's distance in bytes fits 32 bits.
constexpr int kShiftableStride = 1 << 22;

// Addresses are formed whether or not they will be used, so from null pointers too. That is defined only for integers.
template <class T>
MOEFUSE_INLINE T* advance(const void* array, int64_t elements) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(array) + elements * sizeof(T));
}

template <class T>
MOEFUSE_INLINE T* shifted(T* pointer, int elements) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + uint32_t(elements) * uint32_t{sizeof(T)});
}

// The traits that an `Op` may override.
template <class T, class Arguments>
struct EpilogueOp {
  using Value = T;
  static constexpr int kSlabs = 1;   // slabs in a slice
  static constexpr int kVisits = 1;  // that Hopper makes at a time: 1, 2 or 4, the fewer the more arithmetic each has

  // With sources, `Op` has `fetch<V>(choice, cursor, visit, which, copy)`, which calls `copy(exists, address)` for a
  // pack that `apply` will need.
  static constexpr int kSources = 0;

  // What `apply` needs to know of its row, in a few words. An `Op` that has any gives it by `describe(group, row)`.
  struct Row {};

  // If set, `apply` returns a term, and `put_sum(cursor, visit, sum)` gets the total over a row of a slice.
  static constexpr bool kSumsRows = false;

  // If set, different rows may add onto the same place.
  static constexpr bool kScatters = false;

  const Arguments& args;

  MOEFUSE_INLINE explicit EpilogueOp(const Arguments& arguments) : args(arguments) {}

  // Makes the run-time choices that `apply` would otherwise branch on, and passes them on as a type.
  template <class Body>
  MOEFUSE_INLINE void choose(Body&& body) const {
    body(nullptr);
  }
};

template <class T, class Epilogue>
MOEFUSE_INLINE auto op_of(const Epilogue& epilogue) {
  return typename Epilogue::template Op<T>(epilogue);
}

// What was fetched ahead for one call of `apply`.
template <class Op, int V>
struct Inputs {
  Pack<typename Op::Value, V> source[2];  // A source of a narrower type fills the first bytes.
  typename Op::Row row;
};

template <class Op>
constexpr bool kDescribesRows = !std::is_empty_v<typename Op::Row>;

// V columns with nothing fetched ahead. Returns their term of the row sum.
template <int V = 1, class Op, class Values>
MOEFUSE_INLINE Real<typename Op::Value> apply_directly(const Op& op, Corner corner, int offset, Values values,
                                                       bool owned = true) {
  const auto cursor = op.locate(corner);
  const Visit visit = {0, 0, offset, owned};
  Inputs<Op, V> inputs{};
  if constexpr (kDescribesRows<Op>) inputs.row = op.describe(corner.group, corner.row);
  Real<typename Op::Value> term = 0;
  op.choose([&](auto choice) {
    if constexpr (Op::kSources > 0) {
      MOEFUSE_UNROLL
      for (int which = 0; which < Op::kSources; ++which) {
        op.template fetch<V>(choice, cursor, visit, which, [&](bool exists, const auto* pack) {
          if (exists) inputs.source[which] = widen_bits<Pack<typename Op::Value, V>>(*pack);
        });
      }
    }
    if constexpr (Op::kSumsRows) {
      term = op.apply(choice, cursor, visit, values, inputs);
    } else {
      op.apply(choice, cursor, visit, values, inputs);
    }
  });
  return term;
}

}  // namespace moefuse
