"""moefuse as torchtitan's routed experts: `--override moefuse.integrations.torchtitan.fuse_experts`."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
import torch_remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_sparse_mesh
from torchtitan.models.common.moe import RoutedExperts

from moefuse._layer.autograd import _Eager
from moefuse._layer.experts import grouped_experts, is_fp8, moe_experts

__all__ = ["FusedRoutedExperts", "fuse_experts"]

# Classes go by name, since importing one of a model's would import the whole model. A subclass may compute anything.
_LINEARS = ("GroupedLinear", "GptOssGroupedLinear")
_SORTING_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")

spmd_types.register_local_autograd_function(_Eager)


class FusedRoutedExperts(RoutedExperts):
    """It has the stock module's children, and so its parameters, sharding and checkpoint keys."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        precision: str | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        is_fp8(config.precision)
        self.precision, self._gating = config.precision, _gating_of(self.activation_fn)
        for linear in self.w13, self.w2:
            if _stock_name(linear) not in _LINEARS:
                raise ValueError(
                    f"moefuse cannot stand in for {type(linear).__name__}: leave the experts out of torchtitan's "
                    "quantisation and LoRA, or drop the override. For FP8, give the override precision='fp8'"
                )
        self._takes_tokens = (
            self.output_postprocess is None and _stock_name(self.token_dispatcher) in _SORTING_DISPATCHERS
        )

    # torchtitan's sharding plans know the arguments by these names.
    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Any:
        if self._takes_tokens and spmd_sparse_mesh() is None:
            out = self._region(self._on_tokens)(x_TD, topk_expert_ids_TK, topk_scores_TK)
            torch_remat.recompute_needs_tensor(out)
            return out

        rows, counts, metadata = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        ends = counts.cumsum(0, dtype=torch.int32)
        with maybe_set_sparse_mesh():
            rows = self._region(self._on_rows)(rows, ends)
            if self.output_postprocess is not None:
                torch_remat.recompute_needs_tensor(rows)
                rows = self.output_postprocess(rows)
        return self.token_dispatcher.combine(rows, metadata, x_TD)

    def _region(self, function: Any) -> Any:
        """Both grouped GEMMs are one region, which is recomputed if the policy recomputes either."""
        recompute = self.w13.remat_should_recompute("grouped_mm") or self.w2.remat_should_recompute("grouped_mm")
        return torch_remat.region(function, self.remat_region_name("moefuse"), recompute=recompute)

    def _on_tokens(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return moe_experts(x.bfloat16(), ids, scores, **self._arguments()).type_as(x)

    def _on_rows(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_experts(rows.bfloat16(), ends, **self._arguments()).type_as(rows)

    def _arguments(self) -> dict[str, Any]:
        """torchtitan multiplies in bfloat16, whatever the parameters' type."""
        arguments = {"gate_up": self.w13.weight.flatten(1, 2).bfloat16(), "down": self.w2.weight.bfloat16()}
        for name, linear in ("gate_up_bias", self.w13), ("down_bias", self.w2):
            if hasattr(linear, "bias"):
                arguments[name] = linear.bias.flatten(1).bfloat16()
        return {**arguments, **self._gating, "precision": self.precision}

    def _fused_down(self) -> tuple[Tensor, torch.dtype | None]:
        return self.w2.weight, torch.bfloat16


@override(target=RoutedExperts.Config, description="moefuse's fused experts")
def fuse_experts(config: RoutedExperts.Config, *, precision: str | None = None) -> FusedRoutedExperts.Config:
    """The configuration of the same experts on moefuse. `precision` is that of `moe_experts`."""
    if type(config) not in (RoutedExperts.Config, FusedRoutedExperts.Config):
        raise ValueError(f"moefuse stands in for RoutedExperts.Config, but the model has {type(config).__qualname__}")
    fused: FusedRoutedExperts.Config = derive(config, FusedRoutedExperts.Config, precision=precision)
    return fused


def _gating_of(activation: Any) -> dict[str, Any]:
    name = _stock_name(activation)
    if name in ("SwiGLU", "FusedSwiGLU"):
        return {"activation": "swiglu"}
    if name == "ClampedSwiGLU":
        return {"activation": "swiglu_oai", "alpha": activation.alpha, "limit": activation.limit}
    raise ValueError(f"moefuse fuses SwiGLU and ClampedSwiGLU, but the experts have {type(activation).__name__}")


def _stock_name(instance: object) -> str | None:
    return type(instance).__name__ if type(instance).__module__.startswith("torchtitan") else None
