"""The router's auxiliary losses: the public functions, and the autograd and fake kernels of their primitives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._library import Primitive, publish, refuse_second_derivative, require_one_device, require_tensors
from moefuse._limits import MAX_ROWS, require_limit
from moefuse._router.route import is_softmax

count_experts = Primitive("_count_experts")
_router_loss = Primitive("_router_loss")
_router_loss_backward = Primitive("_router_loss_backward")


def balance_loss(logits: Tensor, ids: Tensor, mask: Tensor | None = None, *, score: str = "softmax") -> Tensor:
    """The load-balancing loss E · Σ_e f_e · P_e, which is 1 at perfect balance.

    f_e is the share of all slots of ids [..., k] that chose expert e, and P_e its mean probability under logits
    [..., E]: their softmax or, with `score="sigmoid"`, their sigmoids divided by the sum of those. Both are taken over
    the tokens where mask [...] is true. Without any, the loss is 0.
    """
    require_tensors(logits=logits, ids=ids)
    mask = as_flags(mask)
    if not is_softmax(score) and logits.is_floating_point():
        logits = F.logsigmoid(widened(logits, mask))  # The softmax of these is each sigmoid over the sum of all.
    loss: Tensor = _router_loss(logits, ids, mask)[0]
    return loss


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of logsumexp(logits)² over the tokens where mask [...] is true. Without any, the loss is 0."""
    require_tensors(logits=logits)
    loss: Tensor = _router_loss(logits, None, as_flags(mask))[0]
    return loss


publish(balance_loss, '(Tensor logits, Tensor ids, Tensor? mask=None, *, str score="softmax") -> Tensor')
publish(z_loss, "(Tensor logits, Tensor? mask=None) -> Tensor")


def as_flags(mask: Tensor | None) -> Tensor | None:
    """Tokenizers give masks of integers. One of floats may be additive, where zero means the opposite."""
    if mask is None:
        return None
    require_tensors(mask=mask)
    if mask.is_floating_point():
        raise TypeError(f"mask must be bool or of an integer type, but is {mask.dtype}")
    require_limit("mask", "tokens", mask.numel(), MAX_ROWS)
    return mask.bool()


def widened(logits: Tensor, mask: Tensor | None) -> Tensor:
    """In at least fp32, and with zeros for padding, which may hold NaN. A faulty mask is left for the checks."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if mask is None or mask.shape != logits.shape[:-1] or mask.device != logits.device:
        return logits
    return logits.where(mask[..., None], 0)


@count_experts.register_fake
def _fake_count_experts(ids: Tensor, experts: int) -> Tensor:
    return ids.new_empty(experts, dtype=torch.int64)


@_router_loss.register_fake
def _fake_router_loss(logits: Tensor, ids: Tensor | None, mask: Tensor | None) -> tuple[Tensor, ...]:
    require_one_device(logits=logits, ids=ids, mask=mask)
    loss = logits.new_empty((), dtype=torch.promote_types(logits.dtype, torch.float32))
    return loss, torch.empty_like(loss), logits.new_empty(0 if ids is None else logits.shape[-1], dtype=torch.int64)


@_router_loss_backward.register_fake
def _fake_router_loss_backward(_grad: Tensor, logits: Tensor, *_rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, ids, mask = inputs
    _loss, factor, counts = output
    ctx.save_for_backward(logits, mask, factor, None if ids is None else counts)
    ctx.mark_non_differentiable(factor)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _router_loss_backward(grad, *ctx.saved_tensors), None, None


_router_loss.register_autograd(_differentiate, setup_context=_remember)
refuse_second_derivative(_router_loss_backward, "a router loss")
