// The choice of kernel for a block-sparse product.
#include <algorithm>
#include <cmath>

#include "common/overrides.h"
#include "cuda/block_sparse/kernels.h"
#include "cuda/sm90/block_sparse/kernels.h"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

using namespace block_sparse;

Means means_of(const Gpu& gpu) {
  constexpr int kLeastSharedBytes = 99 * 1024;
  if (overrides().portable) return {std::min(gpu.shared_bytes, kLeastSharedBytes), false};
#ifdef MOEFUSE_WITH_SM90
  return {gpu.shared_bytes, gpu.capability == 90};
#else
  return {gpu.shared_bytes, false};
#endif
}

// Rough times of a product whose blocks lie at random, counted in the bytes that a multiprocessor gets from L2
// meanwhile.
class Costs {
 public:
  Costs(const SparseProduct& product, const Gpu& gpu)
      : size_(product.plan.size),
        bytes_(size_of(product.dtype)),
        samples_(product.samples),
        strips_(ceil_div(product.lines().count * size_, kStrip)),
        depth_(product.lines().length * size_),
        multiprocessors_(gpu.multiprocessors),
        density_(product.plan.blocks / (1.0 * product.lines().count * product.lines().length)),
        strip_bytes_(density_ * depth_ * kStrip * bytes_) {}

  double direct() const {
    const double with_x = 1 + 1.0 * kDirectSamples / std::min(size_, kStrip);
    return with_x * strip_bytes_ * strips_ * ceil_div(samples_, kDirectSamples) / multiprocessors_;
  }

  double streaming(int band) const {
    constexpr double kLaunch = 150'000, kTileStart = 50'000;
    constexpr int kSchedulers = 4, kMultiplying = 6;  // A warp takes that much longer to use a weight than to get it.
    const double blocks_at_chunk = std::max(1.0 * band * kStrip / size_, 1.0) * ceil_div(kChunk, size_);
    const double x_bytes = (1 - std::pow(1 - density_, blocks_at_chunk)) * depth_ * streamed_samples(1);
    const double tile =
        std::max(x_bytes + band * strip_bytes_, ceil_div(band, kSchedulers) * kMultiplying * strip_bytes_);
    const int64_t tiles = int64_t{ceil_div(strips_, band)} * ceil_div(samples_, streamed_samples(bytes_));
    const double packing = kLaunch + 2 * strip_bytes_ * ceil_div(strips_, multiprocessors_);
    return packing + ceil_div(tiles, multiprocessors_) * (kTileStart + tile);
  }

 private:
  int size_, bytes_, samples_, strips_, depth_, multiprocessors_;
  double density_, strip_bytes_;
};

// 0 stands for the direct kernel.
int choose_band(const SparseProduct& product, const Gpu& gpu) {
  if (const int forced = overrides().band; forced >= 0) return std::min(forced, kWidestBand);
  const Costs costs(product, gpu);
  int best = 0;
  double least = costs.direct();
  for (int band = 1; band <= kWidestBand; ++band) {
    if (const double cost = costs.streaming(band); cost < least) best = band, least = cost;
  }
  return best;
}

template <class Step>
bool try_wgmma([[maybe_unused]] Context& context, [[maybe_unused]] const Step& step) {
#ifdef MOEFUSE_WITH_SM90
  if (context.gpu().capability == 90 && !overrides().portable && overrides().band < 0)
    return sm90::block_sparse::try_run(context, step);
#endif
  return false;
}

}  // namespace

void run(Context& context, const SparseProduct& product) {
  if (try_wgmma(context, product)) return;
  const Means means = means_of(context.gpu());
  const int band = choose_band(product, context.gpu());
  band == 0 ? multiply_directly(context, product, means) : multiply_streaming(context, product, means, band);
}

void run(Context& context, const SparseWeightGrad& grad) {
  if (!try_wgmma(context, grad)) sum_patches(context, grad, means_of(context.gpu()));
}

}  // namespace moefuse::cuda
