// The blocks are the edges of a graph, whose nodes are the chunks of x and of grad, or for large blocks runs of chunks.
// A patch grows by the node that brings it the most blocks. But where most pairs of nodes have a block, that would
// leave scraps, so there a patch starts with a band of x's nodes and grows along it.
#include "common/block_patches.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace moefuse {
namespace {

using Member = BlockPatches::Member;
using Patch = BlockPatches::Patch;

class Dealer {
 public:
  explicit Dealer(const BlockPlan& plan)
      : plan_(plan),
        width_(std::max(plan.size, int{Patch::kChunk})),
        x_nodes_(ceil_div(plan.rows.count * plan.size, width_)),
        nodes_(x_nodes_ + ceil_div(plan.columns.count * plan.size, width_)),
        is_dealt_(plan.blocks) {
    for (int i = plan.blocks - 1; i >= 0; --i) {
      const int block = plan.rows.entries[i].block;
      for (const int node : {x_node(block), grad_node(block)})
        nodes_[node].blocks.push_back(block), ++nodes_[node].left;
    }
  }

  DealtBlocks deal() && {
    const int band = band_height();
    while (has_blocks_left()) fill_patch(band);
    return std::move(dealt_);
  }

 private:
  static constexpr int kOutside = -1;
  static constexpr size_t kHorizon = 1024;  // A node offers no more blocks at once, which keeps the time linear.

  struct Node {
    std::vector<int32_t> blocks;   // some of which may have been dealt
    std::vector<int32_t> offered;  // those that lead into the patch
    int left = 0;
    int slot = kOutside;  // in the patch
  };

  int x_node(int block) const { return plan_.places[block].row * plan_.size / width_; }
  int grad_node(int block) const { return x_nodes_ + plan_.places[block].column * plan_.size / width_; }
  bool is_grad(int node) const { return node >= x_nodes_; }
  bool has_blocks_left() const { return static_cast<int>(dealt_.members.size()) < plan_.blocks; }

  int room() const { return Patch::kChunks * Patch::kChunk / width_; }

  // The side of a square patch, or 0 for no bands.
  int band_height() const {
    const double blocks_of_pair = plan_.blocks / (1.0 * x_nodes_ * (nodes_.size() - x_nodes_));
    if (!(blocks_of_pair > 0.75)) return 0;
    return std::min<int>(std::sqrt(Patch::capacity(plan_.size) / blocks_of_pair), room() / 2);
  }

  void fill_patch(int band) {
    patch_ = {static_cast<int32_t>(dealt_.members.size()), 0, {}};
    while (nodes_[seed_].left == 0) ++seed_;
    if (band > 0) {
      for (int node = seed_; node < std::min(round_up(seed_ + 1, band), x_nodes_); ++node) add(node, true);
    }
    while (int(inside_.size()) < room() && patch_.count < Patch::capacity(plan_.size) && has_blocks_left()) {
      const int node = next_node();
      if (node == kOutside) break;
      add(node, band == 0 || !is_grad(node));
    }

    // Neighbours with the same row share an operand.
    std::sort(dealt_.members.begin() + patch_.first, dealt_.members.end(),
              [](Member a, Member b) { return std::tie(a.row, a.column) < std::tie(b.row, b.column); });
    dealt_.patches.push_back(patch_);
    for (const int node : inside_) nodes_[node].slot = kOutside;
    for (const int node : candidates_) nodes_[node].offered.clear();
    inside_.clear();
    candidates_.clear();
    surplus_of_grad_ = 0;
  }

  // Or kOutside, if the patch had better end.
  int next_node() {
    if (candidates_.empty()) {
      while (nodes_[seed_].left == 0) ++seed_;
      return nodes_[seed_].slot == kOutside ? seed_ : kOutside;
    }
    const auto merit = [&](int node) {
      return std::tuple(nodes_[node].offered.size(), is_grad(node) == (surplus_of_grad_ < 0), nodes_[node].left);
    };
    const auto best =
        std::max_element(candidates_.begin(), candidates_.end(), [&](int a, int b) { return merit(a) < merit(b); });
    const int node = *best;
    candidates_.erase(best);
    return node;
  }

  void add(int node, bool grows_from_it) {
    const uint32_t chunks = width_ / Patch::kChunk, index = is_grad(node) ? node - x_nodes_ : node;
    nodes_[node].slot = inside_.size();
    for (uint32_t i = 0; i < chunks; ++i)
      patch_.chunks[inside_.size() * chunks + i] = {index * chunks + i, is_grad(node)};
    inside_.push_back(node);
    surplus_of_grad_ += is_grad(node) ? 1 : -1;
    for (const int block : nodes_[node].offered)
      if (patch_.count < Patch::capacity(plan_.size)) take(block);
    nodes_[node].offered.clear();
    if (grows_from_it) offer_blocks_of(node);
  }

  void take(int block) {
    const auto place = [&](int node, int position) {
      --nodes_[node].left;
      return static_cast<uint16_t>(nodes_[node].slot * width_ + position * plan_.size % width_);
    };
    const auto [row, column] = plan_.places[block];
    dealt_.members.push_back({block, place(x_node(block), row), place(grad_node(block), column)});
    is_dealt_[block] = true;
    ++patch_.count;
  }

  void offer_blocks_of(int node) {
    std::vector<int32_t>& blocks = nodes_[node].blocks;
    std::vector<int32_t> kept;
    for (; !blocks.empty() && kept.size() < kHorizon; blocks.pop_back()) {
      const int block = blocks.back(), other = is_grad(node) ? x_node(block) : grad_node(block);
      if (is_dealt_[block]) continue;
      kept.push_back(block);
      if (nodes_[other].slot != kOutside) continue;
      if (nodes_[other].offered.empty()) candidates_.push_back(other);
      nodes_[other].offered.push_back(block);
    }
    blocks.insert(blocks.end(), kept.rbegin(), kept.rend());
  }

  const BlockPlan& plan_;
  int width_, x_nodes_;  // The nodes of x come first.
  std::vector<Node> nodes_;
  std::vector<bool> is_dealt_;
  DealtBlocks dealt_;
  int seed_ = 0;  // No earlier node has blocks left.

  Patch patch_;
  std::vector<int> inside_, candidates_;
  int surplus_of_grad_ = 0;
};

}  // namespace

DealtBlocks deal_into_patches(const BlockPlan& plan) { return Dealer(plan).deal(); }

}  // namespace moefuse
