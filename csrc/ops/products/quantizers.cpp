// Quantising activations, and measuring a tensor.
#include <tuple>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/products/quantized_weights.h"

namespace moefuse::ops {

std::tuple<Tensor, Tensor> quantize_rows(Device& device, const Tensor& rows) {
  const int height = rows.size(0), width = rows.size(1);
  const Tensor out = empty(rows, {height, width}, ScalarType::Char), scales = empty(rows, {height}, ScalarType::Float);
  device.run(QuantizeRows{floats(rows), rows.stride(0), height, width, static_cast<int8_t*>(out.data_ptr()),
                          static_cast<float*>(scales.data_ptr())});
  return {out, scales};
}

namespace {

std::tuple<Tensor, Tensor> quantize_per_token(Tensor x) {
  Argument("x", x).is_computable().has_rank(2, "[M, K]");
  check_limit("x", "rows", x.size(0), kMaxRows);
  check_limit("x", "columns", x.size(1), kMaxWidth);
  Device device(x);
  return quantize_rows(device, as_rows(x, x.scalar_type()));
}

// A Tally in each row.
Tensor measure(Tensor x, double saturate, double flush, int64_t parts) {
  Argument("x", x).is_computable();
  MOEFUSE_REQUIRE(within(parts - 1, kMaxExperts), "parts must be from 1 to ", kMaxExperts, ", but is ", parts);
  Device device(x);
  x = as_dense(x);
  const Tensor out = empty(x, {parts, sizeof(Tally) / sizeof(double)}, ScalarType::Double);
  device.run(
      Measure{floats(x), x.numel(), saturate, flush, static_cast<Tally*>(out.data_ptr()), static_cast<int>(parts)});
  return out;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def("_quantize_per_token(Tensor x) -> (Tensor, Tensor)");
  library.def("_measure(Tensor x, float saturate, float flush, int parts) -> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_quantize_per_token", TORCH_BOX(&quantize_per_token));
  library.impl("_measure", TORCH_BOX(&measure));
}

}  // namespace moefuse::ops
