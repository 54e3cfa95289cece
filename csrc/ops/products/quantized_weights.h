// Quantised operands: the checks of weights and their description for a product, and int8 rows.
#pragma once

#include <tuple>

#include "ops/device.h"
#include "ops/tensors.h"

namespace moefuse::ops {

// The longest sum of products of int8 values that always fits int32.
constexpr int64_t kMaxIntegerDepth = (1 << 17) - 1;

// Holds on to any copies, so it must outlive the products that it describes.
class QuantizedArgument {
 public:
  struct Names {
    const char *w, *scale, *offset;
  };

  // Raises unless `w` holds matrices [depth, width] in one of the layouts, and the factors suit them.
  QuantizedArgument(Names names, const Tensor& w, const OptionalTensor& scale, const OptionalTensor& offset,
                    int64_t depth, int64_t width, const Argument& anchor);

  // `rows` [any, depth] times each group's matrix, or with `transposed` [any, width] times its transpose, for `count`
  // rows in all. `type` is that of the result where `rows` is int8.
  QuantizedProduct product(const Tensor& rows, int count, Indices ends, ScalarType type, bool transposed = false);

 private:
  Tensor w_;
  OptionalTensor scale_, offset_;
  int depth_, width_;
};

// Rows as int8, and their scales.
std::tuple<Tensor, Tensor> quantize_rows(Device& device, const Tensor& rows);

}  // namespace moefuse::ops
