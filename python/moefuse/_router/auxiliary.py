"""Routing whose backward pass adds the gradients of the auxiliary losses, so that no loop has to collect them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._router.eager import directly
from moefuse._router.losses import _router_loss, _router_loss_backward, widened
from moefuse._router.route import _route, _route_backward


def route_with_losses(
    logits: Tensor, mask: Tensor | None, loss_scale: Tensor, balance: float, z: float, *options: Any
) -> Any:
    """`options` are the rest of `_route`'s arguments. Forward only routes: the losses' values are not needed."""
    function: Any = _RouteWithLosses
    if torch.compiler.is_compiling():
        # Dynamo binds a symbolic float to the subgraph that first uses it, where a second call cannot reach it.
        balance, z = float(balance), float(z)
        options = tuple([float(each) if isinstance(each, float) else each for each in options])
    elif torch._C._are_functorch_transforms_active():
        function = _ForTransforms
    return function.apply(logits, mask, loss_scale, balance, z, *options)


def _forward(*inputs: Any) -> Any:
    return directly(_route, inputs[0], *inputs[5:])


def _set_up(ctx: Any, inputs: Any, results: Any) -> None:
    logits, mask, ctx.loss_scale, balance, z, *options = inputs
    ctx.save_for_backward(logits, results[1], mask)
    ctx.coefficients, ctx.weighting = (balance, z), options[:4]
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)


class _RouteWithLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        results = _forward(*inputs)
        _set_up(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _d_ids: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 13
        logits, ids, mask = ctx.saved_tensors
        balance, z = ctx.coefficients
        _k, softmax, _renormalize, _scale = ctx.weighting
        d_logits = directly(_route_backward, grad, logits, ids, *ctx.weighting)
        if balance:
            gradient = _loss_gradient if softmax else _sigmoid_balance_gradient
            d_logits = d_logits + gradient(ctx.loss_scale * balance, logits, ids, mask)
        if z:
            d_logits = d_logits + _loss_gradient(ctx.loss_scale * z, logits, None, mask)
        return d_logits, *[None] * 12


class _ForTransforms(_RouteWithLosses):
    """The one form that `torch.func` accepts. It costs the host more."""

    generate_vmap_rule = True
    forward = staticmethod(_forward)  # type: ignore[assignment]
    setup_context = staticmethod(_set_up)  # type: ignore[assignment]


def _loss_gradient(d_loss: Tensor, logits: Tensor, ids: Tensor | None, mask: Tensor | None) -> Tensor:
    """Of the balance loss with ids, and of the z-loss without."""
    _loss, factor, counts = directly(_router_loss, logits, ids, mask)
    d_logits: Tensor = directly(_router_loss_backward, d_loss, logits, mask, factor, None if ids is None else counts)
    return d_logits


def _sigmoid_balance_gradient(d_loss: Tensor, logits: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
    wide = widened(logits, mask)
    return (_loss_gradient(d_loss, F.logsigmoid(wide), ids, mask) * wide.neg().sigmoid()).to(logits.dtype)
