"""What adapters need to know of each kind of experts module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.nn.experts import Experts
from moefuse.nn.quantized import QuantizedExperts

#: The stacks of weights that can have an adapter, as `moe_experts` names them.
ROLES = ("gate_up", "down")


class Projection(NamedTuple):
    """One stack of weights."""

    role: str
    experts: int
    outputs: int
    inputs: int
    device: torch.device
    dtype: torch.dtype


def projections_of(module: Any) -> dict[str, Projection]:
    """The module's stacks by attribute, in the order of its parameters. Empty unless it is a module of experts."""
    if isinstance(module, Experts):
        return _describe(module, "gate_up_proj", transposed=False)
    if isinstance(module, QuantizedExperts):
        return {name: _describe_quantized(module, name) for name in module._float_names}
    if not all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate", "config")):
        return {}
    if (backend := module.config._experts_implementation) != "moefuse":
        raise ValueError(
            f"adapters on {type(module).__name__} need experts_implementation='moefuse', but it is {backend!r}"
        )
    return _describe(module, "gate_up_proj" if module.has_gate else "up_proj", module.is_transposed)


def factor_arguments(role: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """An adapter as keyword arguments of an experts module's forward."""
    return {f"{role}_lora_a": a, f"{role}_lora_b": b}


def _describe(module: torch.nn.Module, up_name: str, transposed: bool) -> dict[str, Projection]:
    roles = dict(zip((up_name, "down_proj"), ROLES, strict=True))
    found = {}
    for name, weights in module.named_parameters(recurse=False):
        if name in roles:
            experts, outputs, inputs = (weights.mT if transposed else weights).shape
            found[name] = Projection(roles[name], experts, outputs, inputs, weights.device, weights.dtype)
    return found


def _describe_quantized(module: QuantizedExperts, name: str) -> Projection:
    role, weights = ("down", module.down_proj) if name == "down_proj" else ("gate_up", module.gate_up_proj)
    experts, outputs, inputs = weights.shape
    return Projection(role, experts, outputs, inputs, weights.device, torch.float32)
