// Registration. Each operator file defines its primitives' schemas and gives one implementation for CPU and CUDA.
#pragma once

#include <torch/csrc/stable/library.h>

// Follow either with a braced body that calls `library.def(schema)` or `library.impl(name, TORCH_BOX(&function))`.
#define MOEFUSE_SCHEMAS(library) STABLE_TORCH_LIBRARY_FRAGMENT(moefuse, library)

#define MOEFUSE_KERNELS(library)                                             \
  static void register_kernels(torch::stable::detail::StableLibrary&);       \
  STABLE_TORCH_LIBRARY_IMPL(moefuse, CPU, cpu) { register_kernels(cpu); }    \
  STABLE_TORCH_LIBRARY_IMPL(moefuse, CUDA, cuda) { register_kernels(cuda); } \
  static void register_kernels(torch::stable::detail::StableLibrary& library)
