"""Reads the experts that are to be quantised, ours or those of Transformers, and refuses what would be lost."""

from typing import Any

import torch
from torch import Tensor

from moefuse.formats import PackedWeights
from moefuse.nn.experts import Experts


def is_stock_experts(module: torch.nn.Module) -> bool:
    """Whether it is a module of Transformers with two stacks, which the backend can run."""
    return all(hasattr(module, name) for name in ("has_gate", "_apply_gate", "down_proj"))


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def gating_of(module: Any) -> dict[str, Any]:
    """The activation's options, as `moe_experts` takes them."""
    if isinstance(module, Experts):
        return {name: getattr(module, name) for name in ("activation", "interleaved", "limit", "alpha")}
    # Imported this late because it loads PyTorch's compiler, which would slow down `import moefuse`.
    from moefuse.integrations._gating import recognise_gating

    if (options := recognise_gating(module)) is None:
        raise ValueError(
            f"the activation of {type(module).__name__} is not one that moefuse fuses, so it cannot be quantised"
        )
    return options


def require_quantizable(module: torch.nn.Module, weights: Tensor) -> None:
    if isinstance(weights, PackedWeights):
        raise ValueError(f"{type(module).__name__} has no float experts: they are already {weights.describe()}")
    if hasattr(weights, "device_mesh") or hasattr(weights, "ds_shape"):
        raise ValueError(f"{type(module).__name__} is sharded over ranks: quantise it first")
    if not weights.is_floating_point():
        raise ValueError(f"{type(module).__name__} must have float weights, but has {weights.dtype}")


def read_experts(module: Any) -> tuple[dict[str, Any], list[Tensor], list[Tensor | None]]:
    """All that a `QuantizedExperts` in the module's place needs: the gating, and the two weights and biases."""
    if not isinstance(module, Experts) and not is_stock_experts(module):
        raise TypeError(f"experts must be nn.Experts or Transformers' experts module, but is {type(module).__name__}")
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} normalises each expert's output, which QuantizedExperts cannot")
    if hasattr(module, "_operands"):
        raise ValueError(f"QuantizedExperts cannot stand in for {type(module).__name__}: use quantize_experts")
    options, names = gating_of(module), stack_names(module)
    if unknown := [name for name, _ in module.named_parameters() if name.removesuffix("_bias") not in names]:
        raise ValueError(
            f"quantising {type(module).__name__} would lose {', '.join(unknown)}; merge any adapters first"
        )
    weights = [getattr(module, name) for name in names]
    for each in weights:
        require_quantizable(module, each)
    if getattr(module, "is_transposed", False):
        weights = [weight.mT for weight in weights]
    return options, weights, [getattr(module, f"{name}_bias", None) for name in names]
