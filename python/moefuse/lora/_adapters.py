"""The adapters of a model that neither Transformers nor PEFT manages."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from moefuse.lora._plan import make_equal, own_share
from moefuse.lora._projections import (
    ROLES,
    Projection,
    call_with_factors,
    factor_arguments,
    projections_of,
    require_backend,
)
from moefuse.lora._wrappers import innermost
from moefuse.nn._fsdp_inputs import TakesRoutingWeights
from moefuse.nn._initialization import uniform_


def check_size(rank: Any, alpha: Any) -> None:
    if not isinstance(rank, int) or isinstance(rank, bool) or rank < 1:
        raise ValueError(f"rank must be a positive integer, got {rank!r}")
    if not isinstance(alpha, Real) or isinstance(alpha, bool) or not math.isfinite(alpha):
        raise ValueError(f"alpha must be finite, got {alpha!r}")


def check_targets(targets: Collection[str]) -> None:
    if not targets or not set(targets) <= set(ROLES):
        raise ValueError(f"targets must be a collection of 'gate_up', 'down' or both, got {targets!r}")


class Adapter(torch.nn.Module):
    """Stands for adding `alpha / rank * b @ a` to a stack of weights. a is [E, rank, in] and b [E, out, rank]."""

    def __init__(self, projection: Projection, rank: int, alpha: float) -> None:
        super().__init__()
        check_size(rank, alpha)
        self.role, self.rank, self.alpha = projection.role, rank, alpha
        # Small updates would be lost in 16 bits.
        like: Any = {"device": projection.device, "dtype": torch.promote_types(projection.dtype, torch.float32)}
        self.a = torch.nn.Parameter(torch.empty(projection.experts, rank, projection.inputs, **like))
        self.b = torch.nn.Parameter(torch.empty(projection.experts, projection.outputs, rank, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in PEFT: a like a `torch.nn.Linear`, and b zero, so that a new adapter changes nothing."""
        bound = max(self.a.shape[-1], 1) ** -0.5
        uniform_(self.a, bound)
        torch.nn.init.zeros_(self.b)

    def forward(self) -> dict[str, Tensor]:
        scale = self.alpha / self.rank
        return factor_arguments(self.role, self.a if scale == 1 else scale * self.a, self.b)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


class LoraExperts(TakesRoutingWeights):
    """Freezes a module of experts, and is called in its place with a low-rank adapter on each of its `targets`.

    Args:
        base_layer: `moefuse.nn.Experts` or `QuantizedExperts`, or Transformers' experts on moefuse's backend. Inside a
            Transformers model use `add_adapters`, whose adapters that library can save.
        rank: of each expert's adapter.
        alpha: an adapter adds `alpha / rank * b @ a` to its weights. By default it equals `rank`.
        targets: "gate_up", "down" or both.

    `adapters` holds the factors by the name of their weights, as in `adapters["down_proj"].a`. They are float32.
    """

    def __init__(
        self, base_layer: torch.nn.Module, rank: int, *, alpha: float | None = None, targets: Collection[str] = ROLES
    ) -> None:
        super().__init__()
        if not (projections := projections_of(base_layer)):
            raise TypeError(f"base_layer must be a module of stacked experts, got {type(base_layer).__name__}")
        require_backend(base_layer)
        check_targets(targets)
        adapters = {
            name: Adapter(projection, rank, rank if alpha is None else alpha)
            for name, projection in projections.items()
            if projection.role in targets
        }
        make_equal([adapter.a for adapter in adapters.values()], base_layer)
        self.base_layer = base_layer.requires_grad_(False)
        self.adapters = torch.nn.ModuleDict(adapters).train(base_layer.training)
        self.training = base_layer.training

    def reset_parameters(self) -> None:
        for part in self.base_layer, *self.adapters.values():
            part.reset_parameters()  # type: ignore[operator]

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        experts = innermost(self.base_layer)
        for adapter in self.adapters.values():
            options |= {name: own_share(factor, experts) for name, factor in adapter().items()}
        require_backend(experts)
        out: Tensor = call_with_factors(self.base_layer, experts, arguments, options)
        return out

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """It takes the keys that the experts have without adapters too, which `strict=False` would pass over."""
        for name in [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]:
            if not name.startswith(("base_layer.", "adapters.")):
                state_dict[f"{prefix}base_layer.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *rest)
