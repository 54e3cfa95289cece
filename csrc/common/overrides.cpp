#include "common/overrides.h"

namespace moefuse {

Overrides& overrides() {
  static Overrides instance;
  return instance;
}

}  // namespace moefuse
