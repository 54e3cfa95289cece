#include "common/block_plan.h"

#include <algorithm>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "common/block_patches.h"

namespace moefuse {
namespace {

using Entry = BlockLines::Entry;
using Place = BlockPlan::Place;

constexpr int64_t kMaxFeatures = 1 << 24;
constexpr int64_t kMaxBlocks = 1 << 26;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Hands out the sections of the tables, each on 16 bytes. Without tables it only measures them.
struct Sections {
  const int32_t* tables;
  int64_t words = 0;

  template <class T>
  const T* take(int64_t count) {
    const auto* section = reinterpret_cast<const T*>(tables ? tables + words : nullptr);
    words += round_up<int64_t>(count * sizeof(T), 16) / sizeof(int32_t);
    return section;
  }

  BlockLines lines(int count, int length, int blocks) {
    return {count, length, take<int32_t>(count + 1), take<Entry>(blocks), take<int32_t>(count)};
  }

  BlockPlan plan(const BlockGrid& grid, int patches) {
    return {grid.size,
            grid.blocks,
            lines(grid.rows, grid.columns, grid.blocks),
            lines(grid.columns, grid.rows, grid.blocks),
            take<Place>(grid.blocks),
            {patches, take<BlockPatches::Member>(grid.blocks), take<BlockPatches::Patch>(patches)}};
  }
};

// A plan is read-only to all but the planner.
template <class T>
T* writable(const T* section) {
  return const_cast<T*>(section);
}

// Which of a place's coordinates picks its line, and which is its position there.
struct Direction {
  int32_t Place::* line;
  int32_t Place::* position;
};

constexpr Direction kRows = {&Place::row, &Place::column}, kColumns = {&Place::column, &Place::row};

void fill_lines(const BlockPlan& plan, const BlockLines& lines, Direction direction) {
  int32_t* starts = writable(lines.starts);
  for (int block = 0; block < plan.blocks; ++block) ++starts[plan.places[block].*direction.line + 1];
  std::partial_sum(starts, starts + lines.count + 1, starts);

  Entry* entries = writable(lines.entries);
  std::vector<int32_t> next(starts, starts + lines.count);
  for (int block = 0; block < plan.blocks; ++block) {
    const Place place = plan.places[block];
    entries[next[place.*direction.line]++] = {place.*direction.position, block};
  }
  for (int line = 0; line < lines.count; ++line) {
    Entry *first = entries + starts[line], *last = entries + starts[line + 1];
    std::sort(first, last, [](Entry a, Entry b) { return a.position < b.position; });
    const Entry* twin = std::adjacent_find(first, last, [](Entry a, Entry b) { return a.position == b.position; });
    if (twin == last) continue;
    const Place place = plan.places[twin->block];
    require(false, "coords must differ from each other, but (", place.row, ", ", place.column, ") is there twice");
  }

  // Multiprocessors that take the longest lines first end at nearly the same time.
  int32_t* by_size = writable(lines.by_size);
  std::iota(by_size, by_size + lines.count, 0);
  std::stable_sort(by_size, by_size + lines.count,
                   [&](int a, int b) { return starts[a + 1] - starts[a] > starts[b + 1] - starts[b]; });
}

// If so, each block is in exactly one entry, and its place lies in the grid.
bool agree(const BlockPlan& plan, const BlockLines& lines, Direction direction) {
  const int32_t* end = lines.starts + lines.count;
  if (*lines.starts != 0 || *end != plan.blocks || !std::is_sorted(lines.starts, end + 1)) return false;
  for (int line = 0; line < lines.count; ++line) {
    if (!within(lines.by_size[line], lines.count)) return false;
    for (int i = lines.starts[line], previous = -1; i < lines.starts[line + 1]; ++i) {
      const auto [position, block] = lines.entries[i];
      if (position <= previous || position >= lines.length || !within(block, plan.blocks)) return false;
      if (plan.places[block].*direction.line != line || plan.places[block].*direction.position != position)
        return false;
      previous = position;
    }
  }
  return true;
}

// The highest bit in which two places differ decides, and a column's bit stands above the row's.
bool is_earlier_in_z(Place a, Place b) {
  const int rows = a.row ^ b.row, columns = a.column ^ b.column;
  const bool row_decides = columns < rows && columns < (rows ^ columns);
  return row_decides ? a.row < b.row : a.column < b.column;
}

bool is_earlier_by_columns(Place a, Place b) { return a.column != b.column ? a.column < b.column : a.row < b.row; }

}  // namespace

BlockGrid BlockGrid::of(int64_t size, int64_t height, int64_t width, int64_t blocks) {
  require(size >= 8 && size <= 128 && (size & (size - 1)) == 0, "block_size must be 8, 16, 32, 64 or 128, but is ",
          size);
  for (const int64_t features : {height, width}) {
    require(features <= kMaxFeatures, "the layout has ", features, " features, but the limit is ", kMaxFeatures);
    require(features >= 0 && features % size == 0, "the layout's features must fill whole blocks of ", size,
            ", but are ", features);
  }
  const int rows = height / size, columns = width / size;
  require(blocks <= kMaxBlocks, "the layout has ", blocks, " blocks, but the limit is ", kMaxBlocks);
  require(within(blocks, int64_t{rows} * columns + 1), "a layout of ", rows, " by ", columns, " cannot have ", blocks,
          " blocks");
  return {static_cast<int>(size), rows, columns, static_cast<int>(blocks)};
}

int64_t BlockGrid::table_words(int patches) const {
  Sections sections = {nullptr};
  sections.plan(*this, patches);
  return sections.words;
}

int BlockGrid::patches_in(int64_t words) const {
  const int64_t patches = (words - table_words(0)) / int64_t{sizeof(BlockPatches::Patch) / sizeof(int32_t)};
  return std::clamp<int64_t>(patches, ceil_div(blocks, BlockPatches::Patch::capacity(size)), blocks);
}

BlockPlan BlockGrid::plan(const int32_t* tables, int patches) const { return Sections{tables}.plan(*this, patches); }

Places order_blocks(const BlockGrid& grid, const bool* mask, bool z_order) {
  Places places;
  places.reserve(grid.blocks);
  for (int row = 0; row < grid.rows; ++row) {
    for (int column = 0; column < grid.columns; ++column)
      if (*mask++) places.push_back({row, column});
  }
  std::sort(places.begin(), places.end(), z_order ? is_earlier_in_z : is_earlier_by_columns);
  return places;
}

std::vector<int32_t> plan_blocks(const BlockGrid& grid, const int64_t* coords) {
  std::vector<int32_t> tables(grid.table_words(0));
  BlockPlan plan = grid.plan(tables.data(), 0);
  for (int block = 0; block < grid.blocks; ++block) {
    const int64_t row = *coords++, column = *coords++;
    require(within(row, int64_t{grid.rows}) && within(column, int64_t{grid.columns}), "coords must lie within ",
            grid.rows, " by ", grid.columns, " blocks, but coords[", block, "] is (", row, ", ", column, ")");
    writable(plan.places)[block] = {static_cast<int32_t>(row), static_cast<int32_t>(column)};
  }
  fill_lines(plan, plan.rows, kRows);
  fill_lines(plan, plan.columns, kColumns);

  const auto [members, patches] = deal_into_patches(plan);
  tables.resize(grid.table_words(patches.size()));
  plan = grid.plan(tables.data(), patches.size());
  std::copy(members.begin(), members.end(), writable(plan.patches.members));
  std::copy(patches.begin(), patches.end(), writable(plan.patches.patches));
  return tables;
}

void check_plan(const BlockPlan& plan) {
  require(agree(plan, plan.rows, kRows) && agree(plan, plan.columns, kColumns),
          "tables are damaged, or are not those of a BlockSparseLayout with these sizes");
}

}  // namespace moefuse
