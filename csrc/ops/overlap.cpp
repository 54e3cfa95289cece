#include "ops/overlap.h"

#include <algorithm>
#include <utility>

namespace moefuse::ops {
namespace {

uintptr_t begin_of(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data_ptr()); }

uintptr_t end_of(const Tensor& tensor) {
  int64_t span = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) span += (tensor.size(axis) - 1) * tensor.stride(axis);
  return begin_of(tensor) + span * tensor.element_size();
}

}  // namespace

void check_no_self_overlap(const char* name, const Tensor& written) {
  if (written.numel() == 0) return;
  std::vector<std::pair<int64_t, int64_t>> axes(written.dim());
  for (int64_t axis = 0; axis < written.dim(); ++axis) axes[axis] = {written.stride(axis), written.size(axis)};
  std::sort(axes.begin(), axes.end());
  int64_t span = 1;  // of the axes with shorter strides
  for (const auto& [stride, size] : axes) {
    MOEFUSE_REQUIRE(size == 1 || stride >= span, name,
                    " is written in place, so it must not be expanded or overlap itself, but has shape ",
                    describe_shape(written), " and strides ", describe(written.strides().vec()));
    span += (size - 1) * stride;
  }
}

void check_apart(const char* name, const Tensor& written, const char* other_name, const OptionalTensor& other) {
  if (!other || other->numel() == 0 || written.numel() == 0) return;
  MOEFUSE_REQUIRE(end_of(written) <= begin_of(*other) || end_of(*other) <= begin_of(written), name,
                  " is written in place, so it must not overlap ", other_name, " in memory. Clone one of them");
}

}  // namespace moefuse::ops
