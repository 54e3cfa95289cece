#pragma once

#include "python/pybind.h"

// Adds the block-sparse planner to moefuse._native.
void bind_block_plan(py::module_& module);
