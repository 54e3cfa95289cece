// Loaders fill a panel with one block of the depth at a time. One that may gather must `look_up` a block, and then the
// next, before it is asked to `load` it.
//
// A block at an edge of the depth is copied to the element, and zeros stand for the rest: nothing outside a tensor is
// read, and no neighbour's NaN enters a sum. Inner blocks go in whole chunks, at three instructions each. What those
// hold past the end of the outer axis is inside the tensor, and reaches only results that are ignored.
#pragma once

#include <climits>

#include "cuda/portable/panel.cuh"

namespace moefuse::cuda::portable {

enum class Block { kInner, kEdge };

// A thread's share of the copies into a panel: the same chunk of every few lines.
template <class P>
struct Share {
  int line, element;  // of its first chunk
  uint32_t offset;

  __device__ Share() {
    const unsigned thread = this_thread();
    line = thread / P::kLineChunks, element = thread % P::kLineChunks * P::kChunkElements;
    offset = P::offset(line, thread % P::kLineChunks * kChunkBytes);
  }

  // Copy i comes from `chunk` in line `sources[i]`, if `exists(sources[i])`. At an edge, only the chunk's elements from
  // `begin` to `end` count. The second half of the lines lies `gap` bytes further.
  template <Block kBlock, class Exists>
  __device__ __forceinline__ void copy(uint32_t panel, const uint8_t* chunk, uint32_t stride,
                                       const int (&sources)[P::kCopies], Exists exists, int begin, int end,
                                       int64_t gap = 0) const {
    if (P::kLines < P::kLinesAtOnce && line >= P::kLines) return;
    const bool empty = kBlock == Block::kEdge && (end <= 0 || begin >= P::kChunkElements);
    if (kBlock == Block::kEdge && !empty && (begin > 0 || end < P::kChunkElements))
      return copy_cut(panel, chunk, stride, sources, exists, begin, end, gap);
#pragma unroll
    for (int i = 0; i < P::kCopies; ++i)
      copy_chunk(place(panel, i), in_line(chunk + (2 * i >= P::kCopies ? gap : 0), sources[i], stride),
                 !empty && exists(sources[i]));
  }

 private:
  // cp.async could stop early too, but memcheck holds it to the whole chunk.
  template <class Exists>
  __device__ __forceinline__ void copy_cut(uint32_t panel, const uint8_t* chunk, uint32_t stride,
                                           const int (&sources)[P::kCopies], Exists exists, int begin, int end,
                                           int64_t gap) const {
#pragma unroll 1
    for (int byte = 0; byte < kChunkBytes; ++byte) {
      const bool counts = byte * 8 / P::kBits >= begin && byte * 8 / P::kBits < end;
      uint32_t values[P::kCopies];
#pragma unroll
      for (int i = 0; i < P::kCopies; ++i)
        values[i] = counts && exists(sources[i])
                        ? __ldca(in_line(chunk + byte + (2 * i >= P::kCopies ? gap : 0), sources[i], stride))
                        : 0;
#pragma unroll
      for (int i = 0; i < P::kCopies; ++i)
        asm volatile("st.shared.u8 [%0], %1;" ::"r"(place(panel, i) + byte), "r"(values[i]) : "memory");
    }
  }

  __device__ uint32_t place(uint32_t panel, int i) const { return panel + P::moved(offset, i * P::kLinesAtOnce, 0); }

  // One instruction. The compiler would keep each product in two more registers.
  static __device__ __forceinline__ const uint8_t* in_line(const uint8_t* first, int line, uint32_t stride) {
    asm volatile(
        "{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
        "  madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
        : "+l"(first)
        : "r"(line), "r"(stride));
    return first;
  }
};

// For lines that run along the depth, from `begin` to `end`. `Place` finds an element in line 0.
template <class P, class Place>
class LengthwiseLoader {
 public:
  // The panel's line i is line `source(i)` in memory, or zeros if that is negative.
  template <class Source>
  __device__ LengthwiseLoader(Place place, uint32_t stride, int begin, int end, Source source, int64_t gap = 0)
      : place_(place), stride_(stride), begin_(begin), end_(end), gap_(gap) {
#pragma unroll
    for (int i = 0; i < P::kCopies; ++i) sources_[i] = source(share_.line + i * P::kLinesAtOnce);
  }

