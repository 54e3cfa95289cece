// Products with a block-sparse weight, and the gradients of the weight and its gates.
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "ops/device.h"
#include "ops/library.h"
#include "ops/overlap.h"
#include "ops/sparse/block_layout.h"

namespace moefuse::ops {
namespace {

using Tensors = std::vector<Tensor>;

// What a layout without blocks gives. The kernels would have nothing to point at.
Tensor fill_with_bias(Tensor y, const OptionalTensor& bias, int64_t feature_axis) {
  if (!bias) return torch::stable::zero_(y);
  return torch::stable::copy_(y, feature_axis == 0 ? torch::stable::unsqueeze(*bias, 1) : *bias);
}

Tensor block_sparse_matmul(Tensor x, Tensor w, OptionalTensor gate, OptionalTensor bias, Tensor tables, Sizes sizes,
                           int64_t feature_axis, bool transposed) {
  const Argument anchor("x", x);
  anchor.is_computable();
  const ScalarType type = x.scalar_type();
  const BlockLayout layout(tables, sizes, anchor);
  const FeatureAxis axis(feature_axis);
  const int samples = axis.check("x", x, transposed ? layout.out_features() : layout.in_features());
  const int64_t width = transposed ? layout.in_features() : layout.out_features();
  layout.check_blocks(Argument("w", w).has_type(type, " like x"));
  layout.check_gate(gate);
  if (bias) Argument("bias", *bias).has_type(type, " like x").has_shape({width}, "[K]").is_with(anchor);

  Device device(x);
  Tensor y = empty(x, axis.with_features(x, width), type);
  if (samples == 0 || layout.blocks() == 0) return fill_with_bias(y, bias, feature_axis);

  const Tensor input = readable_matrix(x), output = writable_matrix(y);
  w = as_dense(w);
  gate = as_dense(gate, real_type(type));
  bias = as_dense(bias);
  device.run(SparseProduct{dtype_of(type), layout.plan(), transposed, samples, axis.features(input),
                           axis.features(output), w.data_ptr(), data_of(gate), data_of(bias)});
  // To return padded rows would make torch.compile start again for some batch sizes.
  if (output.data_ptr() != y.data_ptr()) torch::stable::copy_(y, output);
  return y;
}

// The inputs and output gradients of a layer's time steps, checked.
class TimeSteps {
 public:
  TimeSteps(Tensors xs, Tensors grads, const BlockLayout& layout, int64_t feature_axis, const Argument& anchor)
      : xs_(std::move(xs)), grads_(std::move(grads)), axis_(feature_axis) {
    MOEFUSE_REQUIRE(xs_.size() == grads_.size(), "grads must have a tensor for each of the ", xs_.size(),
                    " in xs, but has ", grads_.size());
    for (size_t i = 0; i < xs_.size(); ++i) {
      const std::string index = "[" + std::to_string(i) + "]", x = "xs" + index, grad = "grads" + index;
      Argument(x.c_str(), xs_[i]).is_computable().has_type(xs_[0].scalar_type(), " like xs[0]").is_with(anchor);
      samples_.push_back(axis_.check(x.c_str(), xs_[i], layout.in_features()));
      Argument(grad.c_str(), grads_[i])
          .has_type(xs_[0].scalar_type(), " like xs[0]")
          .has_shape(axis_.with_features(xs_[i], layout.out_features()), "of its step's output")
          .is_with(anchor);
    }
  }

  void check_apart_from(const Tensor& out) const {
    for (const Tensor& x : xs_) check_apart("out", out, "xs", x);
    for (const Tensor& grad : grads_) check_apart("out", out, "grads", grad);
  }

  // Those that have samples. They point into this object's tensors.
  std::vector<SparseWeightGrad::TimeStep> readable() {
    std::vector<SparseWeightGrad::TimeStep> steps;
    for (size_t i = 0; i < xs_.size(); ++i) {
      if (samples_[i] == 0) continue;
      xs_[i] = readable_matrix(xs_[i]);
      grads_[i] = readable_matrix(grads_[i]);
      steps.push_back({axis_.features(xs_[i]), axis_.features(grads_[i]), samples_[i]});
    }
    return steps;
  }

