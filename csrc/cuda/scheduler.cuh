// Turns tickets into tiles, from group boundaries that only the device knows. A ticket stands for a pair of tiles.
#pragma once

#include <algorithm>

#include "common/product.h"
#include "common/tiling.h"
#include "cuda/warp.cuh"

namespace moefuse::cuda {

constexpr int kTileRows = 128;
constexpr int kBlockDepth = 64;

struct alignas(16) Tile {
  int group;                   // `groups` for the rows past the last group; -1 when no work is left
  int row0;                    // the tile's first row
  int row_begin, row_end;      // the rows that are its own, perhaps none
  int column0, slabs;          // in computed order
  int depth0, blocks;          // the first block's position, at or before depth_begin
  int depth_begin, depth_end;  // what counts of the blocks
  int shares_b;                // whether the other tile of the pair has the same columns
  float fill;                  // the result if there are no blocks

  __device__ bool done() const { return group < 0; }
  __device__ bool has_rows_from(int offset) const { return offset < row_end - row0; }
};

struct Tiling {
  int rows, slabs;  // of a full tile; its rows are a power of two
  int column_tiles;
  // Whether a group's first tile or block starts at a multiple of 8, as a copy along a contiguous axis must. If not,
  // tiles start with their group, and blocks end with it.
  bool align_start = false;
  // All groups finish this many column tiles before any starts the next, so that an output which they all add onto
  // stays in L2. Not for groups that split the depth.
  int stripe;
  Window window;
  int extra_blocks = 0;  // of the extensions

  Tiling() = default;
  Tiling(const Problem& product, int rows, int slabs)
      : rows(rows),
        slabs(slabs),
        column_tiles(ceil_div(product.columns.computed(), slabs * kSlab)),
        stripe(std::max(product.stripe / (slabs * kSlab), 1)) {}

  Tiling(const Product& product, int rows, int slabs) : Tiling(static_cast<const Problem&>(product), rows, slabs) {
    window = product.window;
    for (const Extension& extension : product.extensions) extra_blocks += ceil_div(extension.depth, kBlockDepth);
  }

  // An upper bound.
  int64_t most_tiles(const Problem& product) const {
    if (product.split != Split::kRows) return int64_t{product.groups} * ceil_div(product.rows, rows) * column_tiles;
    return (int64_t{product.rows / rows} + std::min(product.groups + product.zero_rest, product.rows)) * column_tiles;
  }
};

// A whole warp runs this, looking at 32 groups at a time. Tickets must not decrease.
class Scheduler {
 public:
  __device__ Scheduler(const Problem& product, const Tiling& tiling) : product_(product), tiling_(tiling) {
    if (product.split == Split::kNone) return;
    malformed_ =
        !well_formed(product.ends, product.groups, product.split == Split::kRows ? product.rows : product.depth);
    if (!malformed_ && product.groups > 0) covered_ = product.ends[product.groups - 1];
  }

  // Each lane may ask for either tile of the pair; `shares_b` holds if neighbouring lanes ask for one each.
  __device__ Tile find(int ticket, int which) {
    unsigned holders;
    while (!(holders = __ballot_sync(kAllLanes, ticket < tickets_end_))) {
      if (!look_further()) return {-1};
    }
    const int holder = __ffs(holders) - 1;
    const int begin = __shfl_sync(kAllLanes, begin_, holder), end = __shfl_sync(kAllLanes, end_, holder);
    const int first_ticket = __shfl_sync(kAllLanes, tickets_end_, holder) - pairs(begin, end);
    return make_tile(first_group_ + holder, begin, end, 2 * (ticket - first_ticket) + which);
  }

 private:
  // Where groups differ in depth, so does a tile's time. The long ones go first, leaving short ones to even out the
  // end: the groups are walked once for each class of length.
  static constexpr int kLengthClasses = 4;

  __device__ int length_class(int length) const {
    const float share = float(length) * product_.groups;
    return (share < 2.f * covered_) + (share < 1.f * covered_) + (share < 0.75f * covered_);
  }

