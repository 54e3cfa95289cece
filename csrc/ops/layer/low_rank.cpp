#include "ops/layer/low_rank.h"

#include "ops/layer/wgrad.h"

namespace moefuse::ops {

ThinProducts::Results ThinProducts::run(bool wants_thin, const OptionalTensor& partner,
                                        const OptionalTensor& row_weights) const {
  const ScalarType type = rows_.layer.type;
  const int rank_axis = is_a_ ? 1 : 2, rank = matrix_ ? matrix_->size(rank_axis) : 0;
  Results results;
  if (wants_thin) results.thin = rows_.empty(rank);
  if (!partner && (!wants_thin || rank == 0)) return results;

  const OptionalTensor dense_partner = as_dense(partner, type);
  if (partner) results.gradient = GradientTarget(*matrix_, type).result();
  const auto factor = [&](const OptionalTensor& stack) {
    return stack ? Factor{floats(stack), stack->stride(0), stack->stride(rank_axis), stack->stride(3 - rank_axis)}
                 : Factor{};
  };
  Order order = rows_.order;
  order.tokens = wide_.gather;
  if (rows_.device.try_run(LowRank{dtype_of(type), order, wide_.width(), rank, keeping_rows(wide_.values),
                                   factor(matrix_), data_of(results.thin), factor(results.gradient),
                                   data_of(dense_partner), static_cast<const float*>(data_of(row_weights))}))
    return results;

  // High ranks fill enough of a GEMM's tiles.
  if (wants_thin) {
    const Tensor matrix = as_matrices(*matrix_, type);
    Product product = rows_.times(wide_, is_a_ ? keeping_rows(matrix) : keeping_columns(matrix), rank);
    product.zero_rest = true;
    rows_.device.run(product, Store::dense(floats(results.thin), product));
  }
  if (partner) {
    const Tensor slots = row_weights ? rows_.sorted({*dense_partner}, row_weights).values : *dense_partner;
    results.gradient = Wgrad(rows_, wide_, slots).into(*matrix_, {}, is_a_);
  }
  return results;
}

}  // namespace moefuse::ops
