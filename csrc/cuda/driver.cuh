// The driver's functions, reached through the runtime so that the library does not link to the driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/launch.cuh"

namespace moefuse::cuda {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const auto status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(status, "looking up a function of the driver");
  if (!function) throw std::runtime_error(std::string("moefuse: this NVIDIA driver is too old to have ") + name);
  return reinterpret_cast<Function>(function);
}

}  // namespace moefuse::cuda