  __device__ bool look_further() {
    const bool by_depth = product_.split == Split::kDepth;
    const bool has_rest = product_.split == Split::kRows && (product_.zero_rest || malformed_);
    first_group_ += kWarp;
    if (first_group_ >= product_.groups + has_rest) {
      ++walk_;
      if (by_depth ? walk_ >= kLengthClasses : first_column_tile() >= tiling_.column_tiles) return false;
      first_group_ = 0;
    }
    const int group = first_group_ + lane_index();
    begin_ = end_ = 0;
    if (group < product_.groups && product_.split != Split::kNone && !malformed_) {
      begin_ = group > 0 ? product_.ends[group - 1] : 0;
      end_ = product_.ends[group];
    } else if (group == product_.groups && has_rest) {
      begin_ = covered_;
      end_ = product_.rows;
    }
    const bool due = group < product_.groups + has_rest && tiling_.window.holds(group) && (!by_depth || length_class(end_ - begin_) == walk_);
    tickets_end_ = __shfl_sync(kAllLanes, tickets_end_, kWarp - 1) + running_sum(due ? pairs(begin_, end_) : 0);
    return true;
  }

  __device__ int aligned(int begin) const { return tiling_.align_start ? begin & ~7 : begin; }
  __device__ int first_column_tile() const { return product_.split == Split::kDepth ? 0 : walk_ * tiling_.stripe; }
  __device__ int column_tiles() const { return min(tiling_.column_tiles - first_column_tile(), tiling_.stripe); }
  __device__ int tiles_for(unsigned rows) const { return (rows + tiling_.rows - 1) >> (__ffs(tiling_.rows) - 1); }

  __device__ int row_tiles(int begin, int end) const {
    if (product_.split != Split::kRows) return tiles_for(product_.rows);
    return begin < end ? tiles_for(end - aligned(begin)) : 0;
  }

  __device__ int pairs(int begin, int end) const { return ceil_div(row_tiles(begin, end) * column_tiles(), 2); }

  __device__ Tile make_tile(int group, int begin, int end, int index) const {
    const int height = row_tiles(begin, end), width = column_tiles();
    const bool by_rows = product_.split == Split::kRows, by_depth = product_.split == Split::kDepth;
    const TilePlace place = place_tile(min(index, height * width - 1), height, width);
    const bool exists = index < height * width;

    Tile tile;
    tile.group = group;
    tile.row0 = (by_rows ? aligned(begin) : 0) + place.row * tiling_.rows;
    tile.row_begin = by_rows ? max(begin, tile.row0) : tile.row0;
    tile.row_end = tile.row0 + (exists ? min(tiling_.rows, (by_rows ? end : product_.rows) - tile.row0) : 0);
    tile.column0 = (first_column_tile() + place.column) * tiling_.slabs * kSlab;
    tile.slabs = exists ? min(tiling_.slabs, ceil_div(product_.columns.computed() - tile.column0, kSlab)) : 0;
    tile.shares_b = (__shfl_xor_sync(kAllLanes, place.column, 1) == place.column) & ((index | 1) < height * width);

    tile.depth_begin = by_depth ? begin : 0;
    tile.depth_end = by_depth ? end : group < product_.groups ? product_.depth : 0;
    tile.depth0 = aligned(tile.depth_begin);
    tile.blocks = tile.depth_begin < tile.depth_end ? ceil_div(tile.depth_end - tile.depth0, kBlockDepth) : 0;
    if (by_depth && !tiling_.align_start) tile.depth0 = tile.depth_end - tile.blocks * kBlockDepth;
    if (group < product_.groups) tile.blocks += tiling_.extra_blocks;
    tile.fill = malformed_ ? __int_as_float(0x7fffffff) : 0.f;
    return tile;
  }

  const Problem& product_;
  const Tiling& tiling_;
  bool malformed_ = false;  // Then every group is empty, and every result NaN.
  int covered_ = 0;         // the last group's end
  int walk_ = 0;            // through the groups: a class of length, or a stripe
  int first_group_ = -kWarp;
  int begin_ = 0, end_ = 0, tickets_end_ = 0;  // of this lane's group
};

}  // namespace moefuse::cuda