  __device__ void look_up(int) {}

  // A block that is not `wanted` becomes zeros, which costs less than a branch.
  template <Block kBlock>
  __device__ __forceinline__ void load(uint32_t panel, int depth, bool wanted = true) const {
    const int element = depth + share_.element, lines = wanted ? INT_MAX : 0;
    const auto exists = [&](int line) { return within(line, lines); };
    share_.template copy<kBlock>(panel, place_(element), stride_, sources_, exists, begin_ - element, end_ - element,
                                 gap_);
  }

 private:
  const Share<P> share_;
  const Place place_;
  const uint32_t stride_;
  const int begin_, end_;
  const int64_t gap_;
  int sources_[P::kCopies];
};

// For a line to each depth from `begin` to `end`. A gather's lines must be whole chunks, since any may be the last.
template <class P, bool kMayGather>
class CrosswiseLoader {
 public:
  // The panel's element i of a line is element `source(i)` of `length` in memory.
  template <class Place, class Source>
  __device__ CrosswiseLoader(Place place, uint32_t stride, int length, int begin, int end, Gather gather, Source source)
      : chunk_(settled(place(source(share_.element)))),
        stride_(stride),
        elements_(length - source(share_.element)),
        begin_(begin),
        end_(end),
        indices_(gather.index),
        lines_(elements_ <= 0 ? 0
               : gather.index ? gather.size
                              : INT_MAX) {}

  // The lanes that share their lines each fetch one index.
  __device__ __forceinline__ void look_up(int depth) {
    if constexpr (kMayGather) {
      static_assert(P::kCopies <= P::kLineChunks, "too few lanes for the indices");
#pragma unroll
      for (int i = 0; i < P::kCopies; ++i) sources_[i] = __shfl_sync(kAllLanes, next_source_, i, P::kLineChunks);
      next_source_ = line_at(depth, share_.element / P::kChunkElements % P::kCopies);
      if (indices_ && next_source_ >= 0) next_source_ = __ldca(indices_ + next_source_);
    }
  }

  template <Block kBlock>
  __device__ __forceinline__ void load(uint32_t panel, int depth, bool wanted = true) const {
    constexpr bool kAllExist = !kMayGather && kBlock == Block::kInner;
    int sources[P::kCopies];
#pragma unroll
    for (int i = 0; i < P::kCopies; ++i) {
      sources[i] = kMayGather ? sources_[i] : kAllExist ? depth + share_.line + i * P::kLinesAtOnce : line_at(depth, i);
    }
    const int lines = wanted ? lines_ : 0;
    const auto exists = [&](int line) { return kAllExist ? lines > 0 : within(line, lines); };
    share_.template copy<kBlock>(panel, chunk_, stride_, sources, exists, 0, elements_);
  }

 private:
  // Of copy i, or -1.
  __device__ int line_at(int depth, int i) const {
    const unsigned line = unsigned(depth) + share_.line + i * P::kLinesAtOnce;
    return within(int(line - begin_), end_ - begin_) ? int(line) : -1;
  }

  const Share<P> share_;
  const uint8_t* const chunk_;
  const uint32_t stride_;
  const int elements_, begin_, end_;
  const int32_t* const indices_;
  const int lines_;
  int sources_[P::kCopies], next_source_ = -1;
};

// Finds an element in the first line of a group's matrix.
template <int kElementBytes>
struct PlaceInLine {
  const uint8_t* line;

  __device__ PlaceInLine(const Operand& operand, int group)
      : line(advance<const uint8_t>(operand.data, group * operand.group_stride * kElementBytes)) {}
  __device__ const uint8_t* operator()(unsigned element) const { return line + uint64_t{element} * kElementBytes; }
};

// The row of A that a tile's line shows, or -1.
__device__ __forceinline__ int source_row(const Tile& tile, Gather gather, int line) {
  const int row = indexed(gather.index, min(tile.row0 + line, tile.row_end - 1));
  return tile.has_rows_from(line) & within(row, gather.index ? gather.size : INT_MAX) ? row : -1;
}

}  // namespace moefuse::cuda::portable
