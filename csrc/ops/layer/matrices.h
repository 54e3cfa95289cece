// A stack of weight matrices [E, out, in] in any format.
#pragma once

#include "common/formats/packed.h"
#include "ops/tensors.h"

namespace moefuse::ops {

struct Matrices {
  OptionalTensor data;  // floats, in either storage order; or codes
  OptionalTensor scale, zero, outer;
  int64_t format = 0;  // element | parts << 4 | block_rows << 8 | block_columns << 32; see `PackedMatrices`

  template <class Visit>
  void fields(const char* name, Visit&& visit) {
    visit(name, "", data);
    visit(name, "_scale", scale);
    visit(name, "_zero", zero);
    visit(name, "_outer", outer);
    visit(name, "_format", format);
  }

  explicit operator bool() const { return data.has_value(); }

  Element element() const { return Element(format & 15); }
  bool is_float() const { return element() == Element::kFloat; }
  bool is_panels() const { return element() == Element::kInt8Panels || element() == Element::kInt4Panels; }

  // [E, out, in]. Panels do not tell their inputs, and are taken to have `usual_inputs`.
  Sizes shape(const char* name, const char* axes, int64_t usual_inputs) const;

  // Raises unless the codes and the scales of quantised matrices suit each other, and then makes them dense.
  void settle_codes(const char* name, const Argument& anchor);

  // For settled matrices that are neither floats nor panels.
  PackedMatrices packed() const;
};

}  // namespace moefuse::ops
