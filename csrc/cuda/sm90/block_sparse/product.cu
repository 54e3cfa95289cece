// The host's decisions for a block-sparse product: whether it runs here, the tiles' width, and their order.
#include <cmath>

#include "common/overrides.h"
#include "cuda/sm90/block_sparse/features.cuh"
#include "cuda/sm90/block_sparse/kernels.h"
#include "cuda/sm90/block_sparse/product.cuh"

namespace moefuse::cuda::sm90::block_sparse {
namespace {

constexpr int64_t kBandBytes = 8 << 20;  // of x

// With few samples a strip's steps, one after the other, take longer than the general kernel needs for all the work.
// Times are in steps, for blocks that lie at random.
bool is_worthwhile(const SparseProduct& product, int multiprocessors) {
  constexpr double kLaunch = 10, kGeneralRate = 115'000;  // its multiplications in that time, on each multiprocessor
  const BlockLines& lines = product.lines();
  const int size = product.plan.size;
  const double density = product.plan.blocks / (1.0 * lines.count * lines.length);
  const double steps = (1 - std::pow(1 - density, kTileRows / size)) * lines.length * size / kSlab;
  const double turns = std::max(1.0 * lines.count * size / kTileRows * kClusterSize / multiprocessors, 1.0);
  return 1.0 * product.plan.blocks * size * size * product.samples / (kGeneralRate * multiprocessors) >
         kLaunch + turns * steps;
}

// Wide tiles read w half as often. Narrow ones are better only where wide ones would leave multiprocessors idle.
int choose_slabs(int strips, int samples, int multiprocessors) {
  if (const int forced = overrides().slabs) return forced;
  const int narrow_pairs = ceil_div(samples, kClusterSize * kMaxSlabs / 2 * kSlab);
  const bool has_room = narrow_pairs == 1 || int64_t{strips} * narrow_pairs <= multiprocessors / kClusterSize;
  return has_room ? kMaxSlabs / 2 : kMaxSlabs;
}

CUtensorMap map_of_blocks(const void* w, const BlockPlan& plan) {
  const int64_t size = plan.size;
  return tensor_map<3>(w, kElementBytes, {size, size, plan.blocks}, {size * kElementBytes, size * size * kElementBytes},
                       {kSlab, kSlab}, true);
}

}  // namespace

bool try_run(Context& context, const SparseProduct& product) {
  const BlockPlan& plan = product.plan;
  const Features& y = product.y;
  if (size_of(product.dtype) != kElementBytes || plan.size < kSlab || plan.blocks == 0) return false;
  const int multiprocessors = context.gpu().multiprocessors;
  if (!overrides().slabs && !is_worthwhile(product, multiprocessors)) return false;
  if (std::max(y.sample_stride, y.feature_stride) >= kShiftableStride) {
    context.note_slow_path("a row of its result has 4,194,304 elements or more");
    return false;
  }

  const int inputs = product.lines().length * plan.size;
  ProductParams params{};
  params.strips = list_strips(context, product);
  params.x = map_of(product.x, product.samples, inputs);
  params.w = map_of_blocks(product.gate ? params.strips.gated : product.w, plan);
  params.features = product.lines().count * plan.size;
  params.y = {
      {{const_cast<void*>(y.data), product.dtype}, 0, int(y.feature_stride), int(y.sample_stride), product.samples}};
  params.bias = product.bias;
  params.size = plan.size;
  params.samples = product.samples;
  params.slabs = choose_slabs(params.strips.count, product.samples, multiprocessors);
  const int pair_samples = kClusterSize * params.slabs * kSlab;
  params.pairs = ceil_div(product.samples, pair_samples);
  params.band = std::clamp<int64_t>(kBandBytes / kElementBytes / inputs / pair_samples, 1, params.pairs);

  const dim3 grid(kClusterSize * std::min(params.strips.count * params.pairs, multiprocessors / kClusterSize));
  with_half_type(product.dtype, [&](auto type) {
    with_major(product.transposed, [&](auto w) {
      with_major(product.x.lies_by_samples(), [&](auto x) {
        launch(context, {grid, kThreads, sizeof(ProductShared)},
               sparse_product<decltype(type), decltype(w)::value, decltype(x)::value>, params);
      });
    });
  });
  return true;
}

}  // namespace moefuse::cuda::sm90::block_sparse
