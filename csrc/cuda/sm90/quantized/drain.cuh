// Hands a warpgroup's sums to the epilogue. They lie across the tile's rows, so they pass through shared memory, 16
// rows at a time, and come back along the rows, half a warp to a slab.
#pragma once

#include "cuda/sm90/quantized/gemm.h"
#include "cuda/sm90/quantized/mainloop.cuh"

namespace moefuse::cuda::sm90::quantized {

template <class Loop>
class Drain {
  using Floats4 = Pack<float, kPack>;
  static constexpr int kSlabLanes = kSlab / kPack;

 public:
  __device__ Drain(Shared& shared, const Params& params, const QuantizedEpilogue& epilogue, int warp)
      : staging_(shared.staging[warp / 4]), params_(params), epilogue_(epilogue), warp_(warp) {}

  // Fetches what one row and one column need, in the shadow of the main loop.
  __device__ __forceinline__ void begin(const Tile& tile) {
    const QuantizedProduct& product = params_.product;
    const int thread = fresh_thread(), row = tile.row0 + thread, column = first_column(tile) + thread;
    row_ = {{}, 1}, scale_ = 1, bias_ = 0;
    if (row < tile.row_end) {
      if (product.a_scale) row_.input_scale = product.a_scale[product.gather.index ? product.gather.index[row] : row];
      with_op([&](auto op) {
        if constexpr (kDescribesRows<decltype(op)>)
          row_.description = widen_bits<Staging::Description>(op.describe(tile.group, row));
      });
    }
    if (column < product.columns.count && tile.group < product.groups) {
      if (params_.spans == 0 && product.w.scale)
        scale_ = product.w.scale[int64_t{tile.group} * product.w.width + column];
      if (product.bias) {
        const int64_t index = int64_t{tile.group} * product.columns.count + column;
        with_half_type([&](auto type) { bias_ = load<decltype(type), 1>(product.bias, index)[0]; });
      }
    }
  }

  template <class T, int kRows>
  __device__ __forceinline__ void finish(const Tile& tile, const Sums<T, kRows> (&totals)[2]) {
    const unsigned thread = fresh_thread();
    staging_.rows[thread] = row_;
    staging_.scale[thread] = scale_ * Loop::unit(params_.product.w.bits);
    staging_.bias[thread] = bias_ + tile.fill;
#pragma unroll 1
    for (int first = 0; tile.has_rows_from(first); first += Staging::kRows) {
#pragma unroll
      for (int each = 0; each < kRows; each += Staging::kRows) {
        if (each == first) stage(totals, each);
      }
      with_op([&](const auto& op) { apply(op, tile, first); });
      sync();
    }
  }

