// The part of the planner that serves the weight's gradient.
#pragma once

#include <vector>

#include "common/block_sparse.h"

namespace moefuse {

struct DealtBlocks {
  std::vector<BlockPatches::Member> members;
  std::vector<BlockPatches::Patch> patches;
};

// Needs the plan's counts, rows and places.
DealtBlocks deal_into_patches(const BlockPlan& plan);

}  // namespace moefuse
