// The rows of the layer's products: one for each slot, sorted by expert.
#pragma once

#include "ops/device.h"
#include "ops/layer/layer.h"

namespace moefuse::ops {

// Rows in E4M3, with a scale for each row or for each 128 values of it.
struct Fp8Rows {
  Tensor codes, scales;
  bool by_blocks;
};

// A product's left factor. It has a row for each token if it is gathered, and otherwise one for each slot.
struct Input {
  Tensor values;
  Gather gather = {};
  std::optional<Fp8Rows> fp8 = {};  // made when first needed

  int width() const { return values.size(1); }
};

class Rows {
 public:
  // `plan` is filled by the sort, or unused if the rows came sorted.
  Rows(Device& device, const Layer& layer, const Tensor& plan);

  Device& device;
  const Layer& layer;
  std::optional<Plan> plan;
  Order order;
  const bool by_torch;  // whether the large products are PyTorch's

  bool in_order = true;  // as in `PackedProduct`

  // Hints for the next product; see `Product`.
  Forecast forecast = {};
  bool ends_settled = false;

  // Uninitialised, in the products' type.
  Tensor empty(int width) const { return ops::empty(layer.x, {order.rows, width}, layer.type); }

  // A Real for each row, and 0 past the last group: its routing weight, or 1.
  Tensor weights() const { return sort(layer.expert_weights); }
  Tensor ones() const { return sort(std::nullopt); }

  // Rows like those of x, as they are.
  Input of_tokens(const Tensor& tokens) const { return {as_rows(tokens, layer.type), order.tokens}; }

  // A copy with a row for each slot. `SortRows` explains the other two.
  Input sorted(const Input& input, const OptionalTensor& weights = {}, const OptionalTensor& powers = {}) const;

  // Whether a product of that many `columns` in backward gains from such a copy.
  bool is_worth_sorting(const Input& input, int columns) const;

  // input x b -> [rows, columns], each row with its expert's matrix.
  Product times(const Input& input, Operand b, int columns) const;

  // For each expert, left transposed x right -> [experts, left's width, right's width].
  Product over(const Input& left, const Tensor& right) const;

 private:
  Problem start(Split split, Operand a, Gather gather, int columns) const;
  Tensor sort(const OptionalTensor& weights) const;

  Tensor indices_;
};

}  // namespace moefuse::ops
