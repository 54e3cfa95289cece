// The operands of the layer's products in FP8. docs/fp8.md explains the recipe.
#pragma once

#include "ops/layer/decoded.h"

namespace moefuse::ops {

// The input's cast. Unless it has one, it is given one with a scale for each row.
const Fp8Rows& in_fp8_rows(const Rows& rows, Input& input);

// A projection's weights with a scale for each 128 x 128, K-major for one pass. Gate and up halves are cast apart.
//
//   forward    codes [E, out, in]
//   backward   codes [E, in, out], each part of `out` filled to whole blocks with zeros
//
// Weights that are stored in such blocks keep their codes and scales.
class Fp8Weights {
 public:
  Fp8Weights(const Rows& rows, const Projection& projection, Pass pass);

  static int parts_of(const Projection& projection);

  // All of the weights at once, for `Projection::cast` and `cast_scale`.
  static std::vector<Tensor> cast_whole(const Rows& rows, const Projection& projection, Pass pass);

  const std::vector<Window>& windows() const { return windows_; }

  // `product` on these operands. It casts the window's experts if need be, over those of the last call.
  Fp8Product product(const Product& product, const Fp8Rows& a, Window window);

 private:
  Sizes codes_shape(int experts) const;
  Sizes scales_shape(int experts) const;
  void cast(Window window);

  const Rows& rows_;
  const Projection& projection_;
  const Pass pass_;
  const int parts_, part_rows_;
  const bool is_stored_;
  bool is_ready_ = false;
  std::vector<Window> windows_;
  std::optional<DecodedWeights> decoded_;
  OptionalTensor codes_, scales_;
};

// The operands of a wgrad, in panels.
struct Fp8Wgrad {
  Product shape;
  Tensor tokens, slots, slot_scales;

  // For some of the slots' columns, which are the result's rows.
  Fp8Product product(int first, int columns) const;
};

// Backward's casts of rows by slot.
class Fp8Panels {
 public:
  explicit Fp8Panels(const Rows& rows) : rows_(rows) {}

  // Gives nothing unless this layer's wgrad runs in FP8. With `dgrad_parts` it also does the job of `cast_for_dgrad`.
  std::optional<Fp8Wgrad> cast_for_wgrad(Input& tokens, Input& slots, int dgrad_parts = 0);

  // Sets `slots.fp8`, for weights of that many parts.
  void cast_for_dgrad(Input& slots, int parts);

 private:
  const Panels& panels();
  CastSlots start_cast(Input& slots, int dgrad_parts);

  const Rows& rows_;
  OptionalTensor lists_;
  Panels panels_ = {};
};

}  // namespace moefuse::ops
