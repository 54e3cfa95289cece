"""Reads the experts that are to be quantised, ours or those of Transformers, and refuses what would be lost."""

from typing import Any

import torch
from torch import Tensor

from moefuse.nn.experts import Experts


def is_experts(module: torch.nn.Module) -> bool:
    return isinstance(module, Experts) or all(
        hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj")
    )


def read_experts(module: Any) -> tuple[dict[str, Any], list[Tensor], list[Tensor | None]]:
    """The activation's options, and the two weights and biases, all as `moe_experts` takes them."""
    if not is_experts(module):
        raise TypeError(f"experts must be nn.Experts or Transformers' experts module, but is {type(module).__name__}")
    options: dict[str, Any] | None
    if isinstance(module, Experts):
        options = {name: getattr(module, name) for name in ("activation", "interleaved", "limit", "alpha")}
    else:
        # Imported this late because it loads PyTorch's compiler, which would slow down `import moefuse`.
        from moefuse.integrations._gating import norm_after_experts, recognise_gating

        if norm_after_experts(module) is not None:
            raise ValueError(f"{type(module).__name__} normalises each expert's output, which QuantizedExperts cannot")
        options = recognise_gating(module)
    if options is None:
        raise ValueError(
            f"the activation of {type(module).__name__} is not one that moefuse fuses, so it cannot be quantised"
        )
    names = ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
    if unknown := [name for name, _ in module.named_parameters() if name.removesuffix("_bias") not in names]:
        raise ValueError(
            f"quantising {type(module).__name__} would lose {', '.join(unknown)}; merge any adapters first"
        )
    weights = [getattr(module, name) for name in names]
    if any(hasattr(weight, "device_mesh") for weight in weights):
        raise ValueError(f"{type(module).__name__} is sharded over ranks, which QuantizedExperts cannot be")
    if not all(weight.is_floating_point() for weight in weights):
        raise ValueError(f"{type(module).__name__} must have float weights, but has {weights[0].dtype}")
    if getattr(module, "is_transposed", False):
        weights = [weight.mT for weight in weights]
    return options, weights, [getattr(module, f"{name}_bias", None) for name in names]
