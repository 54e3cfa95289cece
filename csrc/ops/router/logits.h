// The arguments that the router and its losses share.
#pragma once

#include "common/router.h"
#include "ops/tensors.h"

namespace moefuse::ops {

inline int64_t last_size(const Tensor& tensor) { return tensor.size(tensor.dim() - 1); }

// All sizes but the last: one place for each token.
inline Sizes token_sizes(const Tensor& tensor) {
  Sizes sizes = sizes_of(tensor);
  sizes.pop_back();
  return sizes;
}

inline Sizes slot_sizes(const Tensor& logits, int64_t top_k) {
  Sizes sizes = sizes_of(logits);
  sizes.back() = top_k;
  return sizes;
}

inline Argument checked_logits(const Tensor& logits) {
  const Argument argument("logits", logits);
  argument.is_computable();
  MOEFUSE_REQUIRE(logits.dim() >= 1 && last_size(logits) >= 1,
                  "logits must have shape [..., E] with at least one expert, but has ", describe_shape(logits));
  check_limit("logits", "experts", last_size(logits), kMaxExperts);
  check_limit("logits", "tokens", count_rows(logits), kMaxRows);
  return argument;
}

inline Logits logits_of(const Tensor& dense) {
  return {static_cast<int>(count_rows(dense)), static_cast<int>(last_size(dense)), floats(dense)};
}

template <class T>
T* data_as(const OptionalTensor& tensor) {
  return static_cast<T*>(data_of(tensor));
}

}  // namespace moefuse::ops
