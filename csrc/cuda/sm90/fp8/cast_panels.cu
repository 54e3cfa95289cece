// Backward's casts, by panels of up to 128 rows of one group. A square is 128 columns of one panel.
#include "cuda/sm90/fp8/casts.h"
#include "cuda/sm90/fp8/square.cuh"

namespace moefuse::cuda::sm90 {
namespace {

constexpr int kWarps = kSquareThreads / kWarp;

// A warp lists one group's panels. The one after the last group's clears those that are left.
__global__ __launch_bounds__(kSquareThreads) void list_panels(const ListPanels list) {
  await_inputs();
  const Order& order = list.order;
  const Panels& panels = list.panels;
  const int group = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (group > order.experts) return;
  const bool good = well_formed(order.ends, order.experts, order.rows);
  const auto rows_of = [&](int each) {
    const int first = good && each > 0 ? order.ends[each - 1] : 0;
    return Panels::Rows{first, good && each < order.experts ? int(order.ends[each]) - first : 0};
  };
  int before = 0;
  for (int each = lane_index(); each < group; each += kWarp) before += ceil_div(rows_of(each).count, kFp8Block);
  before = sum_lanes(before);

  const Panels::Rows own = rows_of(group);
  const int count = group < order.experts ? ceil_div(own.count, kFp8Block) : panels.most - before;
  for (int i = lane_index(); i < count; i += kWarp)
    panels.rows[before + i] = own.count > 0
                                  ? Panels::Rows{own.first + i * kFp8Block, min(own.count - i * kFp8Block, kFp8Block)}
                                  : Panels::Rows{};
  if (lane_index() == 0 && group < order.experts) panels.ends[group] = good ? (before + count) * (kFp8Block / 2) : -1;
}

template <class T>
class SlotSquare {
 public:
  __device__ SlotSquare(const CastSlots& cast, int panel, int block)
      : cast_(cast),
        rows_(panel < cast.panels.most && block < cast.parts * cast.part_blocks() ? cast.panels.rows[panel]
                                                                                  : Panels::Rows{}),
        panel_(panel),
        block_(block) {
    const bool in_second = block >= cast.part_blocks();
    const int in_part = (block - in_second * cast.part_blocks()) * kFp8Block;
    left_ = in_second * cast.part_width + in_part;
    columns_ = cast.part_width - in_part;
  }

  __device__ __forceinline__ void run() {
    if (rows_.count == 0) return;
    const bool by_rows = cast_.row_codes && threadIdx.x % kPatches < kPatch && own_line() < rows_.count;
    const float left_scale = by_rows && block_ % CastSlots::kRun ? row_scale(block_ - 1) : 0;
    float other = 0;  // Lane l has that of the patch's line l % 8.
    if (const int line = patch_top() + lane_index() % kPatch; cast_.panel_codes && line < rows_.count) {
      if (const int row = gathered(cast_.other_rows, rows_.first + line); row >= 0) other = cast_.other_scales[row];
    }
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const int64_t row = rows_.first + patch_top() + i;
      const bool exists = patch_top() + i < rows_.count && patch_left() < columns_;
      packs_[i] =
          exists ? load<T, kPatch>(cast_.source.data, row * cast_.width() + left_ + patch_left()) : Pack<T, kPatch>{};
    }
    if (cast_.row_codes) cast_by_rows(left_scale);
    if (cast_.panel_codes) cast_by_columns(other);
  }

 private:
  // A thread looks after the scales of one line, if it is among the first eight of its patches' row, and of one column.
  static __device__ int own_line() { return patch_top() + threadIdx.x % kPatches; }
  __device__ float& row_scale(int block) const {
    return cast_.row_scales[int64_t{block} * cast_.order.rows + rows_.first + own_line()];
  }
  __device__ float& column_scale(int panel) const {
    return cast_.panel_scales[int64_t{panel} * cast_.width() + left_ + threadIdx.x];
  }

  __device__ __forceinline__ void cast_by_rows(float before) const {
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      uint32_t greatest = greatest_of(packs_[i]);
#pragma unroll
      for (int distance = kPatches / 2; distance > 0; distance /= 2)
        greatest = max(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
      if (threadIdx.x % kPatches == i) own = greatest;
    }
    const float scale = lasting_scale(own, before);
    if (threadIdx.x % kPatches < kPatch && own_line() < rows_.count) row_scale(block_) = scale;
    uint2 codes[kPatch];
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const float factor = __shfl_sync(kAllLanes, reciprocal(scale), i, kPatches);
      codes[i] = encode([&](int j) { return packs_[i][j] * factor; });
    }
    const int64_t stride = cast_.parts * cast_.part_blocks() * kFp8Block;
    store_square(cast_.row_codes + rows_.first * stride + block_ * kFp8Block, stride, rows_.count, kFp8Block, codes);
  }