 private:
  Tensors xs_, grads_;
  FeatureAxis axis_;
  std::vector<int> samples_;
};

struct Gradients {
  double alpha, beta;
  OptionalTensor out, w = {}, gate_grad = {};
};

void run(Device& device, ScalarType type, const BlockLayout& layout, TimeSteps& time_steps,
         const OptionalTensor& any_gate, const Gradients& gradients) {
  if (layout.blocks() == 0) return;
  const auto steps = time_steps.readable();
  const OptionalTensor gate = as_dense(any_gate, real_type(type)), w = as_dense(gradients.w);
  device.run(SparseWeightGrad{dtype_of(type), layout.plan(), steps.data(), static_cast<int>(steps.size()),
                              data_of(gate), gradients.alpha, gradients.beta, floats(gradients.out), data_of(w),
                              data_of(gradients.gate_grad)});
}

// The weight's gradient if `needs_w`, and the gates' if `w` is given. One that is not asked for is empty.
std::tuple<Tensor, Tensor> block_sparse_grads(Tensors xs, Tensors grads, OptionalTensor w, OptionalTensor gate,
                                              Tensor tables, Sizes sizes, int64_t feature_axis, double alpha,
                                              bool needs_w) {
  MOEFUSE_REQUIRE(!xs.empty(), "xs must have at least one tensor unless out is given, but is empty");
  const Tensor first = xs[0];
  const Argument anchor("xs[0]", first);
  const ScalarType type = first.scalar_type();
  const BlockLayout layout(tables, sizes, anchor);
  TimeSteps steps(std::move(xs), std::move(grads), layout, feature_axis, anchor);
  layout.check_gate(gate);
  if (w) layout.check_blocks(Argument("w", *w).has_type(type, " like xs[0]"));

  Device device(first);
  const Tensor w_grad = empty(first, needs_w ? layout.w_sizes() : Sizes{0}, type);
  const Tensor gate_grad = empty(first, {w ? layout.blocks() : 0}, real_type(type));
  const auto only_if = [](bool wanted, const Tensor& tensor) { return wanted ? OptionalTensor(tensor) : std::nullopt; };
  if (needs_w || w)
    run(device, type, layout, steps, gate, {alpha, 0, only_if(needs_w, w_grad), w, only_if(w.has_value(), gate_grad)});
  return {w_grad, gate_grad};
}

void block_sparse_weight_grad_into(Tensor out, Tensors xs, Tensors grads, OptionalTensor gate, Tensor tables,
                                   Sizes sizes, int64_t feature_axis, double alpha, double beta) {
  const Argument anchor("out", out);
  anchor.is_computable();
  const ScalarType type = (xs.empty() ? out : xs[0]).scalar_type();
  const BlockLayout layout(tables, sizes, anchor);
  TimeSteps steps(std::move(xs), std::move(grads), layout, feature_axis, anchor);
  layout.check_gate(gate);
  layout.check_blocks(anchor);
  if (out.scalar_type() != real_type(type))
    anchor.has_type(type, size_of(dtype_of(type)) == 2 ? " like xs, or float32" : " like xs");
  check_no_self_overlap("out", out);
  steps.check_apart_from(out);
  check_apart("out", out, "gate", gate);
  check_apart("out", out, "tables", tables);

  Device device(out);
  const Tensor dense = as_dense(out);
  run(device, type, layout, steps, gate, {alpha, beta, dense});
  if (dense.data_ptr() != out.data_ptr()) torch::stable::copy_(out, dense);
}

}  // namespace

MOEFUSE_SCHEMAS(library) {
  library.def(
      "_block_sparse_matmul(Tensor x, Tensor w, Tensor? gate, Tensor? bias, Tensor tables, SymInt[] sizes, "
      "int feature_axis, bool transposed) -> Tensor");
  library.def(
      "_block_sparse_grads(Tensor[] xs, Tensor[] grads, Tensor? w, Tensor? gate, Tensor tables, SymInt[] sizes, "
      "int feature_axis, float alpha, bool needs_w) -> (Tensor, Tensor)");
  library.def(
      "_block_sparse_weight_grad_(Tensor(a!) out, Tensor[] xs, Tensor[] grads, Tensor? gate, Tensor tables, "
      "SymInt[] sizes, int feature_axis, float alpha, float beta) -> ()");
}

MOEFUSE_KERNELS(library) {
  library.impl("_block_sparse_matmul", TORCH_BOX(&block_sparse_matmul));
  library.impl("_block_sparse_grads", TORCH_BOX(&block_sparse_grads));
  library.impl("_block_sparse_weight_grad_", TORCH_BOX(&block_sparse_weight_grad_into));
}

}  // namespace moefuse::ops
