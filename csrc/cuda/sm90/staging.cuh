// Turns a warpgroup's values from the accumulator's layout into lines, through shared memory.
#pragma once

#include "common/epilogue/epilogue.h"
#include "cuda/sm90/pipeline.cuh"

namespace moefuse::cuda::sm90 {

// A panel is a slab's worth of bytes: 64 rows by 64 columns of 16-bit values, or by 32 of fp32. A line holds part of a
// row or, if kTransposed, of a column. A warp reads its 16 lines in four passes, 16 bytes to a lane.
template <class T, bool kTransposed>
class Staging {
 public:
  static constexpr int kPack = sizeof(uint4) / sizeof(T);
  static constexpr int kColumns = kLineChunks * kPack;                         // of a panel
  static constexpr int kWords = sizeof(Slab) / kWarpgroup / sizeof(uint32_t);  // of a panel, in each thread
  static constexpr int kWarpLines = kSlab / 4;
  static constexpr int kPasses = kWarpLines / kLinesAtOnce;

  // `group` is the warpgroup among the consumers, and `warp` the warp within it.
  __device__ Staging(Slab* panels, int group, int warp) : panels_(panels), group_(group), warp_(warp) {}

  // Among the warps that exchange values.
  __device__ void sync() const {
    if constexpr (kTransposed) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kWarpgroup) : "memory");
    } else {
      __syncwarp();
    }
  }

  // `words` are in the accumulator's order.
  __device__ __forceinline__ void write(int panel, const uint32_t* words) const {
    sizeof(T) == 2 ? write_halves(panels_[panel].chunks, words) : write_floats(panels_[panel].chunks, words);
  }

  // This lane's pack in a pass, from `column` of the panels on; if kTransposed, from the lane's own place.
  __device__ Pack<T, kPack> read(unsigned pass, unsigned column) const {
    const unsigned first =
        kTransposed ? Slab::index(line(), lane_index() % kLineChunks)
                    : column / kColumns * kSlab * kLineChunks + Slab::index(line(), column % kColumns / kPack);
    // A later pass differs in bits that the first leaves clear, and in one bit of the swizzle.
    return bit_cast<Pack<T, kPack>>(panels_->chunks[first ^ Slab::index(pass * kLinesAtOnce, 0)]);
  }

  // Where that pack lies, from the first panel's corner.
  __device__ Visit visit(int pass) const {
    const int down = line() + pass * kLinesAtOnce, along = lane_index() % kLineChunks * kPack;
    if constexpr (kTransposed) return {down / kColumns * kColumns + along, 0, down % kColumns};
    return {down, 0, along};
  }

 private:
  __device__ int line() const { return warp_ * kWarpLines + lane_index() / kLineChunks; }

  // 16 x 16 values at a time.
  __device__ __forceinline__ void write_halves(uint4* chunks, const uint32_t* words) const {
    const int across = lane_index() / 16, down = 2 * warp_ + lane_index() / 8 % 2;  // in 8 x 8 matrices
    const unsigned first = settled(kTransposed ? Slab::index(8 * across + lane_index() % 8, down)
                                               : Slab::index(8 * down + lane_index() % 8, across));
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      store_matrices<kTransposed>(kTransposed ? chunks[first + Slab::index(4 * i, 0)] : chunks[first ^ i / 2],
                                  words + i);
    }
  }

  __device__ __forceinline__ void write_floats(uint4* chunks, const uint32_t* words) const {
    const int row = warp_ * kWarpLines + lane_index() / 4, column = 2 * (lane_index() % 4);
    const auto word = [](int line, int place) { return Slab::index(line, place / kPack) * kPack + place % kPack; };
    const unsigned first =
        settled(kTransposed ? word(row / kColumns * kColumns + column, row % kColumns) : word(row, column));
    // The steps to a thread's other values leave these bits alone, or only flip them.
    uint32_t* places = reinterpret_cast<uint32_t*>(chunks);
#pragma unroll
    for (int i = 0; i < kWords; i += 2) {
      const int rows = i / 2 % 2 * 8, columns = i / 4 * 8;
      if constexpr (kTransposed) {
        places[first ^ word(columns, rows)] = words[i];
        places[first ^ word(columns + 1, rows)] = words[i + 1];
      } else {
        reinterpret_cast<uint2&>(places[first ^ word(rows, columns)]) = {words[i], words[i + 1]};
      }
    }
  }

  Slab* const panels_;
  const int group_, warp_;
};

}  // namespace moefuse::cuda::sm90