  __device__ __forceinline__ void cast_by_columns(float other) const {
    const float before =
        panel_ % CastSlots::kRun && threadIdx.x < min(columns_, kFp8Block) ? column_scale(panel_ - 1) : 0;
    __shared__ Pack<float, kPatch> by_warp[kWarps][kPatches], factors[kPatches];
    float greatest[kPatch] = {};
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const float its = __shfl_sync(kAllLanes, other, i, kPatch);
#pragma unroll
      for (int j = 0; j < kPatch; ++j) greatest[j] = max_or_nan(greatest[j], fabsf(packs_[i][j] * its));
    }
#pragma unroll
    for (float& each : greatest) each = max_or_nan(each, __shfl_xor_sync(kAllLanes, each, kPatches));
    if (lane_index() < kPatches) by_warp[threadIdx.x / kWarp][lane_index()] = Pack<float, kPatch>::round(greatest);
    __syncthreads();
    const int64_t first = int64_t{panel_} * cast_.width() + left_;
    if (const int column = threadIdx.x; column < kFp8Block) {
      uint32_t bits = 0;
#pragma unroll
      for (const auto& each : by_warp) bits = max(bits, magnitude_bits(each[column / kPatch][column % kPatch]));
      const float scale = lasting_scale(bits, before);
      if (column < columns_) column_scale(panel_) = scale;
      factors[column / kPatch].item[column % kPatch] = reciprocal(scale);
    }
    __syncthreads();
    const Pack<float, kPatch> factor = factors[threadIdx.x % kPatches];
    uint2 codes[kPatch];
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const float its = __shfl_sync(kAllLanes, other, i, kPatch);
      Pack<T, kPatch> pack = packs_[i];
      for (uint32_t& word : pack.word) word |= cast_.parts >> 8;  // A zero, but ptxas now keeps no widened values.
      codes[i] = encode([&](int j) { return pack[j] * its * factor[j]; });
    }
    transpose(codes);
    store_square(cast_.panel_codes + first * kFp8Block, kFp8Block, columns_, kFp8Block, codes);
  }

  static __device__ __forceinline__ float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  const CastSlots& cast_;
  const Panels::Rows rows_;
  const int panel_, block_;
  int left_, columns_;  // The square starts at this column, and its part has so many more.
  Pack<T, kPatch> packs_[kPatch];
};

// A CTA takes a run of squares along each axis on which they have scales.
MOEFUSE_INLINE int run_down(const CastSlots& cast) { return cast.panel_codes ? CastSlots::kRun : 1; }
MOEFUSE_INLINE int run_across(const CastSlots& cast) { return cast.row_codes ? CastSlots::kRun : 1; }

template <class T>
__global__ __launch_bounds__(kSquareThreads, 3) void cast_slots(const __grid_constant__ CastSlots cast) {
  await_inputs();
  const unsigned turns = run_down(cast) * run_across(cast);
#pragma unroll 1
  for (unsigned turn = 0; turn < turns; ++turn) {
    const int down = cast.row_codes ? turn / CastSlots::kRun : turn,
              across = cast.row_codes ? turn % CastSlots::kRun : 0;
    SlotSquare<T>(cast, blockIdx.x * run_down(cast) + down, blockIdx.y * run_across(cast) + across).run();
  }
}

__global__ __launch_bounds__(kSquareThreads) void transpose_codes(const TransposeCodes step) {
  await_inputs();
  const int blocks = ceil_div(step.width, kFp8Block), panel = blockIdx.x / blocks,
            left = blockIdx.x % blocks * kFp8Block;
  const Panels::Rows rows = step.panels.rows[panel];
  if (rows.count == 0) return;
  const int line = patch_top() + lane_index() % kPatch;
  const int own = line < rows.count ? gathered(step.gather, rows.first + line) : -1;
  uint2 codes[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const int64_t row = __shfl_sync(kAllLanes, own, i, kPatch);
    const bool exists = row >= 0 && left + patch_left() < step.width;
    codes[i] = exists ? *reinterpret_cast<const uint2*>(step.codes + row * step.width + left + patch_left()) : uint2{};
  }
  transpose(codes);
  store_square(step.out + (int64_t{panel} * step.width + left) * kFp8Block, kFp8Block, step.width - left, kFp8Block,
               codes);
}

}  // namespace

void run(Context& context, const ListPanels& list) {
  launch(context, {dim3(list.order.experts / kWarps + 1), kSquareThreads}, list_panels, list);
}

void run(Context& context, const CastSlots& cast) {
  if (cast.panels.most == 0) return;
  with_half_type(cast.source.dtype, [&](auto type) {
    launch(
        context,
        {dim3(ceil_div(cast.panels.most, run_down(cast)), ceil_div(cast.parts * cast.part_blocks(), run_across(cast))),
         kSquareThreads},
        cast_slots<decltype(type)>, cast);
  });
}

void run(Context& context, const TransposeCodes& step) {
  launch(context, {dim3(step.panels.most * ceil_div(step.width, kFp8Block)), kSquareThreads}, transpose_codes, step);
}

}  // namespace moefuse::cuda::sm90
