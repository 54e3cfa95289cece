// Loops over rows and groups.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/pack.h"

namespace moefuse::cpu {

// Calls body(i) for each i below `count` on PyTorch's threads. `width` is the number of elements that a call handles.
template <class Body>
void in_parallel(int64_t count, int64_t width, const Body& body) {
  constexpr int64_t kElementsWorthAThread = 16384;
  const int64_t grain = kElementsWorthAThread / std::max<int64_t>(width, 1) + 1;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

inline std::vector<Range> checked_ranges(Indices ends, int groups, int extent) {
  std::vector<Range> ranges;
  int begin = 0;
  for (int group = 0; group < groups; ++group) {
    const int64_t end = ends[group];
    if (end < begin || end > extent) {
      throw std::invalid_argument("offs must rise from 0 to at most " + std::to_string(extent) + ", but offs[" +
                                  std::to_string(group) + "] is " + std::to_string(end) + ", after " +
                                  std::to_string(begin));
    }
    ranges.push_back({begin, static_cast<int>(end)});
    begin = ranges.back().end;
  }
  return ranges;
}

}  // namespace moefuse::cpu
