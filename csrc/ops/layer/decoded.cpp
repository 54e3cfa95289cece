#include "ops/layer/decoded.h"

#include "common/overrides.h"

namespace moefuse::ops {
namespace {

// Each window ends in a wave of tiles that leaves multiprocessors idle, so the fewer the better.
constexpr int64_t kScratchBytes = 384 << 20;

}  // namespace

std::vector<Window> windows_within(int64_t budget, int experts, int64_t bytes_each) {
  const int forced = overrides().window;
  const int most = forced ? forced : std::clamp<int64_t>(budget / std::max<int64_t>(bytes_each, 1), 1, kMaxExperts);
  const int count = std::max(ceil_div(experts, most), 1), size = ceil_div(experts, count);
  std::vector<Window> windows = {{0, size}};
  for (int first = size; first < experts; first += size) windows.push_back({first, std::min(size, experts - first)});
  return windows;
}

Operand from_window(Operand operand, Window window, int element_bytes) {
  operand.data = advance<const char>(operand.data, -window.first * operand.group_stride * element_bytes);
  return operand;
}

DecodedWeights::DecodedWeights(const Rows& rows, const Projection& projection)
    : rows_(rows),
      projection_(projection),
      windows_(windows_within(kScratchBytes, rows.order.experts,
                              int64_t{projection.outputs} * projection.inputs * size_of(dtype_of(rows.layer.type)))),
      scratch_(empty(rows.layer.x, {windows_[0].count, projection.outputs, projection.inputs}, rows.layer.type)) {}

const Tensor& DecodedWeights::decode(Window window) {
  Floats out = floats(scratch_);
  for (const Matrices* matrices : {&projection_.w, &projection_.up}) {
    if (!*matrices) continue;
    const PackedMatrices w = matrices->packed();
    rows_.device.run(Decode{w, window, rows_.order.ends, out, scratch_.stride(0), scratch_.stride(1)});
    out.data = advance<char>(out.data, w.rows * scratch_.stride(1) * size_of(out.dtype));
  }
  return scratch_;
}

}  // namespace moefuse::ops
