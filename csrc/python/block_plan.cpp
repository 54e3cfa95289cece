#include "python/block_plan.h"

#include <algorithm>

#include "common/block_plan.h"

using moefuse::BlockGrid;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

void check_block_grid(int64_t block_size, int64_t height, int64_t width, int64_t blocks) {
  BlockGrid::of(block_size, height, width, blocks);
}

Array<int64_t> order_blocks(const Array<bool>& mask, int block_size, bool z_order) {
  if (mask.ndim() != 2) throw py::value_error("mask must have two axes");
  const int64_t blocks = std::count(mask.data(), mask.data() + mask.size(), true);
  const BlockGrid grid = BlockGrid::of(block_size, mask.shape(0) * block_size, mask.shape(1) * block_size, blocks);
  const moefuse::Places places = moefuse::order_blocks(grid, mask.data(), z_order);
  Array<int64_t> coords({places.size(), size_t{2}});
  int64_t* next = coords.mutable_data();
  for (const auto [row, column] : places) {
    *next++ = row;
    *next++ = column;
  }
  return coords;
}

Array<int32_t> plan_blocks(const Array<int64_t>& coords, int64_t block_size, int64_t height, int64_t width) {
  if (coords.ndim() != 2 || coords.shape(1) != 2) throw py::value_error("coords must have shape [blocks, 2]");
  const auto tables = moefuse::plan_blocks(BlockGrid::of(block_size, height, width, coords.shape(0)), coords.data());
  return Array<int32_t>(tables.size(), tables.data());
}

}  // namespace

void bind_block_plan(py::module_& module) {
  module.def("check_block_grid", &check_block_grid, py::arg("block_size"), py::arg("height"), py::arg("width"),
             py::arg("blocks"), "Raises ValueError unless a layout can have these sizes.");
  module.def("order_blocks", &order_blocks, py::arg("mask"), py::arg("block_size"), py::arg("z_order"),
             "The coordinates of a mask's blocks, in the order in which they are stored.");
  module.def("plan_blocks", &plan_blocks, py::arg("coords"), py::arg("block_size"), py::arg("height"), py::arg("width"),
             "The tables of a weight [height, width] with blocks at these coordinates.");
}
