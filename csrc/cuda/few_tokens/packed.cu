// The two kernels for packed weights, whose time goes to the instructions that decode. So they have many small CTAs of
// eight lines each, and no rings. Each slot is multiplied apart, and sums have another order than in the GEMMs.
#include <algorithm>

#include "cuda/few_tokens/batches.cuh"
#include "cuda/few_tokens/segment.cuh"

namespace moefuse::cuda {
namespace few_tokens {
namespace {

constexpr int kMostWarps = 8;

MOEFUSE_INLINE int segments_of(const FewTokens::Projection& projection) {
  return ceil_div(projection.codes.line_bytes, kSegmentBytes);
}

struct Sums {
  Terms by_warp[kMostWarps];

  __device__ Terms& own() { return by_warp[threadIdx.x / kWarp]; }

  __device__ void clear() {
    for (int line = 0; line < kLines; line += kWarp / 8) own()[line + lane_index() / 8][lane_index() % 8] = 0;
    __syncwarp();
  }

  // Gives the first warp's lanes 4i to 4i + 3 the sum of line i. The whole CTA calls this.
  __device__ float add_up() const {
    __syncthreads();
    if (threadIdx.x >= kWarp) return 0;
    float sum = 0;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
      const float* pair = &by_warp[warp][lane_index() / 4][lane_index() % 4 * 2];
      sum += pair[0] + pair[1];
    }
    return sum_lanes<4>(sum);
  }
};

__device__ Lines lines_of(const Hidden& hidden, int block) {
  if (!hidden.gated()) return {block * kLines, 1, kLines / 2};
  return hidden.interleaved ? Lines{block * kLines, 2, 1} : Lines{block * kLines / 2, 1, hidden.units};
}

template <class T>
__device__ float bias_of(const FewTokens::Projection& projection, int expert, int column) {
  return projection.bias ? load<T, 1>(projection.bias, int64_t{expert} * projection.columns + column)[0] : 0;
}

// A row of CTAs has one slot. The first CTA also writes the plan.
template <class T, class Decoder>
__global__ __launch_bounds__(kMostWarps* kWarp,
                             Decoder::kIsMxfp4 ? 3 : 2) void project_up(const __grid_constant__ FewTokens layer) {
  __shared__ Sums sums;
  const Hidden& hidden = layer.hidden;
  const Plan& plan = layer.sort.plan;
  const int slot = blockIdx.y;
  await_inputs();
  if (slot == 0 && blockIdx.x == 0) {
    __shared__ Batches batches;
    batches.find(layer.sort);
    batches.write_plan(layer.sort);
  }
  const int expert = layer.sort.bin(slot);
  if (expert == plan.experts) return;

  const Lines lines = lines_of(hidden, blockIdx.x);
  const Operand& x = layer.up.inputs;
  const float bias = bias_of<T>(layer.up, expert, lines.first + lines.further(lane_index() / 4));
  sums.clear();
#pragma unroll 1
  for (int turn = uniform(threadIdx.x / kWarp); turn < segments_of(layer.up); turn += blockDim.x / kWarp) {
    const Segment<T, Decoder> segment(layer.up, lines, uniform(expert), turn);
    segment.add_to(sums.own(), static_cast<const T*>(x.data) + slot / plan.top_k * x.outer_stride, 1);
  }
  const float own = widen(narrow<T>(sums.add_up() + bias));
  if (threadIdx.x >= kWarp) return;

  const float up = from_lane(own, lane_index() | kWarp / 2);
  hidden.choose<T>([&](auto activation) {
    if (lane_index() % 4 == 0 && (!decltype(activation)::kGated || lane_index() < kWarp / 2))
      store(layer.act,
            slot * hidden.units + blockIdx.x * (decltype(activation)::kGated ? kLines / 2 : kLines) + lane_index() / 4,
            Pack<T, 1>::round({activation(own, up).value}));
  });
}

// A row of CTAs has all slots of one token. All its inputs but `act` are older than `project_up`, which has waited for
// them.
template <class T, class Decoder>
__global__ __launch_bounds__(kMostWarps* kWarp,
                             Decoder::kIsMxfp4 ? 3 : 2) void project_down(const __grid_constant__ FewTokens layer) {
  __shared__ Sums sums;
  const Combine& combine = layer.combine;
  const Plan& plan = layer.sort.plan;
  const Lines lines = {int(blockIdx.x) * kLines, 1, kLines / 2};
  const int segments = segments_of(layer.down), first_slot = blockIdx.y * plan.top_k,
            column = lines.first + lane_index() / 4;

  const int first_turn = uniform(threadIdx.x / kWarp), warps = blockDim.x / kWarp, turns = plan.top_k * segments;
  sums.clear();
#pragma unroll 1
  for (int turn = first_turn; turn < turns; turn += warps) {
    const int slot = first_slot + turn / segments, expert = uniform(layer.sort.bin(slot));
    if (expert == plan.experts) continue;
    const Segment<T, Decoder> segment(layer.down, lines, expert, turn % segments);
    const float weight = combine.weights.get<float>(slot);
    await_inputs();
    segment.add_to(sums.own(), static_cast<const T*>(layer.act) + slot * layer.down.depth, weight);
  }
  await_inputs();

  float sum = 0;
  const int index = blockIdx.y * combine.width + column;
  if (threadIdx.x < kWarp) {
    if (combine.shared && lane_index() % 4 == 0) sum = combine.shared.get<float>(index) * combine.shared_weight;
    for (int slot = first_slot + lane_index() % 4; slot < first_slot + plan.top_k && layer.down.bias; slot += 4) {
      if (const int expert = layer.sort.bin(slot); expert < plan.experts)
        sum += combine.weights.get<float>(slot) * bias_of<T>(layer.down, expert, column);
    }
    sum = sum_lanes<4>(sum);
  }
  sum += sums.add_up();
  if (threadIdx.x < kWarp && lane_index() % 4 == 0) combine.out.set(index, sum);
}

Shape shape_for(dim3 grid, int turns) { return {grid, dim3(std::min(turns, kMostWarps) * kWarp)}; }

}  // namespace
}  // namespace few_tokens

void FewTokens::run_on_codes(Context& context) const {
  using namespace few_tokens;
  const Plan& plan = sort.plan;
  const Shape first = shape_for(dim3(up.columns / kLines, plan.slots()), segments_of(up));
  const Shape second = shape_for(dim3(down.columns / kLines, plan.tokens), plan.top_k * segments_of(down));
  with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    with_decoder<T>(up.codes, [&](auto decoder) { launch(context, first, project_up<T, decltype(decoder)>, *this); });
    with_decoder<T>(down.codes,
                    [&](auto decoder) { launch(context, second, project_down<T, decltype(decoder)>, *this); });
  });
}

}  // namespace moefuse::cuda
