#include "ops/layer/rows.h"

#include "ops/layer/torch_products.h"

namespace moefuse::ops {

Rows::Rows(Device& its_device, const Layer& its_layer, const Tensor& plan_data)
    : device(its_device),
      layer(its_layer),
      by_torch(takes_torch_products(device, layer)),
      indices_(as_dense(layer.offs ? *layer.offs : plan_data)) {
  if (layer.offs) {
    order = {layer.experts, layer.slots(), indices(indices_)};
  } else {
    plan = {layer.experts, layer.tokens, layer.top_k, static_cast<int32_t*>(indices_.data_ptr()),
            layer.slots() - layer.rows()};
    order = plan->order();
  }
}

Tensor Rows::sort(const OptionalTensor& weights) const {
  const OptionalTensor by_slot = as_dense(weights);
  const Tensor by_row = ops::empty(layer.x, {order.rows}, real_type(layer.type));
  device.run(SortWeights{order, floats(by_slot), floats(by_row)});
  return by_row;
}

Input Rows::sorted(const Input& input, const OptionalTensor& weights, const OptionalTensor& powers) const {
  const Tensor out = empty(input.width());
  Order from = order;
  from.tokens = input.gather;
  device.run(SortRows{from, input.width(), floats(input.values), input.values.stride(0), out.data_ptr(), out.stride(0),
                      data_of(weights), static_cast<float*>(data_of(powers))});
  return {out};
}

bool Rows::is_worth_sorting(const Input& input, int columns) const {
  // Gathering along the depth slows a product by about a tenth. From this many columns on, that is several times the
  // cost of sorting the rows beforehand, and their copy is small beside h.
  constexpr int kLeastColumns = 8192;
  return input.gather.index && (by_torch || (!layer.x.is_cpu() && !layer.fp8 && columns >= kLeastColumns));
}

Product Rows::times(const Input& input, Operand b, int columns) const {
  Product product = {start(Split::kRows, keeping_rows(input.values), input.gather, columns), b};
  product.rows = order.rows, product.depth = input.width();
  return product;
}

Product Rows::over(const Input& left, const Tensor& right) const {
  Product product = {start(Split::kDepth, keeping_columns(left.values), left.gather, right.size(1)),
                     keeping_columns(right)};
  product.rows = left.width(), product.depth = order.rows;
  return product;
}

Problem Rows::start(Split split, Operand a, Gather gather, int columns) const {
  Problem problem = {dtype_of(layer.type), split, order.experts, 0, 0, {columns}, order.ends, a, gather};
  problem.tf32 = layer.tf32;
  return problem;
}

}  // namespace moefuse::ops
