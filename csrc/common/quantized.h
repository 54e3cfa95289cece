// A grouped product whose weights are integers, described without torch.
#pragma once

#include "common/epilogue/all.h"

namespace moefuse {

// The rows of a weight matrix that share a scale form a span. Unless there is only one, it is a multiple of this.
constexpr int kSpanMultiple = 32;

// Matrices [height, width] of int8, or of int4 with the even columns in the low halves of bytes. Their lines are cut
// into panels of 2^panel_shift bytes, which is all that tells the plain, the NZ and the prepacked layout apart.
struct QuantizedWeights {
  const uint8_t* data;
  int bits;
  int height, width;
  int panel_shift;
  int64_t group_stride, panel_stride, line_stride;  // in bytes
  const float *scale, *offset;                      // [groups, spans, width], or null
  int spans, span;

  static constexpr int kOnePanel = 30;

  MOEFUSE_INLINE int integer(int group, int k, int n) const {
    const int byte = bits == 8 ? n : n / 2, panel = byte >> panel_shift;
    const uint8_t value =
        data[group * group_stride + panel * panel_stride + k * line_stride + byte - (panel << panel_shift)];
    return bits == 8 ? int8_t(value) : int8_t(n % 2 ? value : value << 4) >> 4;
  }

  MOEFUSE_INLINE float factor(const float* factors, int group, int k, int n, float absent) const {
    return factors ? factors[(int64_t{group} * spans + k / span) * width + n] : absent;
  }
};

// The groups split the rows, and the columns are in stored order. If `a` is int8, `dtype` is that of the bias and the
// result.
struct QuantizedProduct : Problem {
  QuantizedWeights w;
  bool transposed = false;         // whether the depth runs along w's width, as in backward; not with `integer`
  bool integer = false;            // whether `a` is int8
  const float* a_scale = nullptr;  // for each row of an int8 `a`; 1 if absent
  int expected_rows = 0;           // of a group; a hint

  // The value that an element of `a` stands for.
  template <class T, class R>
  MOEFUSE_INLINE R input(int row, int position) const {
    if (gather.index && !within(row = gather.index[row], gather.size)) return 0;
    const int64_t index = row * a.outer_stride + position;
    if (!integer) return load<T, 1>(a.data, index)[0];
    return static_cast<const int8_t*>(a.data)[index] * R(a_scale ? a_scale[row] : 1);
  }

  // The value that a weight stands for.
  template <class R>
  MOEFUSE_INLINE R weight(int group, int position, int column) const {
    const int k = transposed ? column : position, n = transposed ? position : column;
    const R value = w.integer(group, k, n);
    const R scale = w.factor(w.scale, group, k, n, 1), offset = w.factor(w.offset, group, k, n, 0);
    return integer ? value * scale + offset : (value + offset) * scale;
  }
};

// Its kernels have these epilogues alone, and for w transposed only the first.
using QuantizedEpilogue = std::variant<Store, Activate, Finalize>;

// Whether a scale for each column, applied to the finished sums, is all that the weights need.
MOEFUSE_INLINE bool scales_last(const QuantizedProduct& product) {
  return !product.transposed && !product.w.offset && product.w.spans == 1;
}

}  // namespace moefuse
