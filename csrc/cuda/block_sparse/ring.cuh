// The ring of stages through which x passes a band, and the warp that fills it.
#pragma once

#include <climits>

#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/strips.h"
#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/tensor_map.cuh"

namespace moefuse::cuda::block_sparse {

constexpr int kChunkBytes = kChunk * streamed_samples(1), kStageBytes = 2 * kChunkBytes, kMostStages = 13;

struct Stream {
  CUtensorMap map;  // of x, if `tma`
  SparseProduct product;
  Strips strips;
  int band, bands, tiles;  // A tile is a band's strips for some samples. The bands count fastest.
  int stages;
  bool tma;

  __device__ bool uses_tma() const {
#if __CUDA_ARCH__ == 900
    return tma;
#else
    return false;
#endif
  }
};

// A chunk in shared memory: a line for each sample, or two boxes with a line for each feature.
template <class T, bool kBySamples>
struct ChunkLayout {
  static constexpr int kSamples = streamed_samples(sizeof(T));
  static constexpr int kLine = kBySamples ? kChunk * sizeof(T) : 128, kInLine = kLine / sizeof(T);

  static __device__ __forceinline__ uint32_t offset(uint32_t sample, uint32_t feature) {
    if constexpr (kBySamples) return swizzled<kLine>(sample, feature * sizeof(T));
    return sample / kInLine * (kChunk * kLine) + swizzled<kLine>(feature, sample % kInLine * sizeof(T));
  }
};

// A stage holds two chunks, the later one second. One without data announces the next tile instead.
struct alignas(8) Label {
  int tile, last_chunk;

  static constexpr int kAnnouncement = INT_MAX;
};

struct RingState {
  sm90::Barrier full[kMostStages], empty[kMostStages];
  Label labels[kMostStages];
};

struct RingPosition {
  int slot = 0, parity = 0;

  __device__ void advance(int stages) {
    if (++slot == stages) slot = 0, parity ^= 1;
  }
};

__device__ __forceinline__ void wait(sm90::Barrier& barrier, int parity) {
#if __CUDA_ARCH__ >= 900
  barrier.wait(parity);
#else
  asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                   barrier.address()),
               "r"(parity)
               : "memory");
#endif
}

// The chunks that any strip of a band needs, in rising order.
class NeededChunks {
 public:
  __device__ NeededChunks(const Stream& stream, int band) : words_(stream.strips.mask_words) {
    const int strip = band * stream.band + lane_index();
    const bool has_strip = lane_index() < stream.band && strip < stream.strips.count;
    masks_ = has_strip ? stream.strips.masks + int64_t{strip} * words_ : nullptr;
    ahead_ = read(0);
  }

  // Or -1 after the last.
  __device__ int next() {
    while (bits_ == 0) {
      if (word_ + 1 == words_) return -1;
      bits_ = __reduce_or_sync(kAllLanes, ahead_);
      ahead_ = read(++word_ + 1);
    }
    const int chunk = word_ * kWarp + __ffs(bits_) - 1;
    bits_ &= bits_ - 1;
    return chunk;
  }

 private:
  __device__ uint32_t read(int word) const { return masks_ && word < words_ ? masks_[word] : 0; }

  const uint32_t* masks_;
  int words_, word_ = -1;
  uint32_t bits_ = 0, ahead_;
};

template <class T, bool kBySamples>
struct Loader {
  using Layout = ChunkLayout<T, kBySamples>;

  const Stream& stream;
  RingState& ring;
  uint32_t stages_address;
  RingPosition position = {};

  __device__ void run() {
    for (int tile = blockIdx.x; tile < stream.tiles;) {
      NeededChunks chunks(stream, tile % stream.bands);
      const int sample = tile / stream.bands * Layout::kSamples;
      send({tile, Label::kAnnouncement}, -1, -1, 0);
      for (int first = chunks.next(); first >= 0; first = chunks.next()) {
        const int second = chunks.next();
        second < 0 ? send({tile, first}, -1, first, sample) : send({tile, second}, first, second, sample);
      }
      if (lane_index() == 0) tile = gridDim.x + atomicAdd(stream.strips.tickets, 1);
      tile = uniform(tile);
    }
    send({stream.tiles, Label::kAnnouncement}, -1, -1, 0);
    wait_for_all_copies();
  }

