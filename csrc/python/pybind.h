// Include pybind11 through this file alone.
#pragma once

// moefuse.jit compiles this folder with the operators' flags and with PyTorch's copy of pybind11, which in some
// releases refuses to be used beside this macro. Nothing here sees torch.
#undef TORCH_TARGET_VERSION

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace py = pybind11;
