#include "ops/device.h"

#include <dlfcn.h>

#include <mutex>
#include <set>

#include "ops/tensors.h"

namespace moefuse::ops {

#ifdef MOEFUSE_WITH_CUDA
namespace {

// Only PyTorch's CUDA library has this function. Finding it at first use lets one binary load on CPU-only builds too.
CUstream_st* current_stream(int device) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* function = dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    if (!function) throw std::runtime_error("moefuse: PyTorch's CUDA library, libtorch_cuda.so, is not loaded");
    return reinterpret_cast<GetStream>(function);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return static_cast<CUstream_st*>(stream);
}

}  // namespace
#endif

Device::Device(const Tensor& tensor) {
  if (tensor.is_cpu()) return;
#ifdef MOEFUSE_WITH_CUDA
  const int index = tensor.get_device_index();
  guard_.emplace(index);
  context_.emplace(index, current_stream(index), [this, tensor](int64_t bytes) {
    return scratch_.emplace_back(empty(tensor, {bytes}, ScalarType::Byte)).data_ptr();
  });
#else
  throw std::runtime_error(
      "moefuse was built without CUDA, but was given a CUDA tensor. Install the CUDA Toolkit, put nvcc on PATH or set "
      "CUDA_HOME; then call moefuse.jit.load(), or rebuild from the source folder: "
      "pip install --force-reinstall --no-deps --no-cache-dir .");
#endif
}

#ifdef MOEFUSE_WITH_CUDA
bool Device::try_run(const PackedProduct& product, const AnyEpilogue& epilogue) {
  return context_ && cuda::try_run(*context_, product, epilogue);
}

bool Device::try_run(const LowRank& products) {
  const size_t kept = scratch_.size();
  const bool ran = context_ && cuda::try_run(*context_, products);
  scratch_.erase(scratch_.begin() + kept, scratch_.end());  // Its partial sums would add to the layer's peak.
  return ran;
}
#else
bool Device::try_run(const PackedProduct&, const AnyEpilogue&) { return false; }
bool Device::try_run(const LowRank&) { return false; }
#endif

void Device::warn_if_slow() const {
  if (const char* reason = context_->slow_path())
    warn_once("moefuse is using its slower portable kernel: " + std::string(reason));
}

void warn_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> told;
  if (const std::lock_guard lock(mutex); !told.insert(message).second) return;
  aoti_torch_warn("moefuse", __FILE__, __LINE__, message.c_str());
}

}  // namespace moefuse::ops
