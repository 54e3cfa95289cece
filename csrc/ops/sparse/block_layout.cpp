#include "ops/sparse/block_layout.h"

#include <torch/csrc/stable/ops.h>

namespace moefuse::ops {
namespace {

constexpr int kAlignment = 16;

BlockGrid grid_of(const Sizes& sizes) {
  MOEFUSE_REQUIRE(sizes.size() == 4, "sizes must be [C, K, blocks, block_size], but is ", describe(sizes));
  return BlockGrid::of(sizes[3], sizes[0], sizes[1], sizes[2]);
}

int row_multiple(const Tensor& tensor) { return tensor.is_cuda() ? kAlignment / tensor.element_size() : 1; }

Tensor as_matrix(const Tensor& tensor) {
  const int64_t rank = tensor.dim();
  return rank == 2 ? tensor : torch::stable::reshape(tensor, {count_rows(tensor), tensor.size(rank - 1)});
}

bool suits_steps(const Tensor& matrix) {
  const int64_t line = matrix.stride(0);
  return matrix.stride(1) == 1 && line >= matrix.size(1) && line <= kMaxWidth && line % row_multiple(matrix) == 0 &&
         (matrix.is_cpu() || reinterpret_cast<uintptr_t>(matrix.data_ptr()) % kAlignment == 0);
}

// The last row has its padding too.
Tensor padded_like(const Tensor& matrix) {
  const int64_t width = matrix.size(1);
  Tensor padded = empty(matrix, {matrix.size(0), round_up(width, row_multiple(matrix))}, matrix.scalar_type());
  return torch::stable::narrow(padded, 1, 0, width);
}

}  // namespace

BlockLayout::BlockLayout(const Tensor& tables, const Sizes& sizes, const Argument& anchor)
    : grid_(grid_of(sizes)), patches_(grid_.patches_in(tables.numel())), anchor_(anchor), tables_(tables) {
  Argument("tables", tables)
      .has_type(ScalarType::Int, "")
      .has_shape({grid_.table_words(patches_)}, "of a layout with these sizes")
      .is_with(anchor);
  tables_ = as_dense(tables);
}

void BlockLayout::check_blocks(const Argument& blocks) const {
  blocks.has_shape(w_sizes(), "[blocks, b, b]").is_with(anchor_);
}

void BlockLayout::check_gate(const OptionalTensor& gate) const {
  if (!gate) return;
  const Argument argument("gate", *gate);
  if (!gate->is_cpu() || gate->scalar_type() != ScalarType::Double) argument.has_type(ScalarType::Float, "");
  argument.has_shape({blocks()}, "[blocks]").is_with(anchor_);
}

FeatureAxis::FeatureAxis(int64_t axis) : is_last_(axis == -1) {
  MOEFUSE_REQUIRE(axis == -1 || axis == 0, "feature_axis must be -1 or 0, but is ", axis);
}

int FeatureAxis::check(const char* name, const Tensor& activations, int64_t features) const {
  const int64_t rank = activations.dim();
  const bool fits =
      is_last_ ? rank >= 1 && activations.size(rank - 1) == features : rank == 2 && activations.size(0) == features;
  MOEFUSE_REQUIRE(fits, name, " must have shape ", is_last_ ? "[..., " : "[", features, is_last_ ? "]" : ", n]",
                  " for this layout, but has ", describe_shape(activations));
  const int64_t samples = is_last_ ? count_rows(activations) : activations.size(1);
  check_limit(name, "samples", samples, kMaxWidth);
  return samples;
}

Sizes FeatureAxis::with_features(const Tensor& activations, int64_t features) const {
  Sizes sizes = sizes_of(activations);
  (is_last_ ? sizes.back() : sizes.front()) = features;
  return sizes;
}

Features FeatureAxis::features(const Tensor& matrix) const {
  return is_last_ ? Features{matrix.data_ptr(), matrix.stride(0), 1} : Features{matrix.data_ptr(), 1, matrix.stride(0)};
}

Tensor writable_matrix(const Tensor& activations) {
  const Tensor matrix = as_matrix(activations);
  return suits_steps(matrix) ? matrix : padded_like(matrix);
}

Tensor readable_matrix(const Tensor& activations) {
  Tensor matrix = as_matrix(activations);
  if (suits_steps(matrix)) return matrix;
  Tensor copy = padded_like(matrix);
  return torch::stable::copy_(copy, matrix);
}

}  // namespace moefuse::ops
