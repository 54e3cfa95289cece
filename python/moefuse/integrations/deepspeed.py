"""moefuse as the experts of DeepSpeed's AutoEP."""

from typing import Any

import torch
from deepspeed.moe import ep_experts
from torch import Tensor

from moefuse._layer.experts import grouped_experts, is_fp8
from moefuse.integrations._counts import offs_of

__all__ = ["fuse_experts"]

#: For each of DeepSpeed's activations, moefuse's, and whether it clamps.
_ACTIVATIONS = {
    "swiglu": ("swiglu", False),
    "geglu_tanh": ("geglu_tanh", False),
    "swiglu_clamped": ("swiglu", True),
    "swiglu_oai": ("swiglu_oai", True),
}
_OWN_WGRAD = "moefuse computes weight gradients in backward: unset overlap_weight_grad and deferred_dw_flush_period"


class GroupedExperts(ep_experts.GroupedExperts):
    """It keeps the stock name, by which ZeRO-3's lists of leaf modules find it."""

    precision: str | None

    def forward(
        self,
        x: Tensor,
        num_tokens_per_expert: Tensor,
        weight_grad_slot: Any = None,
        dw_staging: Any = None,
        num_valid_tokens_per_expert: Tensor | None = None,
        *,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        if weight_grad_slot is not None or dw_staging is not None:
            raise ValueError(_OWN_WGRAD)
        _require_stock_products(self)
        activation, clamps = _ACTIVATIONS[self.activation]
        gate, up, down = (each.to(x.dtype) for each in (self.w1, self.w3, self.w2))
        return grouped_experts(
            x,
            offs_of(num_tokens_per_expert, x),
            gate,
            down,
            up=up,
            row_weights=row_weights,
            activation=activation,
            limit=self.activation_limit if clamps else None,
            alpha=self.activation_alpha,
            precision=self.precision,
        ).to(x.dtype)

    def _fused_down(self) -> tuple[Tensor, torch.dtype | None]:
        return self.w2, None


def fuse_experts(model: torch.nn.Module, *, precision: str | None = None) -> None:
    """Has moefuse run every `GroupedExperts` of an engine or a module. `precision` is that of `moe_experts`.

    AutoEP makes those modules in `deepspeed.initialize`, so call this afterwards. The parameters stay as they are.
    """
    is_fp8(precision)
    found: list[Any] = [module for module in model.modules() if isinstance(module, ep_experts.GroupedExperts)]
    if not found:
        raise ValueError(
            "the model has no GroupedExperts: call fuse_experts on the engine that deepspeed.initialize returns. "
            "Without AutoEP, a Transformers model needs only experts_implementation='moefuse'"
        )
    if any(
        getattr(each, "overlap_weight_grad", False) or getattr(each, "dw_staging", None) for each in model.modules()
    ):
        raise ValueError(_OWN_WGRAD)
    for module in found:
        if type(module) not in (ep_experts.GroupedExperts, GroupedExperts) or "forward" in vars(module):
            raise ValueError(f"moefuse cannot stand in for a customised {type(module).__name__}")
        if module.activation not in _ACTIVATIONS:
            raise ValueError(f"moefuse fuses {', '.join(_ACTIVATIONS)}, but the experts have {module.activation!r}")
        _require_stock_products(module)
    for module in found:
        module.__class__, module.precision = GroupedExperts, precision


def _require_stock_products(module: Any) -> None:
    if module.grouped_mm_fn is not None or type(module.grouped_mm) is not ep_experts._AcceleratorGroupedGemm:
        raise ValueError(
            "the experts' grouped GEMM has been replaced, as for quantisation: use precision='fp8' instead"
        )
