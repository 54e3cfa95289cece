"""The router and its auxiliary losses."""

import torch
from torch import Tensor

from ._types import widened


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
    """See `moefuse.route`."""
    logits = widened(logits)
    p = {"softmax": lambda: logits.softmax(-1), "sigmoid": logits.sigmoid}[score]()

    if expert_ids is not None:
        ids = expert_ids.long()
    elif groups is None or top_groups is None or top_groups == groups:
        # The logits have the order of p, and keep it where p rounds to one value.
        ids = _best(logits if bias is None else p + bias, k)
    else:
        rank = p if bias is None else p + bias
        experts = torch.arange(p.shape[-1], device=p.device).view(groups, -1)
        best_groups = _best(rank[..., experts].topk(2).values.sum(-1), top_groups)
        eligible = experts[best_groups.sort().values].flatten(-2)
        ids = eligible.gather(-1, _best(rank.gather(-1, eligible), k))

    used = (ids >= 0) & (ids < p.shape[-1])
    weights = p.gather(-1, ids * used).where(used, 0)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return scale * weights, ids.int()


def balance_loss(logits: Tensor, ids: Tensor, mask: Tensor | None = None, *, score: str = "softmax") -> Tensor:
    """See `moefuse.balance_loss`."""
    logits, ids = widened(_kept(logits, mask)), _kept(ids, mask)
    tokens, experts = logits.shape
    counts = (ids.reshape(-1, 1) == torch.arange(experts, device=ids.device)).sum(0)
    share = counts.to(logits.dtype) / max(ids.numel(), 1)
    p = {"softmax": lambda: logits.softmax(-1), "sigmoid": logits.sigmoid}[score]()
    probability = (p / p.sum(-1, keepdim=True)).sum(0) / max(tokens, 1)
    return experts * (share * probability).sum()


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """See `moefuse.z_loss`."""
    logits = widened(_kept(logits, mask))
    return logits.logsumexp(-1).square().sum() / max(len(logits), 1)


def _best(rank: Tensor, count: int) -> Tensor:
    return rank.sort(descending=True, stable=True).indices[..., :count]


def _kept(rows: Tensor, mask: Tensor | None) -> Tensor:
    """[..., n] as [tokens, n], without the masked tokens."""
    return rows[None].flatten(0, -2) if mask is None else rows[mask.bool()]
