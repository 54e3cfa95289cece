// The main loop for float operands. Each tile takes the lowest form that holds its rows; all sum in the same order.
#pragma once

#include "cuda/portable/kernel.cuh"
#include "cuda/portable/loaders.cuh"
#include "cuda/portable/tf32.cuh"

namespace moefuse::cuda::portable {

// The product's own operands, or an extension.
struct Part {
  Operand a, b;
  Gather gather;
  int begin, end;  // in the depth
  int64_t up_gap;
};

template <class T, class Stages, int kRows>
class FloatTile {
  // Square shares of a full tile read the least from shared memory.
  static constexpr bool kFull = kRows == kTileRows;
  static constexpr int kWarpRows = kFull ? kRows / 2 : kRows, kWarpColumns = kTileColumns / (kFull ? 2 : 4);
  static constexpr int kDown = kWarpRows / kFragment, kAcross = kWarpColumns / kFragment;
  static constexpr int kDepth = Stages::kLineBytes / sizeof(T), kSteps = Stages::kLineBytes / kStepBytes;
  static constexpr int kStageBytes = (kRows + kTileColumns) * Stages::kLineBytes,
                       kStages = Stages::kSharedBytes / kStageBytes;
  static_assert(kStages >= 2, "both edges of the depth are loaded before the loop");

  template <int kOuter, bool kAlongDepth>
  using PanelOf =
      std::conditional_t<kAlongDepth, Panel<kOuter, kDepth, 8 * sizeof(T)>, Panel<kDepth, kOuter, 8 * sizeof(T)>>;

 public:
  __device__ FloatTile(const Product& product, const Tile& tile, uint8_t* shared, bool transposed)
      : product_(product), tile_(tile), shared_(shared), transposed_(transposed) {}

  template <class Finish>
  __device__ __forceinline__ void multiply(Finish finish) {
#pragma unroll
    for (int i = 0; i < 8 * kDown * kAcross; ++i) sums_[i / 4 % kDown][i / 4 / kDown][i % 4] = tile_.fill;
    const int parts = tile_.group < product_.groups ? 1 + Product::kExtensions : 1;
#pragma unroll 1
    for (int i = 0; i < parts; ++i) {
      const auto& [depth, a, b] = product_.extensions[max(i - 1, 0)];
      const Part part =
          i == 0 ? Part{product_.a, product_.b, product_.gather, tile_.depth_begin, tile_.depth_end, product_.up_gap()}
                 : Part{a, b, {}, 0, depth, 0};
      if (part.begin == part.end) continue;
      const bool b_along = lies_along_depth(product_.b);
      if (!kFull || lies_along_depth(product_.a)) {
        b_along ? add<true, true>(part) : add<true, false>(part);
      } else if constexpr (kFull) {
        b_along ? add<false, true>(part) : add<false, false>(part);
      }
    }
    if (product_.bias && tile_.group < product_.groups) add_bias();
    finish([&](auto& results) {
      const int row = warp_row() + this_thread() % kWarp / 4, column = lane_column();
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kAcross; ++j) {
          const float* pair = &sums_[i / 2][j][i % 2 * 2];
          results.put(row + 8 * i, column + 8 * j, {pair[0], pair[1]});
        }
      }
    });
  }

 private:
  static __device__ int warp_row() { return this_thread() / kWarp * kWarpColumns / kTileColumns * kWarpRows; }
  static __device__ int warp_column() { return this_thread() / kWarp * kWarpColumns % kTileColumns; }
  static __device__ int lane_column() { return warp_column() + this_thread() % 4 * 2; }

  __device__ __forceinline__ void add_bias() {
    const Columns& columns = product_.columns;
    const int first = columns.stored(tile_.column0 + lane_column());
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) {
      Pack<T, 2> bias = {};
      if (first + 8 * j < columns.count)
        bias = load<T, 2>(product_.bias, int64_t{tile_.group} * columns.count + first + 8 * j);
#pragma unroll
      for (int i = 0; i < 4 * kDown; ++i) sums_[i / 4][j][i % 4] += bias[i % 2];
    }
  }

  template <bool kAlongDepth, bool kBAlong>
  __device__ __forceinline__ auto loader_of_a(const Part& part) const {
    using P = PanelOf<kRows, kAlongDepth>;
    const PlaceInLine<sizeof(T)> place(part.a, tile_.group);
    if constexpr (kAlongDepth) {
      return LengthwiseLoader<P, decltype(place)>(place, part.a.outer_stride * sizeof(T), part.begin, part.end,
                                                  [&](int line) { return source_row(tile_, part.gather, line); });
    } else {
      return CrosswiseLoader<P, !kBAlong>(place, part.a.depth_stride * sizeof(T), tile_.row_end, part.begin, part.end,
                                          part.gather, [&](int element) { return tile_.row0 + element; });
    }
  }

  template <bool kAlongDepth>
  __device__ __forceinline__ auto loader_of_b(const Part& part) const {
    using P = PanelOf<kTileColumns, kAlongDepth>;
    PlaceInLine<sizeof(T)> place(part.b, tile_.group);
    const Columns& columns = product_.columns;
    const auto stored = [&](int column) { return columns.stored(tile_.column0 + column); };
    if constexpr (kAlongDepth) {
      return LengthwiseLoader<P, decltype(place)>(
          place, part.b.outer_stride * sizeof(T), part.begin, part.end,
          [&](int line) { return stored(line) < columns.count ? stored(line) : -1; }, part.up_gap);
    } else {
      if (Share<P>().element >= kSlab) place.line += part.up_gap;
      return CrosswiseLoader<P, false>(place, part.b.depth_stride * sizeof(T), columns.count, part.begin, part.end, {},
                                       stored);
    }
  }

  template <bool kAAlong, bool kBAlong>
  __device__ __forceinline__ void add(const Part& part) {
    using A = PanelOf<kRows, kAAlong>;
    using B = PanelOf<kTileColumns, kBAlong>;
    // A copy along the depth starts at a whole chunk, so perhaps in the group before.
    const int start = kAAlong || kBAlong ? part.begin & -A::kChunkElements : part.begin;
    const int blocks = ceil_div(part.end - start, kDepth);
    // The edges must be done with before the loop. A depth of whole steps gets zeros in front, which leaves one edge,
    // and the order of the kernels for few tokens. Otherwise the last block goes first.
    const bool in_order = kAAlong && (part.end - start) % (kDepth / kSteps) == 0 &&
                          (kBAlong || product_.columns.count % B::kChunkElements == 0);
    const int first = in_order ? part.end - blocks * kDepth : start;
    const auto depth_of = [&](int turn) {
      return first + (in_order ? turn : turn > 0 ? turn - 1 : blocks - 1) * kDepth;
    };
    auto a_loader = loader_of_a<kAAlong, kBAlong>(part);
    auto b_loader = loader_of_b<kBAlong>(part);
    // With the panels exchanged, the sums are those of the transposed product.
    const int a_start = !kAAlong && !kBAlong && transposed_ ? A::kBytes : 0, b_start = A::kBytes - a_start;
    const uint32_t ring = shared_address(shared_);

    a_loader.look_up(depth_of(0));
#pragma unroll 1
    for (int turn = 0; turn < kStages; ++turn) {
      a_loader.look_up(depth_of(turn + 1));
      if (turn < blocks) {
        b_loader.template load<Block::kEdge>(ring + turn * kStageBytes + b_start, depth_of(turn));
        a_loader.template load<Block::kEdge>(ring + turn * kStageBytes + a_start, depth_of(turn));
      }
      commit_copies();
    }
    int depth = depth_of(kStages);
    wait_for_copies<kStages - 1>();
    __syncthreads();

    const FragmentReader<A, kAAlong, false> a_reader(warp_row());
    const FragmentReader<B, kBAlong, true> b_reader(warp_column());
    uint32_t stage = ring;
    // Moves on to the next block, calls `body`, and fills the spent stage again.
    const auto turn_over = [&](int left, auto body) {
      const uint32_t spent = stage;
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
      wait_for_copies<kStages - 2>();
      __syncthreads();
      body();
      b_loader.template load<Block::kInner>(spent + b_start, depth, left > kStages);
      a_loader.template load<Block::kInner>(spent + a_start, depth, left > kStages);
      commit_copies();
      depth += kDepth;
    };

    if constexpr (sizeof(T) == 4) {
#pragma unroll 1
      for (int left = blocks; left > 0; --left) {
#pragma unroll 1
        for (int step = 0; step < kSteps; ++step) {
          const auto read_a = [&](auto& words, int i) { a_reader.read(words, stage, i, step); };
          const auto read_b = [&](auto& words, int j) { b_reader.read(words, stage + A::kBytes, j, step); };
          product_.tf32 ? multiply_fp32<true>(sums_, read_a, read_b) : multiply_fp32<false>(sums_, read_a, read_b);
        }
        turn_over(left, [&] { a_loader.look_up(depth + kDepth); });
      }
    } else {
      uint32_t a[2][kDown][4], b[2][kAcross][4];  // One step's are read while those of the last are multiplied.
      const auto read = [&](int step) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) a_reader.read(a[step % 2][i], stage, i, step);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) b_reader.read(b[step % 2][j], stage + A::kBytes, j, step);
      };
      read(0);
