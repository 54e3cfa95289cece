"""Eager calls that pass by `torch.library`'s autograd wrapper, which costs the host more than the router's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moefuse._library import Primitive


def differentiable(primitive: Primitive, derivative: Callable[..., Any], set_up: Callable[..., None]) -> Any:
    """Registers the derivative with respect to the logits, the first argument, and returns the function to call."""
    primitive.register_autograd(derivative, setup_context=set_up)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, _logits: Tensor, arguments: tuple[Any, ...]) -> Any:
            results = primitive.below_autograd(arguments)
            set_up(ctx, arguments, results)
            return results

        backward = staticmethod(derivative)

    def call(*arguments: Any) -> Any:
        if _is_observed():
            return primitive(*arguments)
        if arguments[0].requires_grad and torch.is_grad_enabled():
            return Eager.apply(arguments[0], arguments)  # type: ignore[no-untyped-call]
        return primitive.below_autograd(arguments)

    return call


def directly(primitive: Primitive, *arguments: Any) -> Any:
    """Calls it below autograd, where that has nothing to record."""
    return primitive(*arguments) if _is_observed() or torch.is_grad_enabled() else primitive.below_autograd(arguments)


def _is_observed() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )
