// Registration. Each operator file defines its primitives' schemas and gives one implementation for CPU and CUDA.
#pragma once

#include <torch/csrc/stable/library.h>

// PyTorch aborts when an operator is defined twice, so a library that is to be loaded beside another is given a name.
#ifndef MOEFUSE_NAMESPACE
#define MOEFUSE_NAMESPACE moefuse
#endif

// Follow either with a braced body that calls `library.def(schema)` or `library.impl(name, TORCH_BOX(&function))`.
#define MOEFUSE_SCHEMAS(library) STABLE_TORCH_LIBRARY_FRAGMENT(MOEFUSE_NAMESPACE, library)

#define MOEFUSE_KERNELS(library)                                                       \
  static void register_kernels(torch::stable::detail::StableLibrary&);                 \
  STABLE_TORCH_LIBRARY_IMPL(MOEFUSE_NAMESPACE, CPU, cpu) { register_kernels(cpu); }    \
  STABLE_TORCH_LIBRARY_IMPL(MOEFUSE_NAMESPACE, CUDA, cuda) { register_kernels(cuda); } \
  static void register_kernels(torch::stable::detail::StableLibrary& library)
