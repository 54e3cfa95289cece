"""The adapters, and how they get into a model."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from moefuse.lora._projections import ROLES, Projection, factor_arguments, projections_of


class Adapter(torch.nn.Module):
    """Stands for adding `alpha / rank * b @ a` to a stack of weights. a is [E, rank, in] and b [E, out, rank]."""

    def __init__(self, projection: Projection, rank: int, alpha: float) -> None:
        super().__init__()
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"rank must be a positive integer, got {rank!r}")
        if not math.isfinite(alpha):
            raise ValueError(f"alpha must be finite, got {alpha}")
        self.role, self.rank, self.alpha = projection.role, rank, alpha
        # Small updates would be lost in 16 bits.
        like: Any = {"device": projection.device, "dtype": torch.promote_types(projection.dtype, torch.float32)}
        self.a = torch.nn.Parameter(torch.empty(projection.experts, rank, projection.inputs, **like))
        self.b = torch.nn.Parameter(torch.empty(projection.experts, projection.outputs, rank, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in PEFT: a like a `torch.nn.Linear`, and b zero, so that a new adapter changes nothing."""
        bound = max(self.a.shape[-1], 1) ** -0.5
        torch.nn.init.uniform_(self.a, -bound, bound)
        torch.nn.init.zeros_(self.b)

    def forward(self) -> dict[str, Tensor]:
        scale = self.alpha / self.rank
        return factor_arguments(self.role, self.a if scale == 1 else scale * self.a, self.b)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


class LoraExperts(torch.nn.Module):
    """Freezes a module of experts, and is called in its place with a low-rank adapter on each of its `targets`.

    Args:
        base_layer: `moefuse.nn.Experts` or `QuantizedExperts`, or a Transformers model's experts on moefuse's backend.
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
        if not targets or not set(targets) <= set(ROLES):
            raise ValueError(f"targets must be a collection of 'gate_up', 'down' or both, got {targets!r}")
        adapters = {
            name: Adapter(projection, rank, rank if alpha is None else alpha)
            for name, projection in projections.items()
            if projection.role in targets
        }
        self.base_layer = base_layer.requires_grad_(False)
        self.adapters = torch.nn.ModuleDict(adapters)

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        for adapter in self.adapters.values():
            options |= adapter()
        out: Tensor = self.base_layer(*arguments, **options)
        return out


def add_adapters(
    model: torch.nn.Module, rank: int, *, alpha: float | None = None, targets: Collection[str] = ROLES
) -> None:
    """Puts a `LoraExperts` in the place of each of the model's experts modules, and freezes everything else."""
    experts = find_experts(model)
    install(model, {name: LoraExperts(each, rank, alpha=alpha, targets=targets) for name, each in experts.items()})


def find_experts(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules to adapt, by name."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, LoraExperts) or type(module).__name__ == "ParamWrapper":  # The latter is PEFT's.
            raise ValueError(f"model already has adapters, at {name!r}")
    experts = {name: module for name, module in modules.items() if projections_of(module)}
    if not experts:
        raise ValueError("model has neither moefuse's experts nor any on Transformers' experts interface")
    if "" in experts:
        raise ValueError("model is itself a module of experts and cannot be replaced: wrap it in LoraExperts")
    return experts


def install(model: torch.nn.Module, replacements: Mapping[str, LoraExperts]) -> None:
    model.requires_grad_(False)
    by_base = {each.base_layer: each for each in replacements.values()}
    # Layers may share a module of experts, and then share its adapters.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in by_base:
            model.set_submodule(name, by_base[module])
