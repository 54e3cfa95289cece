// The choice of kernel for a block-sparse product.
#include <algorithm>
#include <cmath>

#include "common/overrides.h"
#include "cuda/block_sparse/kernels.h"
#include "cuda/block_sparse/strips.cuh"
#include "cuda/sm90/block_sparse/kernels.h"
#include "cuda/steps.h"

namespace moefuse::cuda {
namespace {

using namespace block_sparse;

// Rough times in microseconds, if the blocks lie at random. The constants are an H100's; only their ratios matter.
class Costs {
 public:
  Costs(const SparseProduct& product, const Gpu& gpu)
      : size_(product.plan.size),
        bytes_(size_of(product.dtype)),
        samples_(product.samples),
        width_(product.lines().count * size_),
        depth_(product.lines().length * size_),
        multiprocessors_(gpu.multiprocessors),
        by_samples_(product.x.lies_by_samples()),
        density_(product.plan.blocks / (1.0 * product.lines().count * product.lines().length)) {}

  double direct() const {
    constexpr double kLaunch = 3, kCta = 0.15, kShortestRead = 48;  // Shorter ones take as long.
    const int width = std::min(size_, kStrip);
    const double x_waste = by_samples_ ? std::max(kShortestRead / (width * bytes_), 1.0) : 1;
    const double bytes = density_ * depth_ * (width + kDirectSamples * x_waste) * bytes_;
    const double ctas = 1.0 * (width_ / width) * ceil_div(samples_, kDirectSamples);
    return kLaunch + ctas / multiprocessors_ * (kCta + bytes / (bytes_ == 2 ? 58'000 : 40'000));
  }

  double streaming(int band) const {
    constexpr double kLaunches = 7, kTile = 1.5, kByteRate = 75'000;
    const StepShape step(size_, bytes_);
    const int strips = ceil_div(width_, kStrip);
    const double steps = density_ * depth_ / step.depth * step.lines(), w_bytes = density_ * depth_ * kStrip * bytes_;
    const double blocks_at_chunk = std::max(1.0 * band * kStrip / size_, 1.0) * ceil_div(kChunk, size_);
    const double x_bytes = (1 - std::pow(1 - density_, blocks_at_chunk)) * depth_ * streamed_samples(1);
    const double tile = kTile + steps * (bytes_ == 2 ? 0.1 : 0.3) + (x_bytes + band * w_bytes) / kByteRate;
    const int64_t tiles = int64_t{ceil_div(strips, band)} * ceil_div(samples_, streamed_samples(bytes_));
    const double packing = 4 * w_bytes / kByteRate * ceil_div(strips, multiprocessors_);
    return kLaunches + packing + ceil_div(tiles, multiprocessors_) * tile;
  }

 private:
  int size_, bytes_, samples_, width_, depth_, multiprocessors_;
  bool by_samples_;
  double density_;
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
  if (context.gpu().is_tuned() && overrides().band < 0) return sm90::block_sparse::try_run(context, step);
#endif
  return false;
}

}  // namespace

void run(Context& context, const SparseProduct& product) {
  if (try_wgmma(context, product)) return;
  const int band = choose_band(product, context.gpu());
  band == 0 ? multiply_directly(context, product) : multiply_streaming(context, product, band);
}

void run(Context& context, const SparseWeightGrad& grad) {
  if (!try_wgmma(context, grad)) sum_patches(context, grad);
}

}  // namespace moefuse::cuda
