// The kernels that decode packed weights as they multiply, and when each is the fastest way.
#include <algorithm>

#include "common/overrides.h"
#include "cuda/launch.cuh"
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm.h"

namespace moefuse::cuda {
namespace {

enum Decoder { kScratch, kHopper, kThin };  // as `Overrides::decoder` numbers them

// In rows for each expert. A kernel decodes a weight again for each tile of rows, which scratch does once.
constexpr int kMostThinRows = 64, kMostThinRowsOnHopper = 8;

// Scratch takes memory's time, and the Hopper GEMM the multiprocessors'. This is 650 on an H100, and 450 on an H200.
[[maybe_unused]] int most_hopper_rows(const Gpu& gpu) {
  return 1.65e13 * gpu.multiprocessors / std::max(gpu.memory_bytes_per_second, 1e12);
}

}  // namespace

bool try_run(Context& context, const PackedProduct& packed, const AnyEpilogue& epilogue) {
  const Product& product = packed.product;
  if (product.is_empty()) return true;
  if (size_of(product.dtype) != 2) return false;
  const auto is_best = [&](Decoder decoder, int most_rows) {
    const int forced = overrides().decoder;
    return forced >= 0 ? forced == decoder : product.rows <= int64_t{product.groups} * most_rows;
  };
  bool on_hopper = false;
// A library around a user's activation does without, since it is built while the user waits.
#if defined(MOEFUSE_WITH_SM90) && !defined(MOEFUSE_ACTIVATION)
  on_hopper = context.gpu().is_tuned() && takes_whole_chunks(epilogue) && sm90::can_load(packed);
  if (on_hopper && is_best(kHopper, most_hopper_rows(context.gpu())) &&
      !(is_best(kThin, kMostThinRowsOnHopper) && portable::can_load(packed, epilogue))) {
    with_half_type(product.dtype, [&](auto type) { sm90::multiply<decltype(type)>(context, packed, epilogue); });
    return true;
  }
#endif
  if (!is_best(kThin, on_hopper ? kMostThinRowsOnHopper : kMostThinRows) || !portable::can_load(packed, epilogue))
    return false;
  portable::multiply(context, packed, epilogue);
  return true;
}

}  // namespace moefuse::cuda