 private:
  __device__ int first_column(const Tile& tile) const { return tile.column0 + warp_ / 4 * kGroupColumns; }
  __device__ void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_ / 4), "n"(kWarpgroup) : "memory"); }

  template <class Body>
  __device__ __forceinline__ void with_half_type(Body body) const {
    if constexpr (sizeof(typename Loop::Input) == 2) {
      body(typename Loop::Input{});
    } else {
      params_.product.dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
    }
  }

  template <class Body>
  __device__ __forceinline__ void with_op(Body body) const {
    with_epilogue(epilogue_, [&](const auto& epilogue) {
      using Epilogue = std::decay_t<decltype(epilogue)>;
      if constexpr (Loop::kTransposed && !std::is_same_v<Epilogue, Store>) {
        return;  // The host has refused it.
      } else if constexpr (std::is_same_v<Epilogue, Finalize>) {
        if (epilogue.bias) return body(op_of<float>(epilogue));
        Finalize unbiased = epilogue;
        unbiased.bias = nullptr;  // Known to the compiler, this saves a third of the instructions.
        body(op_of<float>(unbiased));
      } else {
        with_half_type([&](auto type) { body(op_of<decltype(type)>(epilogue)); });
      }
    });
  }

  // No arithmetic here: the compiler would do it for all the sums at once, into a second set of registers.
  template <class Totals>
  __device__ __forceinline__ void stage(const Totals (&totals)[2], int first) const {
    const int t = fresh_lane() % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = warp_ % 4 * kWarpColumns + column_of(params_.product.w.bits, Loop::kTransposed, i, 0);
#pragma unroll
      for (int row = 0; row < Staging::kRows; row += row % 2 ? 7 : 1) {
        uint32_t* place = &staging_.sums[row + 2 * t][column];
        const auto* sums = &totals[i].value[(first + row) / 8 * 4 + row % 2];
        if constexpr (Loop::kTransposed) {
          place[0] = bit_cast<uint32_t>(sums[0]), place[8] = bit_cast<uint32_t>(sums[2]);
        } else {
          *reinterpret_cast<uint2*>(place) = {bit_cast<uint32_t>(sums[0]), bit_cast<uint32_t>(sums[2])};
        }
      }
    }
  }

  // The staged sums from `column` on, scaled and biased.
  template <class T>
  __device__ __forceinline__ Pack<T, kPack> results(int line, int column, float input_scale) const {
    const auto sums = bit_cast<Floats4>(*reinterpret_cast<const uint4*>(&staging_.sums[line][column]));
    const Floats4 scale = load<float, kPack>(staging_.scale, column), bias = load<float, kPack>(staging_.bias, column);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float sum = Loop::kIntegerSums ? bit_cast<int>(sums[i]) : sums[i];
      values[i] = sum * scale[i] * input_scale + bias[i];
    }
    return Pack<T, kPack>::round(values);
  }

  template <class Op>
  __device__ __forceinline__ void apply(const Op& op, const Tile& tile, int first) const {
    using T = typename Op::Value;
    constexpr int kSlices = kGroupColumns / kSlab / Op::kSlabs;
    constexpr int kPassRows = kWarpgroup / kSlabLanes / kSlices, kPasses = Staging::kRows / kPassRows;
    const unsigned thread = fresh_thread();
    const int slice = thread / kSlabLanes % kSlices * kSlab, offset = thread % kSlabLanes * kPack;
    const int top = thread / kSlabLanes / kSlices, row = tile.row0 + first + top, column = first_column(tile) + slice;
    const auto cursor = op.locate({tile.group, row, column});

    const auto visit_of = [&](int pass) {
      return Visit{pass * kPassRows, 0, offset,
                   row + pass * kPassRows < tile.row_end && column < params_.product.columns.count};
    };

    op.choose([&](auto choice) {
      Inputs<Op, kPack> inputs[kPasses] = {};
      if constexpr (Op::kSources > 0) {
#pragma unroll
        for (int i = 0; i < kPasses * Op::kSources; ++i) {
          const int pass = i / Op::kSources, which = i % Op::kSources;
          op.template fetch<kPack>(choice, cursor, visit_of(pass), which, [&](bool exists, const auto* pack) {
            if (exists) inputs[pass].source[which] = *pack;
          });
        }
      }
      sync();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int line = top + pass * kPassRows;
        const Staging::Row info = staging_.rows[first + line];
        if constexpr (kDescribesRows<Op>) inputs[pass].row = first_bits<typename Op::Row>(info.description);
        const auto values = [&](int at) { return results<T>(line, slice + at, info.input_scale); };
        Visit visit = visit_of(pass);
        if constexpr (Op::kSumsRows) {
          const float sum = sum_lanes<kSlabLanes>(op.apply(choice, cursor, visit, values, inputs[pass]));
          visit.owned &= offset == 0;
          op.put_sum(cursor, visit, sum);
        } else {
          op.apply(choice, cursor, visit, values, inputs[pass]);
        }
      }
    });
  }

  Staging& staging_;
  const Params& params_;
  const QuantizedEpilogue& epilogue_;
  const int warp_;  // among the consumers
  Staging::Row row_;
  float scale_, bias_;
};

}  // namespace moefuse::cuda::sm90::quantized
