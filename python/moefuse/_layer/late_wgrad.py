"""Backward in two calls, so that the gradient of x can travel during the wgrad of gate_up."""

from collections.abc import Callable, Sequence
from typing import Any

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
    ctx: Any, layer: Layer, grad: Tensor, h: Tensor, kept: list[Tensor], wanted: list[bool], buffers: list[Any]
) -> list[Tensor | None]:
    """The results of `operators.backward_into`. The first call leaves dh for the second."""
    dh = h.new_empty(h.shape)

    def call(late: bool) -> Any:
        arguments = (*layer, grad, None if late else h, *kept, *_those(wanted, late), *buffers, None, dh)
        return operators.backward_into.below_autograd(arguments, layer.activation)

    early = call(late=False)
    ctx.before_wgrad(*early[:2])
    late = call(late=True)
    return [second if is_late else first for first, second, is_late in zip(early, late, _IS_LATE, strict=True)]


def _those(wanted: Sequence[bool], late: bool) -> list[bool]:
    return [wants and is_late == late for wants, is_late in zip(wanted, _IS_LATE, strict=True)]
