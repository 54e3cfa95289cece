// Process-wide overrides of the kernel choice, by which tests reach every variant.
#pragma once

#include <atomic>

#define MOEFUSE_EXPORT __attribute__((visibility("default")))

namespace moefuse {

// What MOEFUSE_PORTABLE was when this was first asked: anything but 0, or "geforce".
MOEFUSE_EXPORT bool portable_by_default();
MOEFUSE_EXPORT bool geforce_by_default();

struct Overrides {
  std::atomic<bool> portable{portable_by_default()};
  std::atomic<bool> geforce{geforce_by_default()};  // no more shared memory than such a card has
  std::atomic<int> slabs{0};                        // tile width; 0 chooses
  std::atomic<int> tickets{-1};    // 1: tiles go to whoever is free; 0: in a fixed rotation; -1 chooses
  std::atomic<int> window{0};      // the most experts whose weights are decoded or cast at a time; 0 chooses
  std::atomic<int> decoder{-1};    // packed weights go to 0: scratch; 1: the Hopper GEMM; 2: the thin GEMM; -1 chooses
  std::atomic<int> fp8_wgrad{-1};  // 1: wgrad in FP8; 0: in 16 bits; -1 chooses
  std::atomic<int> torch_products{-1};  // 1: the layer's large products are PyTorch's; 0: they are not; -1 chooses
  std::atomic<int> band{-1};  // strips that a block-sparse product streams x past; 0: no streaming; -1 chooses
};

MOEFUSE_EXPORT Overrides& overrides();

}  // namespace moefuse
