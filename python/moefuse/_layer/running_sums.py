"""For several eager calls on the same weights: wgrad adds to the gradient so far, which saves autograd's passes."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer.arguments import STACKS


class RunningSum:
    """Holds a stack's gradient back from autograd until all the calls have added to it."""

    def __init__(self) -> None:
        self._totals: dict[int, Tensor] = {}  # By backward pass, since one that fails leaves its total behind.

    def buffer(self) -> Tensor | None:
        return self._totals.get(torch._C._current_graph_task_id())

    def finish(self, gradient: Tensor) -> None:
        """Takes what backward returned, which has no elements if it went into the buffer."""
        total = self._totals.setdefault(torch._C._current_graph_task_id(), gradient)
        if total is not gradient and gradient.numel():
            total.add_(gradient)

    def take(self) -> Tensor | None:
        return self._totals.pop(torch._C._current_graph_task_id(), None)


def for_several_calls(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The layer's tensors by name, with a `running_sum` on each stack that trains."""
    summed = dict(tensors)
    for name in STACKS if torch.is_grad_enabled() else ():
        if name in tensors and tensors[name].requires_grad:
            total = RunningSum()
            summed[name] = _HandOver.apply(tensors[name], total)  # type: ignore[no-untyped-call]
            summed[name].running_sum = total  # type: ignore[attr-defined]
    return summed


class _HandOver(torch.autograd.Function):
    """Autograd runs it after all the calls. Those that could not use the sum have returned gradients as usual."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, total: RunningSum) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return stack.view_as(stack)

    @staticmethod
    def backward(ctx: Any, returned: Tensor | None) -> tuple[Tensor | None, None]:
        total = ctx.total.take()
        return returned if total is None else total if returned is None else total + returned, None
