// Process-wide overrides of the kernel choice, by which tests reach every variant.
#pragma once

#include <atomic>

#define MOEFUSE_EXPORT __attribute__((visibility("default")))

namespace moefuse {

// Whether MOEFUSE_PORTABLE was set, and not to 0, when this was first asked.
MOEFUSE_EXPORT bool portable_by_default();

struct Overrides {
  std::atomic<bool> portable{portable_by_default()};
  std::atomic<int> slabs{0};     // tile width; 0 chooses
  std::atomic<int> tickets{-1};  // 1: tiles go to whoever is free; 0: in a fixed rotation; -1 chooses
  std::atomic<int> band{-1};     // strips that a block-sparse product streams x past; 0: no streaming; -1 chooses
};

MOEFUSE_EXPORT Overrides& overrides();

}  // namespace moefuse
