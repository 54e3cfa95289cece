"""Block-sparse products, through the dense weight."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._sparse.layout import BlockSparseLayout

from ._types import product_type, widened


def block_sparse_matmul(
    x: Tensor,
    w: Tensor,
    layout: BlockSparseLayout,
    gate: Tensor | None = None,
    feature_axis: int = -1,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """The definition of `moefuse.block_sparse_matmul`, for finite x."""
    dense = layout.to_dense(_gated(w, gate).to(w.dtype))
    return F.linear(x.T, dense.T, bias).T if feature_axis == 0 else F.linear(x, dense.T, bias)


def block_sparse_weight_grad(
    xs: Sequence[Tensor] | Tensor,
    grads: Sequence[Tensor] | Tensor,
    layout: BlockSparseLayout,
    gate: Tensor | None = None,
    *,
    feature_axis: int = -1,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """The definition of `moefuse.block_sparse_weight_grad`."""
    xs, grads = ([steps] if isinstance(steps, Tensor) else steps for steps in (xs, grads))
    like = xs[0].new_empty(0, dtype=product_type(xs[0])) if out is None else out

    def rows(step: Tensor) -> Tensor:
        step = widened(step.to(product_type(step)))
        return step.T if feature_axis == 0 else torch.atleast_2d(step).flatten(0, -2)

    dense = widened(like.new_zeros(layout.shape))
    for x, grad in zip(map(rows, xs), map(rows, grads), strict=True):
        with torch.autocast(x.device.type, enabled=False):
            dense = dense + x.T @ grad
    total = alpha * _gated(layout.from_dense(dense), gate)
    return total.to(like.dtype) if out is None else out.copy_(total + beta * widened(out) if beta else total)


def _gated(blocks: Tensor, gate: Tensor | None) -> Tensor:
    """A closed gate gives zeros whatever its block holds."""
    if gate is None:
        return blocks
    gate = gate[:, None, None]
    return gate * blocks.masked_fill((gate == 0) & ~blocks.isfinite(), 0)
