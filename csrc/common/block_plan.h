// The planner: from a mask to the order of its blocks, and from their places to the tables that the kernels read.
//
// The tables' format is private to one build and is never stored. Their sections' sizes follow from a BlockGrid and
// their whole length, so the host can find them without reading the device.
#pragma once

#include <vector>

#include "common/block_sparse.h"
#include "common/overrides.h"

namespace moefuse {

struct MOEFUSE_EXPORT BlockGrid {
  int size;
  int rows, columns;  // in blocks
  int blocks;

  // Of a weight [height, width]. Throws std::invalid_argument unless the kernels can take it.
  static BlockGrid of(int64_t size, int64_t height, int64_t width, int64_t blocks);

  int64_t table_words(int patches) const;
  // Of the counts that this grid can have, the one whose tables come nearest to that length.
  int patches_in(int64_t words) const;
  // `tables` are aligned to 16 bytes, and are not read.
  BlockPlan plan(const int32_t* tables, int patches) const;
};

using Places = std::vector<BlockPlan::Place>;

// The places where `mask` [rows, columns] is set: in Morton order with the row in the even bits, or column by column.
MOEFUSE_EXPORT Places order_blocks(const BlockGrid& grid, const bool* mask, bool z_order);

// `coords` are [blocks, 2]. Throws std::invalid_argument if one lies outside the grid or two are the same.
MOEFUSE_EXPORT std::vector<int32_t> plan_blocks(const BlockGrid& grid, const int64_t* coords);

// Throws std::invalid_argument unless the lines of a plan in the host's memory agree with its places.
void check_plan(const BlockPlan& plan);

}  // namespace moefuse
