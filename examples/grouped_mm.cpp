// Calls a moefuse primitive through libtorch's stable ABI, with no Python. CMakeLists.txt builds this.
#include <torch/csrc/stable/ops.h>

#include <array>
#include <iostream>
#include <optional>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Tensor grouped_mm(const Tensor& mat_a, const Tensor& mat_b, const Tensor& offs) {
  using torch::stable::detail::from;
  // _grouped_mm(Tensor mat_a, Tensor mat_b, Tensor? offs, Tensor? bias, ScalarType? out_dtype) -> Tensor
  std::array<StableIValue, 5> stack = {from(mat_a), from(mat_b), from(std::optional(offs)), from(std::nullopt),
                                       from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("moefuse::_grouped_mm", "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

int main() {
  // The first row meets the first matrix, which doubles it. The next two meet the second, which swaps their elements.
  float rows[4][2] = {{1, 2}, {3, 4}, {5, 6}, {7, 8}};
  float matrices[2][2][2] = {{{2, 0}, {0, 2}}, {{0, 1}, {1, 0}}};
  int32_t ends[] = {1, 3};

  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  const Tensor out = grouped_mm(torch::stable::from_blob(rows, {4, 2}, {2, 1}, cpu, ScalarType::Float),
                                torch::stable::from_blob(matrices, {2, 2, 2}, {4, 2, 1}, cpu, ScalarType::Float),
                                torch::stable::from_blob(ends, {2}, {1}, cpu, ScalarType::Int));

  const auto* values = static_cast<const float*>(out.data_ptr());
  for (int row = 0; row < out.size(0); ++row) std::cout << values[2 * row] << ' ' << values[2 * row + 1] << '\n';
}
