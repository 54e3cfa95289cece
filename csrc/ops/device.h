// The device that an operator works on. Operators are written once, as a sequence of steps that it runs.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "cpu/steps.h"
#include "cuda/steps.h"
#include "ops/check.h"

namespace moefuse::ops {

// While this lives, the tensor's device is the current one.
class Device {
 public:
  explicit Device(const Tensor& tensor);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // `step` is a struct of arguments, or a product and its epilogue.
  template <class... Step>
  void run(const Step&... step) {
#ifdef MOEFUSE_WITH_CUDA
    if (context_) {
      cuda::run(*context_, step...);
      return warn_if_slow();
    }
#endif
    cpu::run(step...);
  }

 private:
  void warn_if_slow() const;

  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::optional<cuda::Context> context_;
  std::vector<Tensor> scratch_;
};

}  // namespace moefuse::ops
