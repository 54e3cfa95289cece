"""A whole Mixture-of-Experts layer, as a module."""

from functools import partial

import torch
from torch import Tensor

from moefuse.nn._fsdp_inputs import spare_routing_weights
from moefuse.nn.experts import Experts
from moefuse.nn.router import Router, checked_mask


class MoE(torch.nn.Module):
    """A `router`, its `experts` and, with a `shared_intermediate_size`, a `shared_expert` that every token passes.

    The options from `score` to `z_coefficient` are `Router`'s, and those from `activation` to `precision` are
    `Experts`'s. After a call, `router` gives the counts and the auxiliary losses. The parts meet only through their
    `forward`, so any of them can be wrapped or replaced.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        shared_intermediate_size: int = 0,
        score: str = "softmax",
        renormalize: bool = False,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
        bias_rate: float | None = None,
        fp32_logits: bool = False,
        balance_coefficient: float = 0.0,
        z_coefficient: float = 0.0,
        activation: str = "swiglu",
        bias: bool = False,
        interleaved: bool = False,
        limit: float | None = None,
        alpha: float = 1.702,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if shared_intermediate_size < 0:
            raise ValueError(f"shared_intermediate_size must not be negative, got {shared_intermediate_size}")
        self.hidden_size = hidden_size
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
            bias_rate=bias_rate,
            fp32_logits=fp32_logits,
            balance_coefficient=balance_coefficient,
            z_coefficient=z_coefficient,
            device=device,
            dtype=dtype,
        )
        experts = partial(
            Experts,
            activation=activation,
            bias=bias,
            interleaved=interleaved,
            limit=limit,
            alpha=alpha,
            precision=precision,
            device=device,
            dtype=dtype,
        )
        self.experts = experts(num_experts, hidden_size, intermediate_size)
        self.shared_expert = experts(1, hidden_size, shared_intermediate_size) if shared_intermediate_size else None

    def reset_parameters(self) -> None:
        for part in self.router, self.experts, self.shared_expert:
            if part is not None:
                part.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None) -> Tensor:
        """A tensor like x [..., H]. `expert_ids` [..., k] replays a choice of experts.

        Tokens where mask [...] is false are padding: they may hold anything, reach no expert, give zeros, and count
        for nothing.
        """
        mask = checked_mask(x, mask, self.hidden_size)
        if mask is not None:
            x = x.where(mask[..., None], 0)  # The router's weight gradient sums over all tokens, and 0 · NaN is NaN.
        weights, ids = self.router(x, mask, expert_ids=expert_ids)
        shared, experts = None, self.experts
        if self.shared_expert is not None:
            ones = weights.new_ones((*x.shape[:-1], 1))
            first_or_none = ids.new_zeros(ones.shape) if mask is None else mask[..., None].int() - 1
            shared = self.shared_expert(x, first_or_none, ones)
        for part in experts.modules():  # The unit may be anyone's wrapper.
            spare_routing_weights(part)
        out: Tensor = experts(x, ids, weights, shared=shared)
        return out
