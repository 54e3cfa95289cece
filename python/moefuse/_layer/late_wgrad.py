"""Backward in two calls, so that the gradient of x can travel during the wgrad of gate_up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse._layer import operators
from moefuse._layer.arguments import LEAVES, Layer

_IS_LATE = [name in ("gate_up", "up") for name in LEAVES]


def call_before(out: Tensor, x: Tensor, hook: Callable[[Tensor, Tensor], None]) -> None:
    """Has backward call `hook` with the gradients of x and of the routing weights, where it can do so ahead of wgrad.

    `out` is the result of an eager call of the layer on x. If that was padded, there are more nodes between the two.
    """
    node: Any = out.grad_fn
    if x.grad_fn is not None and hasattr(node, "main_grads") and node.next_functions[0][0] is x.grad_fn:
        node.before_wgrad = hook


def is_due(ctx: Any, wanted: Sequence[bool]) -> bool:
    return hasattr(ctx, "before_wgrad") and wanted[0] and any(_those(wanted, late=True))


def run(
    ctx: Any, layer: Layer, grad: Tensor, kept: Sequence[Tensor], wanted: Sequence[bool], buffers: Sequence[Any]
) -> list[Tensor]:
    """The results of `operators.backward_into`. The first call leaves dh for the second."""
    operator, (h, *rest) = operators.backward_into.having(layer.activation), kept
    dh = h.new_empty(h.shape)
    with torch._C._AutoDispatchBelowAutograd():
        early = operator(*layer, grad, h, *rest, *_those(wanted, late=False), *buffers, None, dh)
    ctx.before_wgrad(*early[:2])
    with torch._C._AutoDispatchBelowAutograd():
        late = operator(*layer, grad, None, *rest, *_those(wanted, late=True), *buffers, None, dh)
    return [second if is_late else first for first, second, is_late in zip(early, late, _IS_LATE, strict=True)]


def _those(wanted: Sequence[bool], late: bool) -> list[bool]:
    return [wants and is_late == late for wants, is_late in zip(wanted, _IS_LATE, strict=True)]
