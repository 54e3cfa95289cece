// Launching kernels, and what they all have in common.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/pack.h"
#include "cuda/context.h"

namespace moefuse::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call is not blamed for it
  std::string message = std::string("moefuse: CUDA error while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". This build covers " MOEFUSE_CUDA_ARCHS "; reinstall with this GPU in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

struct Shape {
  dim3 grid;
  dim3 threads;
  int shared_bytes = 0;  // dynamic; `launch` reserves it
};

// From Hopper on, a kernel may start while the one before it ends. Each must call `await_inputs` before it touches
// global memory, and must not declare pointers __restrict__, which would let loads move above that call.
template <class... Parameters, class... Arguments>
void launch(Context& context, Shape shape, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (shape.shared_bytes > 0) context.reserve_shared(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream();
  config.attrs = &overlap;
  config.numAttrs = context.gpu().is_tuned();  // Code built for an older GPU does not wait.
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// Waits for the previous kernel's results, then lets the next kernel start its own preparations.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Calls `body` with a value of the element type that `dtype` names, among those that kernels compute in.
template <class Body>
void with_cuda_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kFloat16: return body(Float16{});
    case DType::kFloat32: return body(float{});
    default: throw std::invalid_argument("moefuse: float64 is supported on CPU only");
  }
}

// The same, for a type that is known to have 16 bits.
template <class Body>
void with_half_type(DType dtype, Body&& body) {
  dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

// Calls `body` with a value of the element type and the pack size as a constant: 16 bytes if `aligned`, else 1 element.
template <class Body>
void with_packs(DType dtype, bool aligned, Body&& body) {
  with_cuda_type(dtype, [&](auto type) {
    if (aligned) return body(type, std::integral_constant<int, 16 / sizeof(type)>{});
    body(type, std::integral_constant<int, 1>{});
  });
}

// Whether rows that start at `data`, `stride` elements apart, can be read in packs of up to 8 elements.
inline bool aligned_rows(const void* data, int64_t stride) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % 8 == 0;
}

}  // namespace moefuse::cuda
