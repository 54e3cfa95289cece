// Runs the experts layer forward and backward through libtorch, with no Python. CMakeLists.txt builds this.
//
//   experts_example [cpu | cuda]
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;
using torch::stable::Device;
using torch::stable::Tensor;

// Primitives take all their arguments by position, and return their results on the same stack.
template <class... Arguments>
std::vector<Tensor> call(const char* name, int results, const Arguments&... arguments) {
  std::vector<StableIValue> stack = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  std::vector<Tensor> tensors;
  for (int i = 0; i < results; ++i) tensors.push_back(torch::stable::detail::to<Tensor>(stack[i]));
  return tensors;
}

// Element i is element(i).
template <class Element>
Tensor make(std::vector<int64_t> sizes, ScalarType type, Device device, Element element) {
  const Tensor values = torch::stable::empty(sizes, ScalarType::Double);
  for (int i = 0; i < values.numel(); ++i) static_cast<double*>(values.data_ptr())[i] = element(i);
  return torch::stable::to(values, type, std::nullopt, device);
}

void print(const char* name, const Tensor& tensor) {
  const Tensor values = torch::stable::to(tensor, ScalarType::Double, std::nullopt, Device(DeviceType::CPU));
  std::cout << name;
  for (int i = 0; i < values.numel(); ++i) std::cout << ' ' << static_cast<const double*>(values.data_ptr())[i];
  std::cout << '\n';
}

int main(int count, char** words) {
  const std::string where = count > 1 ? words[1] : "cpu";
  if (count > 2 || (where != "cpu" && where != "cuda")) {
    std::cerr << "usage: experts_example [cpu | cuda]\n";
    return 2;
  }
  const Device device(where == "cuda" ? DeviceType::CUDA : DeviceType::CPU);
  constexpr int kTokens = 6, kHidden = 8, kInner = 8, kExperts = 3, kTopK = 2;
  const auto noise = [&](std::vector<int64_t> sizes) {
    return make(sizes, ScalarType::BFloat16, device, [](int i) { return std::sin(i * i + 1); });
  };
  const Tensor x = noise({kTokens, kHidden}), weights = noise({kTokens, kTopK});
  const Tensor gate_up = noise({kExperts, 2 * kInner, kHidden}), down = noise({kExperts, kHidden, kInner});
  const Tensor ids = make({kTokens, kTopK}, ScalarType::Int, device, [](int i) { return i % kExperts; });

  // The schemas follow the `fields` in csrc/ops/layer: layer.h, forward.cpp and backward.h.
  constexpr auto kNone = std::nullopt;
  constexpr int64_t kFloats = 0, kSwiglu = 0;
  const auto some = [](const Tensor& tensor) { return std::optional(tensor); };  // for a `Tensor?`
  const auto call_layer = [&](const char* name, int results, const auto&... more) {
    return call(name, results, x, /*offs*/ kNone, some(weights),                 //
                some(gate_up), /*scales*/ kNone, kNone, kNone, kFloats,          //
                /*bias, LoRA, casts*/ kNone, kNone, kNone, kNone, kNone,         //
                /*up*/ kNone, kNone, kNone, kNone, kFloats,                      //
                some(down), /*scales*/ kNone, kNone, kNone, kFloats,             //
                /*bias, LoRA, casts*/ kNone, kNone, kNone, kNone, kNone,         //
                kSwiglu, /*interleaved*/ false, /*limit*/ kNone, /*alpha*/ 1.0,  //
                /*scale_inputs*/ false, /*max_rows*/ kNone, /*fp8*/ false,       //
                /*tf32*/ false, /*autocast*/ kNone, more...);
  };
  const auto kept = call_layer("moefuse::_experts", 5, some(ids), /*shared*/ kNone, /*shared_weight*/ 1.0,
                               /*keep_h*/ true, /*deterministic*/ false);
  const auto grads = call_layer("moefuse::_experts_backward", 11, /*grad*/ x, some(kept[1]), kept[2], kept[3], kept[4],
                                /*for x, weights, gate_up*/ true, true, true, /*up*/ false, /*down*/ true,
                                /*biases*/ false, false, /*LoRA*/ false, false, false, false);
  print("out", kept[0]);
  print("d_x", grads[0]);
  print("d_weights", grads[1]);
  print("d_gate_up", grads[2]);
  print("d_down", grads[4]);
}
