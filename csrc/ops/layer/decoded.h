// Packed weights as floats in scratch memory, a few experts at a time.
#pragma once

#include "ops/layer/rows.h"

namespace moefuse::ops {

// The fewest windows, of about one size, whose experts fit `budget`. A window holds at least one, if there are any.
std::vector<Window> windows_within(int64_t budget, int experts, int64_t bytes_each);

// For an operand that starts at the window's first group: the one in which each group has its own index.
Operand from_window(Operand operand, Window window, int element_bytes);

class DecodedWeights {
 public:
  DecodedWeights(const Rows& rows, const Projection& projection);

  const std::vector<Window>& windows() const { return windows_; }

  // [experts from the window's first on, out, in], until the next call. An expert without rows holds anything.
  const Tensor& decode(Window window);

 private:
  const Rows& rows_;
  const Projection& projection_;
  std::vector<Window> windows_;
  Tensor scratch_;
};

}  // namespace moefuse::ops
