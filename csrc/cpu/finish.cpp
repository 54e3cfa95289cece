// The steps around PyTorch's grouped GEMM, but for the epilogue.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {

void run(const CopyEnds& copy) {
  const std::vector<Range> ranges = checked_ranges(copy.ends, copy.groups, copy.rows);
  std::transform(ranges.begin(), ranges.end(), copy.out, [](Range range) { return range.end; });
}

void run(const FillGaps& fill) {
  const Problem& product = fill.product;
  const bool by_rows = product.split == Split::kRows;
  const auto clear = [&](int64_t row, int64_t rows) {
    std::fill_n(advance<BFloat16>(fill.out, row * product.columns.count), rows * product.columns.count, BFloat16{});
  };
  const std::vector<Range> ranges =
      checked_ranges(product.ends, product.groups, by_rows ? product.rows : product.depth);
  if (by_rows) return clear(ranges.back().end, product.rows - ranges.back().end);
  for (int64_t group = 0; group < product.groups; ++group) {
    if (ranges[group].size() == 0) clear(group * product.rows, product.rows);
  }
}

}  // namespace moefuse::cpu
