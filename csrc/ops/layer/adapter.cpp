#include "ops/layer/adapter.h"

namespace moefuse::ops {

LowRankTerm::LowRankTerm(Device& device, const Layer& layer, const Product& product, const Tensor& weights,
                         const Adapter& adapter, Pass pass)
    : thin_(empty(weights, {layer.slots(), adapter.rank()}, layer.type)) {
  if (adapter.rank() == 0) return;
  const bool forward = pass == Pass::kForward;
  const auto operand = forward ? keeping_rows : keeping_columns;
  const Tensor first = as_matrices(forward ? *adapter.a : *adapter.b, layer.type);
  // The kernel that reads this factor is compiled for the weights' storage order.
  second_ = as_matrices(forward ? *adapter.b : *adapter.a, layer.type, is_transposed(weights));

  Product narrow = product;
  narrow.columns = {adapter.rank()};
  narrow.b = operand(first);
  narrow.bias = nullptr;
  narrow.forecast = {};
  narrow.zero_rest = true;
  device.run(narrow, Store::dense(floats(thin_), narrow));
  extension_ = {adapter.rank(), keeping_rows(thin_), operand(*second_)};
}

}  // namespace moefuse::ops
