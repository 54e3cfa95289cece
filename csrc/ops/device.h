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

  int capability() const { return context_ ? context_->gpu().capability : 0; }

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

  // For a step that the CPU does not have.
  template <class Step>
  void run_on_gpu([[maybe_unused]] const Step& step) {
#ifdef MOEFUSE_WITH_CUDA
    step.run(context_.value());
#endif
  }

  // For a product that only some GPU kernels take. Returns whether one did.
  bool try_run(const PackedProduct& product, const AnyEpilogue& epilogue);
  bool try_run(const LowRank& products);

  // A result wider than the operands is not rounded on its way, which is the other epilogue's job.
  void run(const Product& product, const Store& store) {
    store.out.data.dtype == product.dtype ? run<Product, Store>(product, store) : run(product, Addmm{store.out});
  }

 private:
  void warn_if_slow() const;

  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::optional<cuda::Context> context_;
  std::vector<Tensor> scratch_;
};

// Tells the user of a slower path, the first time that it is taken.
void warn_once(const std::string& message);

}  // namespace moefuse::ops
