"""The softmax gradient: the public functions, and the autograd and fake kernels of their primitives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse._library import Primitive, publish, require_one_device, require_tensors
from moefuse.layouts import to_nz

_softmax_grad = Primitive("_softmax_grad")
_softmax_grad_front = Primitive("_softmax_grad_front")


def softmax_grad(grad: Tensor, y: Tensor) -> Tensor:
    """The gradient of a softmax's input, from its output y and that output's gradient, both [..., n].

    (grad − front) · y, where front = Σ grad · y over the last axis is not rounded.
    """
    require_tensors(grad=grad, y=y)
    out: Tensor = _softmax_grad(grad, y)
    return out


def softmax_grad_front(
    grad: Tensor, y: Tensor, *, broadcast: bool = False, layout: str = "nd", valid_shape: Sequence[int] | None = None
) -> Tensor:
    """Σ grad · y over the last axis, summed in fp32 and rounded once to the inputs' type.

    Args:
        grad, y: [..., m, n], or with `layout="nz"` [..., n/16, m/16, 16, 16], as `moefuse.layouts.to_nz` gives.
        broadcast: repeats each sum to fill 32 bytes.
        layout: "nd" or "nz".
        valid_shape: how many rows and columns of each matrix are data. The rest may hold anything; its rows give 0.

    Returns:
        [..., m, 1]; with `broadcast`, [..., m, 16] for 16-bit types and [..., m, 8] for fp32.
    """
    require_tensors(grad=grad, y=y)
    if layout not in ("nd", "nz"):
        raise ValueError(f"layout must be 'nd' or 'nz', but is {layout!r}")
    if valid_shape is not None and (not isinstance(valid_shape, Sequence) or len(valid_shape) != 2):
        raise ValueError(f"valid_shape must be (rows, columns), but is {valid_shape}")
    front: Tensor = _softmax_grad_front(grad, y, broadcast, layout == "nz", *(valid_shape or (None, None)), True)
    return front


publish(softmax_grad, "(Tensor grad, Tensor y) -> Tensor")
publish(
    softmax_grad_front,
    '(Tensor grad, Tensor y, *, bool broadcast=False, str layout="nd", SymInt[]? valid_shape=None) -> Tensor',
)


def _plain_shape(grad: Tensor, nz: bool) -> tuple[int, ...]:
    if grad.dim() < (4 if nz else 1):
        raise ValueError(f"grad must have at least {'four axes' if nz else 'one axis'}, but has {list(grad.shape)}")
    return (*grad.shape[:-4], 16 * grad.shape[-3], 16 * grad.shape[-4]) if nz else tuple(grad.shape)


@_softmax_grad.register_fake
def _fake_softmax_grad(grad: Tensor, y: Tensor) -> Tensor:
    require_one_device(grad=grad, y=y)
    return grad.new_empty(grad.shape)


@_softmax_grad_front.register_fake
def _fake_front(grad: Tensor, y: Tensor, broadcast: bool, nz: bool, _m: Any, _n: Any, rounded: bool) -> Tensor:
    require_one_device(grad=grad, y=y)
    dtype = grad.dtype if rounded else torch.promote_types(grad.dtype, torch.float32)
    return grad.new_empty((*_plain_shape(grad, nz)[:-1], 32 // dtype.itemsize if broadcast else 1), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, y, *ctx.options = inputs
    ctx.save_for_backward(grad, y)


def _unrounded_front(grad: Tensor, y: Tensor) -> Tensor:
    front: Tensor = _softmax_grad_front(grad, y, False, False, None, None, False)
    return front


def _differentiate_softmax_grad(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    grad, y = ctx.saved_tensors
    needs_grad, needs_y = ctx.needs_input_grad
    d_grad = _softmax_grad(d_out, y) if needs_grad else None
    d_y = d_out * (grad - _unrounded_front(grad, y)) - grad * _unrounded_front(d_out, y) if needs_y else None
    return d_grad, d_y


def _differentiate_front(ctx: Any, d_front: Tensor) -> tuple[Tensor | None, ...]:
    grad, y = ctx.saved_tensors
    broadcast, nz, valid_rows, valid_columns, _rounded = ctx.options
    if broadcast:
        d_front = d_front.sum(-1, keepdim=True, dtype=torch.promote_types(y.dtype, torch.float32))
    if nz:
        d_front = d_front.unflatten(-2, (1, y.shape[-3], 16))
    is_data = None if valid_rows is None else _data_mask(y, nz, valid_rows, valid_columns)

    def product(other: Tensor) -> Tensor:
        return d_front * other if is_data is None else torch.where(is_data, d_front * other, 0)

    needs_grad, needs_y = ctx.needs_input_grad[:2]
    return product(y) if needs_grad else None, product(grad) if needs_y else None, *[None] * 5


def _data_mask(y: Tensor, nz: bool, valid_rows: int, valid_columns: int) -> Tensor:
    matrix = y.new_zeros((1, *_plain_shape(y, nz))[-2:])
    matrix[:valid_rows, :valid_columns] = 1
    return (to_nz(matrix) if nz else matrix.view(y.shape[-2:])).bool()


_softmax_grad.register_autograd(_differentiate_softmax_grad, setup_context=_remember)
_softmax_grad_front.register_autograd(_differentiate_front, setup_context=_remember)
