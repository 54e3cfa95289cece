#include "common/overrides.h"

#include <cstdlib>
#include <string_view>

namespace moefuse {

bool portable_by_default() {
  static const bool is_set = [] {
    const char* value = std::getenv("MOEFUSE_PORTABLE");
    return value && *value && std::string_view(value) != "0";
  }();
  return is_set;
}

Overrides& overrides() {
  static Overrides instance;
  return instance;
}

}  // namespace moefuse
