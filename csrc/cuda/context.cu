#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "common/overrides.h"
#include "cuda/driver.cuh"

namespace moefuse::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the GPU's properties");
  return value;
}

std::vector<Gpu> describe_gpus() {
  int count;
  const cudaError_t status = cudaGetDeviceCount(&count);
  // PyTorch's own runtime may be older than ours, and so be content with this driver.
  if (status == cudaErrorInsufficientDriver) {
    throw std::runtime_error("moefuse was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
                             ", which this NVIDIA driver is too old for: update the driver, or set CUDA_HOME to an "
                             "older toolkit and build again");
  }
  check(status, "counting GPUs");
  std::vector<Gpu> gpus;
  for (int device = 0; device < count; ++device) {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
    const double transfers_per_second = 2e3 * attribute(cudaDevAttrMemoryClockRate, device);
    gpus.push_back({attribute(cudaDevAttrMultiProcessorCount, device), 10 * major + minor,
                    attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                    transfers_per_second * attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8});
  }
  return gpus;
}

bool has_driver_context() {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext current = nullptr;
  return get_current(&current) == CUDA_SUCCESS && current;
}

}  // namespace

Context::Context(int device, CUstream_st* stream, Allocate allocate)
    : device_(device), stream_(stream), allocate_(std::move(allocate)) {
  static const std::vector<Gpu> gpus = describe_gpus();
  gpu_ = gpus.at(device);
  if (gpu_.capability < 80) {
    throw std::runtime_error("moefuse needs a GPU of architecture 8.0 or newer, but cuda:" + std::to_string(device) +
                             " is older: use another GPU, or the CPU");
  }
  if (overrides().portable) gpu_.capability = 86;
  if (overrides().geforce) gpu_.shared_bytes = std::min(gpu_.shared_bytes, kLeastSharedBytes);
  // A new thread, autograd's for one, has no driver context until something binds it, and tensor maps need one.
  // One that is current must stay, since it may be a green context.
  if (!has_driver_context()) check(cudaSetDevice(device), "selecting the GPU");
}

void Context::reserve_shared(const void* kernel, int bytes) const {
  struct Reservation {
    int fixed = 0, dynamic = 0;
  };
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, Reservation> reservations;
  const std::lock_guard lock(mutex);
  Reservation& reserved = reservations[{kernel, device_}];
  if (bytes > reserved.dynamic) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
    reserved = {static_cast<int>(attributes.sharedSizeBytes), bytes};
  }
  // The driver knows only the real limit.
  if (reserved.fixed + bytes > gpu_.shared_bytes) {
    throw std::logic_error("moefuse: a kernel wants " + std::to_string(reserved.fixed + bytes) +
                           " bytes of shared memory, but may have " + std::to_string(gpu_.shared_bytes));
  }
}

int* Context::counter() {
  if (counters_left_ == 0) {
    counters_left_ = 8;
    counters_ = static_cast<int*>(scratch(counters_left_ * sizeof(int)));
    check(cudaMemsetAsync(counters_, 0, counters_left_ * sizeof(int), stream_), "clearing counters");
  }
  return counters_ + --counters_left_;
}

}  // namespace moefuse::cuda
