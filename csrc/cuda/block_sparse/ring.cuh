// The ring of stages through which x passes a band, and the warp that fills it.
#pragma once

#include <climits>

#include "cuda/block_sparse/copies.cuh"
#include "cuda/block_sparse/fragments.cuh"
#include "cuda/block_sparse/strips.cuh"

namespace moefuse::cuda::block_sparse {

constexpr int kChunkBytes = kChunk * streamed_samples(1), kStageBytes = 2 * kChunkBytes, kMostStages = 16;

struct Stream {
  CUtensorMap map;  // of x, if `tma`
  SparseProduct product;
  Strips strips;
  int band, bands, tiles;  // A tile is a band's strips for some samples. The bands count fastest.
  int stages;
  bool tma;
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
struct alignas(32) Slot {
  static constexpr int kAnnouncement = INT_MAX;

  sm90::Barrier full, empty;
  int end;  // the feature after the later chunk
  int tile;
};

// A ring uses the last ones, so a lap ends where an address is aligned.
struct alignas(kMostStages * sizeof(Slot)) Slots {
  Slot slots[kMostStages];
};

// A position in the ring. Its addresses are kept as they are, since the compiler would rather compute them each time.
class Cursor {
 public:
  __device__ Cursor(Slots& all, uint32_t data, int stages)
      : slot_(settled(shared_address(all.slots + kMostStages - stages))), data_(settled(data)), stages_(stages) {}

  __device__ Slot& slot() const { return in_shared<Slot>(slot_); }
  __device__ uint32_t data() const { return data_; }
  __device__ int parity() const { return parity_; }

  __device__ void advance() {
    slot_ += sizeof(Slot), data_ += kStageBytes;
    if (slot_ % sizeof(Slots) == 0) slot_ -= stages_ * sizeof(Slot), data_ -= stages_ * kStageBytes, parity_ ^= 1;
  }

 private:
  uint32_t slot_, data_;
  int stages_, parity_ = 0;
};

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

template <class T, bool kBySamples, bool kTma>
struct Loader {
  using Layout = ChunkLayout<T, kBySamples>;

  const Stream& stream;
  Cursor cursor;

  __device__ __forceinline__ void run() {
    for (int tile = blockIdx.x;; tile = uniform(tile)) {
      send(tile, Slot::kAnnouncement, -1, -1, 0);
      if (tile >= stream.tiles) break;
      NeededChunks chunks(stream, tile % stream.bands);
      const int sample = tile / stream.bands * Layout::kSamples;
      for (int first = chunks.next(); first >= 0; first = chunks.next()) {
        const int second = chunks.next(), last = max(first, second);
        send(tile, (last + 1) * kChunk, second < 0 ? -1 : first, last, sample);
      }
      if (lane_index() == 0) tile = gridDim.x + atomicAdd(stream.strips.tickets, 1);
    }
    wait_for_all_copies();
  }

  // Fills the next stage. A chunk of -1 is left out.
  __device__ __forceinline__ void send(int tile, int end, int first, int second, int sample) {
    Slot& slot = cursor.slot();
    wait(slot.empty, cursor.parity() ^ 1);
    if constexpr (kTma) {
      if (sm90::elect_one()) {
        slot.end = end, slot.tile = tile;
        slot.full.expect(((first >= 0) + (second >= 0)) * kChunkBytes);
        if (first >= 0) request(cursor.data(), first * kChunk, sample, slot.full);
        if (second >= 0) request(cursor.data() + kChunkBytes, second * kChunk, sample, slot.full);
      }
    } else {
      if (first >= 0) copy(cursor.data(), first * kChunk, sample);
      if (second >= 0) copy(cursor.data() + kChunkBytes, second * kChunk, sample);
      slot.full.arrive_after_copies();
      if (lane_index() == 0) {
        slot.end = end, slot.tile = tile;
        slot.full.arrive();
      }
    }
    __syncwarp();
    cursor.advance();
  }

  __device__ __forceinline__ void request(uint32_t to, int feature, int sample, sm90::Barrier& full) const {
    request_box<kBySamples>(to, stream.map, sample, feature, full);
    if (!kBySamples) request_box<kBySamples>(to + kChunkBytes / 2, stream.map, sample + Layout::kInLine, feature, full);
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
  __device__ explicit Reader(Cursor cursor) : cursor_(cursor) { acquire(); }

  __device__ int tile() const { return cursor_.slot().tile; }

  __device__ __forceinline__ void advance() {
    cursor_.slot().empty.arrive();
    cursor_.advance();
    acquire();
  }

  // The address of the chunk with that feature. It stops at an announcement at the latest.
  __device__ __forceinline__ uint32_t seek(int feature) {
    while (end_ <= feature) advance();
    return cursor_.data() + (end_ - feature <= kChunk ? kChunkBytes : 0);
  }

  __device__ void seek_announcement() { seek(Slot::kAnnouncement - 1); }

 private:
  __device__ __forceinline__ void acquire() {
    wait(cursor_.slot().full, cursor_.parity());
    end_ = cursor_.slot().end;
  }

  Cursor cursor_;
  int end_;
};

}  // namespace moefuse::cuda::block_sparse
