#include "common/overrides.h"

#include <cstdlib>
#include <string>

namespace moefuse {
namespace {

const std::string& setting() {
  static const std::string text = std::getenv("MOEFUSE_PORTABLE") ?: "";
  return text;
}

}  // namespace

bool portable_by_default() { return !setting().empty() && setting() != "0"; }
bool geforce_by_default() { return setting() == "geforce"; }

Overrides& overrides() {
  static Overrides instance;
  return instance;
}

}  // namespace moefuse
