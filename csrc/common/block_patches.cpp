// The blocks are visited band of rows by band, to and fro, and a patch ends where it has no room for the next one. So
// patches are about equally full wherever the blocks bunch up.
#include "common/block_patches.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace moefuse {
namespace {

using Patch = BlockPatches::Patch;

// In chunks. A square patch needs the fewest chunks for its blocks.
int band_height(const BlockPlan& plan) {
  const double density = plan.blocks / (double{1} * plan.rows.count * plan.columns.count);
  const double side = std::sqrt(Patch::capacity(plan.size) / density) * plan.size / Patch::kChunk;
  const int in_block = ceil_div(plan.size, Patch::kChunk);
  return round_up(static_cast<int>(std::min<double>(side, Patch::kChunks / 2)), in_block);
}

std::vector<int32_t> tour(const BlockPlan& plan) {
  const int rows_in_band = band_height(plan) * Patch::kChunk / plan.size;
  const auto key = [&](int block) {
    const auto [row, column] = plan.places[block];
    const int band = row / rows_in_band;
    return std::tuple(band, band % 2 ? -column : column, row);
  };
  std::vector<int32_t> blocks(plan.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::sort(blocks.begin(), blocks.end(), [&](int a, int b) { return key(a) < key(b); });
  return blocks;
}

// The chunks of a patch that is being filled.
struct ChunkList {
  std::vector<Patch::Chunk> chunks;

  // Where the `size` features from `first` on start in the list, to which they are added if need be.
  uint16_t place(int first, int size, bool is_grad) {
    const uint32_t index = first / Patch::kChunk;
    const auto is_it = [&](Patch::Chunk chunk) { return chunk.index == index && chunk.is_grad == is_grad; };
    const size_t slot = std::find_if(chunks.begin(), chunks.end(), is_it) - chunks.begin();
    if (slot == chunks.size()) {
      for (int i = 0; i < ceil_div(size, Patch::kChunk); ++i) chunks.push_back({index + i, is_grad});
    }
    return slot * Patch::kChunk + first % Patch::kChunk;
  }
};

}  // namespace

DealtBlocks deal_into_patches(const BlockPlan& plan) {
  DealtBlocks dealt;
  if (plan.blocks == 0) return dealt;
  const std::vector<int32_t> blocks = tour(plan);
  for (int next = 0; next < plan.blocks;) {
    Patch patch = {next, 0, {}};
    ChunkList list;
    for (; next < plan.blocks && patch.count < Patch::capacity(plan.size); ++next, ++patch.count) {
      const auto [row, column] = plan.places[blocks[next]];
      const BlockPatches::Member member = {blocks[next], list.place(row * plan.size, plan.size, false),
                                           list.place(column * plan.size, plan.size, true)};
      if (list.chunks.size() > Patch::kChunks) break;
      dealt.members.push_back(member);
    }
    std::copy_n(list.chunks.begin(), std::min<size_t>(list.chunks.size(), Patch::kChunks), patch.chunks);
    dealt.patches.push_back(patch);
  }
  return dealt;
}

}  // namespace moefuse
