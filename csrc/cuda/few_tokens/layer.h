// The experts layer's forward pass on so few tokens that its time goes to reading weights and to the gaps between
// kernels. It takes two kernels instead of four. With 16-bit weights it does the same arithmetic in the same order.
#pragma once

#include "common/epilogue/hidden.h"
#include "common/formats/packed.h"
#include "common/routing.h"
#include "cuda/context.h"

namespace moefuse::cuda {

struct FewTokens {
  static constexpr int kMostTokens = 8, kMostSlots = 64;
  static constexpr int kStrip = 16;  // Both of the layer's widths are multiples of this.

  // Every operand lies along the depth, in lines that start on 16 bytes.
  struct Projection {
    Operand inputs, weights;
    int depth, columns;
    const void* bias;  // [experts, columns], or null

    // Packed weights, centred, take the place of `weights` in both projections or in neither.
    PackedMatrices codes = {};
    int column_shift = 0;
  };

  DType dtype;  // of 16 bits
  Sort sort;
  Hidden hidden;
  Projection up, down;  // The inputs of `up` are the tokens; those of `down` are `act`.
  void* act;            // [slots, hidden.units], by slot
  Combine combine;      // without rows

  void run(Context& context) const { up.codes.codes ? run_on_codes(context) : run_on_floats(context); }

 private:
  void run_on_floats(Context& context) const;
  void run_on_codes(Context& context) const;
};

}  // namespace moefuse::cuda