  // Fills the next stage. A chunk of -1 is left out.
  __device__ __forceinline__ void send(Label label, int first, int second, int sample) {
    sm90::Barrier& full = ring.full[position.slot];
    const uint32_t to = stages_address + position.slot * kStageBytes;
    wait(ring.empty[position.slot], position.parity ^ 1);
    if (stream.uses_tma()) {
      if (sm90::elect_one()) {
        ring.labels[position.slot] = label;
        full.expect(((first >= 0) + (second >= 0)) * kChunkBytes);
        if (first >= 0) request(to, first * kChunk, sample, full);
        if (second >= 0) request(to + kChunkBytes, second * kChunk, sample, full);
      }
    } else {
      if (first >= 0) copy(to, first * kChunk, sample);
      if (second >= 0) copy(to + kChunkBytes, second * kChunk, sample);
      full.arrive_after_copies();
      if (lane_index() == 0) {
        ring.labels[position.slot] = label;
        full.arrive();
      }
    }
    __syncwarp();
    position.advance(stream.stages);
  }

  __device__ __forceinline__ void request(uint32_t to, int feature, int sample, sm90::Barrier& full) const {
#pragma unroll
    for (int box = 0; box < (kBySamples ? 1 : 2); ++box) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::
              "r"(to + box * kChunkBytes / 2),
          "l"(&stream.map), "r"(full.address()), "r"(kBySamples ? feature : sample + box * Layout::kInLine),
          "r"(kBySamples ? sample : feature)
          : "memory");
    }
  }

  // A lane keeps its place across x's lines and walks down them.
  __device__ __forceinline__ void copy(uint32_t to, int feature, int sample) const {
    constexpr int kAcross = (kBySamples ? kChunk : Layout::kSamples) / kPack<T>, kDown = kWarp / kAcross;
    const SparseProduct& product = stream.product;
    const int features = product.lines().length * product.plan.size - feature, samples = product.samples - sample;
    const int64_t stride = kBySamples ? product.x.sample_stride : product.x.feature_stride;
    const uint32_t place = threadIdx.x % kAcross * kPack<T>, line0 = threadIdx.x % kWarp / kAcross;
    const int bytes = min(max((kBySamples ? features : samples) - int(place), 0), kPack<T>) * sizeof(T);
    const T* from = static_cast<const T*>(product.x.data) + ((kBySamples ? sample : feature) + line0) * stride +
                    ((kBySamples ? feature : sample) + place);
#pragma unroll
    for (int i = 0; i < kChunkBytes / (16 * kWarp); ++i, from += kDown * stride) {
      const uint32_t line = line0 + i * kDown;
      copy_chunk_start(to + (kBySamples ? Layout::offset(line, place) : Layout::offset(place, line)), from,
                       int(line) < (kBySamples ? samples : features) ? bytes : 0);
    }
  }
};

// A multiplying warp's hold on the ring. It passes through every stage, whether it needs it or not.
class Reader {
 public:
  __device__ Reader(RingState& ring, int stages) : ring_(ring), stages_(stages) { acquire(); }

  __device__ int slot() const { return position_.slot; }
  __device__ int last_chunk() const { return last_chunk_; }
  __device__ int tile() const { return ring_.labels[slot()].tile; }

  __device__ void advance() {
    __syncwarp();
    if (lane_index() == 0) ring_.empty[slot()].arrive();
    position_.advance(stages_);
    acquire();
  }

  // Stops at an announcement at the latest.
  __device__ void seek(int chunk) {
    while (last_chunk_ < chunk) advance();
  }

 private:
  __device__ void acquire() {
    wait(ring_.full[slot()], position_.parity);
    last_chunk_ = ring_.labels[slot()].last_chunk;
  }

  RingState& ring_;
  int stages_;
  RingPosition position_;
  int last_chunk_;
};

}  // namespace moefuse::cuda::block_sparse
