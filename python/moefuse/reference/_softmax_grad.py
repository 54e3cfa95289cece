"""The softmax gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse.layouts import from_nz

from ._types import widened


def softmax_grad(grad: Tensor, y: Tensor) -> Tensor:
    """See `moefuse.softmax_grad`."""
    wide_grad, wide_y = widened(grad), widened(y)
    return ((wide_grad - softmax_grad_front(wide_grad, wide_y)) * wide_y).to(y.dtype)


def softmax_grad_front(
    grad: Tensor, y: Tensor, *, broadcast: bool = False, layout: str = "nd", valid_shape: Sequence[int] | None = None
) -> Tensor:
    """See `moefuse.softmax_grad_front`."""
    if layout == "nz":
        grad, y = (from_nz(t, (16 * t.shape[-3], 16 * t.shape[-4])) for t in (grad, y))
    if valid_shape is not None:
        rows, columns = valid_shape
        padding = (0, 0, 0, torch.atleast_2d(y).shape[-2] - rows)
        grad, y = (
            F.pad(torch.atleast_2d(t)[..., :rows, :columns], padding).view(*t.shape[:-1], columns) for t in (grad, y)
        )
    front = (widened(grad) * widened(y)).sum(-1, keepdim=True).to(y.dtype)
    return front.repeat_interleave(32 // y.dtype.itemsize, -1) if broadcast else front
