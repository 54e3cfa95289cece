#pragma once

#include <pybind11/pybind11.h>

// Adds the block-sparse planner to moefuse._native.
void bind_block_plan(pybind11::module_& module);