#pragma unroll 1
      for (int left = blocks; left > 0; --left) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step + 1 < kSteps) {
            read(step + 1);
            if (step == 0) a_loader.look_up(depth + kDepth);
          } else {
            turn_over(left, [&] { read(0); });  // What remains of this block is in registers.
          }
          multiply_step(a[step % 2], b[step % 2]);
        }
      }
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Going to and fro, each instruction shares an operand with the one before.
  __device__ __forceinline__ void multiply_step(const uint32_t (&a)[kDown][4], const uint32_t (&b)[kAcross][4]) {
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) {
#pragma unroll
      for (int n = 0; n < kDown; ++n) {
        const int i = j % 2 ? kDown - 1 - n : n;
        multiply_add<T>(sums_[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  const Product& product_;
  const Tile& tile_;
  uint8_t* const shared_;
  const bool transposed_;
  float sums_[kDown][2 * kAcross][4];
};

template <class T, class Stages>
struct FloatLoop {
  static constexpr bool kOnlyStores = false;

  template <class Body>
  static __device__ __forceinline__ void with_half_type(DType, Body body) {
    body(T{});
  }

  template <class Finish>
  static __device__ __forceinline__ void multiply(const Product& product, const Tile& tile, uint8_t* shared,
                                                  bool transposed, Finish finish) {
    if (tile.has_rows_from(64) || !lies_along_depth(product.a)) {
      FloatTile<T, Stages, kTileRows>(product, tile, shared, transposed).multiply(finish);
    } else if (tile.has_rows_from(32)) {
      FloatTile<T, Stages, 64>(product, tile, shared, transposed).multiply(finish);
    } else {
      FloatTile<T, Stages, 32>(product, tile, shared, transposed).multiply(finish);
    }
  }
};

}  // namespace moefuse::cuda::portable
