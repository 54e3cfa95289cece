// The two kernels for 16-bit weights. The second starts on its weights while the first ends, so that memory is not left
// idle.
#include <algorithm>

#include "cuda/few_tokens/strip.cuh"

namespace moefuse::cuda {
namespace few_tokens {
namespace {

constexpr int kUpWarps = 4, kMostDownWarps = 8;
constexpr int kStaticBytes = 6 * 1024;  // of shared memory, at most

// A gated strip has 8 units, with their gates above their up values.
MOEFUSE_INLINE int units_in_strip(const Hidden& hidden) { return hidden.gated() ? kStrip / 2 : kStrip; }

// A row of CTAs has one batch, and a warp one strip. The row after the last slot's writes the plan.
template <class T>
__global__ __launch_bounds__(kUpWarps* kWarp, 4) void project_up(const __grid_constant__ FewTokens layer, int stages) {
  __shared__ Batches batches;
  const Hidden& hidden = layer.hidden;
  const Plan& plan = layer.sort.plan;
  await_inputs();
  batches.find(layer.sort);
  if (blockIdx.y == plan.slots()) {
    if (blockIdx.x == 0) batches.write_plan(layer.sort);
    return;
  }
  const int unit = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp * units_in_strip(hidden);
  if (batches.size[blockIdx.y] == 0 || unit >= hidden.units) return;

  const Strip strip =
      hidden.interleaved ? Strip{2 * unit, 2, 1} : Strip{unit, 1, hidden.gated() ? hidden.units : kStrip / 2};
  const auto activate = [&](int slot, float top, float bottom) {
    hidden.choose<T>([&](auto activation) {
      const int index = slot * hidden.units + unit + lane_index() / 4;
      store(layer.act, index, Pack<T, 1>::round({activation(top, bottom).value}));
      if (!decltype(activation)::kGated)
        store(layer.act, index + kStrip / 2, Pack<T, 1>::round({activation(bottom, top).value}));
    });
  };
  StripProduct<T>(layer.up, strip, batches, plan.tokens, true, stages).run(uint64_t{1} << blockIdx.y, [] {}, activate);
}

// A CTA has one strip, and deals the batches to its warps. All its inputs but `act` are older than `project_up`, which
// has waited for them.
template <class T>
__global__ __launch_bounds__(kMostDownWarps* kWarp, 2) void project_down(const __grid_constant__ FewTokens layer,
                                                                         int stages) {
  __shared__ Batches batches;
  __shared__ float weights[FewTokens::kMostSlots], rows[FewTokens::kMostSlots][kStrip];
  static_assert(sizeof(batches) + sizeof(weights) + sizeof(rows) <= kStaticBytes, "more than the host leaves room for");
  const Combine& combine = layer.combine;
  const Plan& plan = layer.sort.plan;
  const int first = blockIdx.x * kStrip;
  for (int slot = threadIdx.x; slot < plan.slots(); slot += blockDim.x)
    weights[slot] = combine.weights.get<float>(slot);
  batches.find(layer.sort);

  const auto keep = [&](int slot, float top, float bottom) {
    rows[slot][lane_index() / 4] = top;
    rows[slot][lane_index() / 4 + kStrip / 2] = bottom;
  };
  StripProduct<T>(layer.down, {first, 1, kStrip / 2}, batches, plan.tokens, false, stages)
      .run(batches.dealt(plan.slots()), [] { await_inputs(); }, keep);
  __syncthreads();

  for (int i = threadIdx.x; i < plan.tokens * kStrip; i += blockDim.x) {
    const int token = i / kStrip, column = i % kStrip, index = token * combine.width + first + column;
    float sum = combine.shared ? combine.shared.get<float>(index) * combine.shared_weight : 0;
    for (int slot = token * plan.top_k; slot < (token + 1) * plan.top_k; ++slot) {
      if (batches.bin[slot] < plan.experts) sum += weights[slot] * rows[slot][column];
    }
    combine.out.set(index, sum);
  }
}

// Makes the rings as deep as lets all `busy_ctas` be resident at once.
void launch_strips(Context& context, void (*kernel)(FewTokens, int), const FewTokens& layer, dim3 grid, int warps,
                   int busy_ctas) {
  const Gpu& gpu = context.gpu();
  const int bytes = warps * stage_bytes(layer.sort.plan.tokens);
  const int room = gpu.shared_bytes / ceil_div(busy_ctas, gpu.multiprocessors) - kStaticBytes;
  const int stages = std::clamp(room / bytes, kFewestStages, kMostStages);
  launch(context, {grid, dim3(warps * kWarp), stages * bytes}, kernel, layer, stages);
}

}  // namespace
}  // namespace few_tokens

void FewTokens::run_on_floats(Context& context) const {
  using namespace few_tokens;
  const int slots = sort.plan.slots(), most_batches = std::min(slots, sort.plan.experts);
  const int up_ctas = ceil_div(hidden.units / units_in_strip(hidden), kUpWarps), down_ctas = down.columns / kStrip;
  const int rings = (context.gpu().shared_bytes - kStaticBytes) / (kFewestStages * stage_bytes(sort.plan.tokens));
  const int down_warps = std::min({most_batches, kMostDownWarps, rings});
  with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    launch_strips(context, project_up<T>, *this, dim3(up_ctas, slots + 1), kUpWarps, up_ctas * most_batches);
    launch_strips(context, project_down<T>, *this, dim3(down_ctas), down_warps, down_ctas);
  });
}

}  // namespace moefuse::cuda
