"""The router's choice of experts: its public function, and the autograd and fake kernels of its primitives."""

from typing import Any

import torch
from torch import Tensor

from moefuse._library import Primitive, publish, refuse_second_derivative, require_one_device, require_tensors

SCORES = ("softmax", "sigmoid")

_route = Primitive("_route")
_route_backward = Primitive("_route_backward")


def route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's k experts, best first and ties to the lower index, and weighs them by their scores.

    Args:
        logits: [..., E].
        k: experts per token.
        score: "softmax" or "sigmoid" of the logits.
        renormalize: divides a token's weights by their sum + 1e-20.
        bias: [E], added to the scores for the choice alone. It gets no gradient.
        groups: splits the experts into so many runs, each ranked by the sum of its best two.
        top_groups: how many of the best groups are eligible.
        scale: multiplies the weights last.
        expert_ids: [..., k], a choice to replay instead. An id outside [0, E) gets the weight 0.

    Returns:
        The weights, in fp32 (fp64 for fp64 logits), and the ids, in int32, both [..., k].
    """
    require_tensors(logits=logits)
    bias = bias.detach() if isinstance(bias, Tensor) else bias
    weights, ids = _route(logits, k, is_softmax(score), renormalize, scale, bias, groups, top_groups, expert_ids)
    return weights, ids


def is_softmax(score: str) -> bool:
    if score not in SCORES:
        raise ValueError(f"score must be one of {', '.join(SCORES)}, but is {score!r}")
    return score == "softmax"


publish(
    route,
    '(Tensor logits, SymInt k, *, str score="softmax", bool renormalize=False, Tensor? bias=None, int? groups=None, '
    "int? top_groups=None, float scale=1.0, Tensor? expert_ids=None) -> (Tensor, Tensor)",
)


@_route.register_fake
def _fake_route(logits: Tensor, k: int, *options: Any) -> tuple[Tensor, Tensor]:
    *_weighting, bias, _groups, _top_groups, expert_ids = options
    require_one_device(logits=logits, bias=bias, expert_ids=expert_ids)
    weights = logits.new_empty((*logits.shape[:-1], k), dtype=torch.promote_types(logits.dtype, torch.float32))
    return weights, torch.empty_like(weights, dtype=torch.int32)


@_route_backward.register_fake
def _fake_route_backward(_grad: Tensor, logits: Tensor, *_rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, *ctx.weighting = inputs[:5]
    ctx.save_for_backward(logits, output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _d_ids: None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _route_backward(grad, *ctx.saved_tensors, *ctx.weighting), *[None] * 8


_route.register_autograd(_differentiate, setup_context=_remember)
refuse_second_derivative(_route_backward, "route")
