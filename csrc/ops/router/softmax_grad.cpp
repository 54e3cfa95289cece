// The softmax gradient, and the row sums that it subtracts.
#include "ops/device.h"
#include "ops/library.h"
#include "ops/tensors.h"

namespace moefuse::ops {
namespace {

constexpr int kBand = SoftmaxGrad::kBand;
constexpr int kBroadcastBytes = 32;

void check_inputs(const Tensor& grad, const Tensor& y) {
  const Argument anchor("grad", grad);
  anchor.is_computable();
  MOEFUSE_REQUIRE(grad.dim() >= 1, "grad must have shape [..., n], but has ", describe_shape(grad));
  Argument("y", y).has_type(grad.scalar_type(), " like grad").has_shape(sizes_of(grad), "of grad").is_with(anchor);
}

// The shape of the matrices that an input stands for.
Sizes plain_sizes(const Tensor& grad, bool nz) {
  Sizes sizes = sizes_of(grad);
  if (!nz) return sizes;
  const int64_t rank = sizes.size();
  MOEFUSE_REQUIRE(rank >= 4 && sizes[rank - 2] == kBand && sizes[rank - 1] == kBand,
                  "grad must have shape [..., n/16, m/16, 16, 16] in the NZ layout, but has ", describe(sizes));
  const int64_t width = sizes[rank - 4] * kBand, height = sizes[rank - 3] * kBand;
  sizes.resize(rank - 4);
  sizes.insert(sizes.end(), {height, width});
  return sizes;
}

// A step that takes every element for data, and has neither inputs nor outputs yet.
SoftmaxGrad step_for(const Sizes& sizes, bool nz) {
  const int64_t height = sizes.size() > 1 ? sizes[sizes.size() - 2] : 1, width = sizes.back();
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) rows *= sizes[axis];
  return {rows, height, width, height, width, nz, {}, {}};
}

void run_on(const Tensor& any_grad, const Tensor& any_y, SoftmaxGrad step) {
  Device device(any_grad);
  const Tensor grad = as_dense(any_grad), y = as_dense(any_y);
  step.grad = floats(grad);
  step.y = floats(y);
  device.run(step);
}

Tensor softmax_grad_front(Tensor grad, Tensor y, bool broadcast, bool nz, std::optional<int64_t> valid_height,
                          std::optional<int64_t> valid_width, bool rounded) {
  check_inputs(grad, y);
  Sizes sizes = plain_sizes(grad, nz);
  SoftmaxGrad step = step_for(sizes, nz);
  step.valid_height = valid_height.value_or(step.height);
  step.valid_width = valid_width.value_or(step.width);
  MOEFUSE_REQUIRE(within(step.valid_height, step.height + 1) && within(step.valid_width, step.width + 1),
                  "valid_shape must lie within the inputs' ", describe(Sizes{step.height, step.width}), ", but is ",
                  describe(Sizes{step.valid_height, step.valid_width}));

  const ScalarType type = rounded ? grad.scalar_type() : real_type(grad.scalar_type());
  sizes.back() = step.copies = broadcast ? kBroadcastBytes / size_of(dtype_of(type)) : 1;
  const Tensor front = empty(grad, sizes, type);
  step.front = floats(front);
  run_on(grad, y, step);
  return front;
}

Tensor softmax_grad(Tensor grad, Tensor y) {
  check_inputs(grad, y);
  SoftmaxGrad step = step_for(sizes_of(grad), false);
  const Tensor out = empty(grad, sizes_of(grad), grad.scalar_type());
  step.out = floats(out);
  if (out.numel() > 0) run_on(grad, y, step);
  return out;
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_softmax_grad_front(Tensor grad, Tensor y, bool broadcast, bool nz, SymInt? valid_height, SymInt? valid_width, "
      "bool rounded) -> Tensor");
  library.def("_softmax_grad(Tensor grad, Tensor y) -> Tensor");
}

MOEFUSE_KERNELS(library) {
  library.impl("_softmax_grad_front", TORCH_BOX(&softmax_grad_front));
  library.impl("_softmax_grad", TORCH_BOX(&softmax_grad));
}

}  // namespace moefuse::ops
