// The sums of a product with quantised weights, which are decoded a few columns at a time.
#include "cpu/product.h"

namespace moefuse::cpu {
namespace {

using torch::stable::Tensor;

// In fp64, sums of integers are exact.
template <class R>
void multiply(const QuantizedProduct& product, int group, Range rows, float* sums) {
  const int depth = product.depth, columns = product.columns.count;
  const Tensor a = torch::stable::empty({rows.size(), depth}, kRealType<R>);
  with_type(product.dtype, [&](auto type) {
    in_parallel(rows.size(), depth, [&](int64_t line) {
      R* values = static_cast<R*>(a.data_ptr()) + line * depth;
      for (int i = 0; i < depth; ++i) values[i] = product.input<decltype(type), R>(rows.begin + line, i);
    });
  });
  for (int first = 0; first < columns; first += kSlab) {
    const int width = std::min(kSlab, columns - first);
    const Tensor b = torch::stable::empty({depth, width}, kRealType<R>);
    const Tensor slab = torch::stable::empty({rows.size(), width}, kRealType<R>);
    in_parallel(depth, width, [&](int64_t line) {
      R* values = static_cast<R*>(b.data_ptr()) + line * width;
      for (int i = 0; i < width; ++i) values[i] = product.weight<R>(group, line, first + i);
    });
    multiply_into(slab, a, b);
    const R* values = static_cast<const R*>(slab.data_ptr());
    for (int64_t line = 0; line < rows.size(); ++line)
      std::copy_n(values + line * width, width, sums + line * columns + first);
  }
}

}  // namespace

Tensor quantized_sums(const QuantizedProduct& product, int group, Range rows) {
  const Tensor sums = torch::stable::empty({rows.size(), product.columns.count}, kRealType<float>);
  (product.integer ? multiply<double> : multiply<float>)(product, group, rows, static_cast<float*>(sums.data_ptr()));
  return sums;
}

}  // namespace moefuse::cpu
