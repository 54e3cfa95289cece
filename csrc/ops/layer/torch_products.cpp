#include "ops/layer/torch_products.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "common/overrides.h"

namespace moefuse::ops {
namespace {

constexpr int kMostGroups = 1023;  // PyTorch's limit
constexpr int kMultiple = 8;

}  // namespace

bool takes_torch_products(const Device& device, const Layer& layer) {
  const int forced = overrides().torch_products;
  if (forced >= 0 ? !forced : device.capability() / 10 != 10) return false;
  const auto suits = [](int width) { return width > 0 && width % kMultiple == 0; };
  const int64_t slabs = int64_t{layer.rows()} * ceil_div(std::max(layer.width, layer.hidden.width()), kSlab);
  return layer.type == ScalarType::BFloat16 && !layer.fp8 && layer.gate_up.w.is_float() && layer.down.w.is_float() &&
         within(layer.experts - 1, kMostGroups) && suits(layer.width) && suits(layer.hidden.units) && slabs > 0 &&
         slabs >> 30 == 0 && (layer.gate_up.lora.rank() | layer.down.lora.rank()) % kMultiple == 0;
}

Tensor torch_product(const Rows& rows, const Tensor& left, const Tensor& right) {
  using torch::stable::detail::from;
  const Order& order = rows.order;
  const Tensor ends = empty(left, {order.experts}, ScalarType::Int);
  rows.device.run(CopyEnds{order.experts, order.rows, order.ends, static_cast<int32_t*>(ends.data_ptr())});
  std::array<StableIValue, 5> stack = {from(left), from(right), from(OptionalTensor(ends)), from(std::nullopt),
                                       from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_grouped_mm", "", stack.data(), TORCH_ABI_VERSION));
  return as_dense(torch::stable::detail::to<Tensor>(stack[0]));
}

Tensor columns_of(Tensor matrix, int first, int count) { return torch::stable::narrow(matrix, 1, first, count); }

}  // namespace moefuse::ops
