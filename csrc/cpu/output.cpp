// Starts an output for the Finalize epilogue.
#include "cpu/loops.h"
#include "cpu/steps.h"

namespace moefuse::cpu {

void run(const StartOutput& start) {
  const GroupList& list = start.list;
  for (int group = 0, begin = 0; group < list.groups; begin = start.ends[group++]) {
    const int64_t value = list.values[group], base = list.counts ? begin : 0;
    if (value < begin - base || value > list.rows - base) {
      throw std::invalid_argument(
          std::string("group_list must hold ") + (list.counts ? "counts that sum" : "running totals that rise from 0") +
          " to at most the " + std::to_string(list.rows) + " rows of x, but group_list[" + std::to_string(group) +
          "] is " + std::to_string(value) + ", after " + std::to_string(begin) + " rows");
    }
    start.ends[group] = base + value;
  }
  in_parallel(start.rows, start.width, [&](int64_t row) {
    for (int column = 0; column < start.width; ++column) {
      start.out.dtype == DType::kFloat64 ? start.fill<double, 1>(row, column, 0) : start.fill<float, 1>(row, column, 0);
    }
  });
}

}  // namespace moefuse::cpu
