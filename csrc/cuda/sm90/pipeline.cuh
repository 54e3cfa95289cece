// What the warps of a CTA share: stages of operands, and the queue of tiles.
#pragma once

#include "cuda/scheduler.cuh"
#include "cuda/sm90/slab.cuh"
#include "cuda/sm90/tma.cuh"

// For a lambda that holds wgmma, which ptxas serialises across a call.
#define MOEFUSE_INLINED __attribute__((always_inline))

namespace moefuse::cuda::sm90 {

constexpr int kClusterSize = 2;  // One CTA for each tile of a pair.
constexpr int kMaxSlabs = 4;

constexpr int kWarpgroup = 4 * kWarp;
constexpr int kConsumerGroups = kTileRows / kSlab;  // Each has 64 rows of the tile.
constexpr int kConsumerWarps = 4 * kConsumerGroups;
constexpr int kGatherWarps = kConsumerGroups;  // Each fills one slab of A.
constexpr int kThreads = (1 + kConsumerGroups) * kWarpgroup;
constexpr int kDecoderWarps = 4;  // They follow those threads, if the weights are packed.

struct Params {
  CUtensorMap a[1 + Product::kExtensions], b[1 + Product::kExtensions];  // the product's own, then its extensions'
  CUtensorMap b_up;
  Product product;
  Tiling tiling;
  bool loads;         // false if the operands are empty, and have no maps
  bool streams_b;     // B is read once, and should not push anything out of L2
  bool starts_early;  // the first tiles can be found while the previous kernel runs
  int warm_bytes;     // of B, for each CTA to prefetch on the product's forecast
  int* tickets;       // a counter, if tiles go to whichever cluster is free
  int code_bits;      // of B, if it is packed

  __device__ void prefetch_maps() const {
    if (loads && !product.gather.index) prefetch_map(a[0]);
    if (loads) prefetch_map(b[0]);
  }

  // Those that come before the extensions'.
  __device__ int own_blocks(const Tile& tile) const { return tile.blocks - tiling.extra_blocks; }
};

// One block of the operands. A small tile, of 64 rows and two slabs, uses the first half.
struct Stage {
  Slab first_a, b[kMaxSlabs], second_a;

  __device__ Slab& a(int group) { return *(&first_a + group * (1 + kMaxSlabs)); }
};

constexpr int kStages = 4;

// A position in the ring of stages. Small tiles have twice as many, to keep as many bytes in flight.
class StageRing {
 public:
  __device__ explicit StageRing(const Tiling& tiling) : small_(tiling.rows < kTileRows) {}

  __device__ int size() const { return kStages << small_; }
  __device__ int slot() const { return count_ & (size() - 1); }
  __device__ int previous_slot() const { return (count_ - 1) & (size() - 1); }
  __device__ int full_parity() const { return count_ / kStages >> small_ & 1; }
  __device__ int empty_parity() const { return full_parity() ^ 1; }
  __device__ unsigned offset() const { return slot() * (unsigned{sizeof(Stage)} >> small_); }
  __device__ void advance(int stages = 1) { count_ += stages; }

 private:
  const unsigned small_;
  unsigned count_ = 0;
};

// The first CTA's scheduling warp writes both CTAs' queues, and every other working warp reads its own.
class TileQueue {
 public:
  using Position = Ring<2>;

  __device__ void init(int readers) {
    for (int slot = 0; slot < 2; ++slot) {
      full_[slot].init(1);
      empty_[slot].init(kClusterSize * readers);
    }
  }

  __device__ void wait_for_room(Position at) { empty_[at.slot()].wait(at.empty_parity()); }

  // Waits until everyone has started the tile before `at`.
  __device__ void wait_until_read(Position at) {
    if (at.count == 0) return;
    const Position last{at.count - 1};
    empty_[last.slot()].wait(last.full_parity());
  }

  // Lane r has the tile of CTA r.
  __device__ void push(Position& at, const Tile& tile) {
    if (const int rank = lane_index(); rank < kClusterSize) {
      Barrier& full = full_[at.slot()];
      full.expect_at(rank, sizeof(Tile));
      const auto words = bit_cast<Words>(tile);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int4 v = words.vector[i];
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                     :
                     : "r"(peer_address(&tiles_[at.slot()].vector[i], rank)), "r"(peer_address(&full, rank)), "r"(v.x),
                       "r"(v.y), "r"(v.z), "r"(v.w)
                     : "memory");
      }
    }
    __syncwarp();
    at.advance();
  }

  __device__ Tile pop(Position& at) {
    full_[at.slot()].wait(at.full_parity());
    // Each lane fetches one field and passes it on, which also tells the compiler that the fields are uniform.
    constexpr int kFields = sizeof(Tile) / sizeof(int);
    const int mine = reinterpret_cast<const int*>(&tiles_[at.slot()])[min(lane_index(), kFields - 1)];
    struct {
      int field[kFields];
    } fields;
#pragma unroll
    for (int i = 0; i < kFields; ++i) fields.field[i] = __shfl_sync(kAllLanes, mine, i);
    const Tile tile = bit_cast<Tile>(fields);
    // No group is below -1. But an arrival that did not depend on the load could overtake it, where that queues behind
    // an epilogue's writes, and let a later tile replace this one unread.
    if (lane_index() == 0 && tile.group >= -1) empty_[at.slot()].arrive_at(0);
    at.advance();
    return tile;
  }

 private:
  static constexpr int kVectors = sizeof(Tile) / sizeof(int4);
  struct Words {
    int4 vector[kVectors];
  };

  Words tiles_[2];
  Barrier full_[2], empty_[2];
};

struct Shared {
  Stage stages[kStages];
  Slab staging[kConsumerGroups][2];
  Barrier full[2 * kStages], empty[2 * kStages];
  Barrier decoded[2 * kStages];  // for packed weights
  Barrier edge;
  TileQueue queue;

  __device__ void init(bool gathers) {
    for (int stage = 0; stage < 2 * kStages; ++stage) {
      full[stage].init(1 + (gathers ? kGatherWarps * kWarp : 0));
      // A CTA's copies of B may land in its peer too, so a stage is free when the consumers of both have left it.
      empty[stage].init(kClusterSize * kConsumerWarps);
      decoded[stage].init(2 * kDecoderWarps);
    }
    edge.init(1);
    const int decoders = (blockDim.x - kThreads) / kWarp;
    queue.init(kConsumerWarps + 1 + (gathers ? kGatherWarps : 0) + decoders);
    Barrier::publish();
  }

  __device__ Stage& stage(const StageRing& ring) {
    return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(stages) + ring.offset());
  }

  __device__ void release(int stage) {
    if (lane_index() < kClusterSize) empty[stage].arrive_at(lane_index());
  }
};

static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a CTA can have");

}  // namespace moefuse::cuda::sm90
