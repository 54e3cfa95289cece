"""What adapters need to know of each kind of experts module, and how their factors reach its forward."""

import itertools
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse._layer.activations import ACTIVATIONS
from moefuse.nn.experts import Experts
from moefuse.nn.quantized import QuantizedExperts

#: The stacks of weights that can have an adapter, as `moe_experts` names them.
ROLES = ("gate_up", "down")

#: The role of each attribute that can hold a stack, in the order in which a new module registers them.
STACKS = {"gate_up_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}


class Projection(NamedTuple):
    """One stack of weights. If `transposed`, it is stored as [E, in, out]."""

    role: str
    experts: int
    outputs: int
    inputs: int
    device: torch.device
    dtype: torch.dtype
    transposed: bool = False


class Receipt:
    """Travels with the factors, and is signed by the backend that applies them."""

    signed = False


def is_ours(module: Any) -> bool:
    return isinstance(module, (Experts, QuantizedExperts))


def is_transformers_experts(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate") and hasattr(module, "config")


def wraps_experts(module: Any) -> bool:
    """Whether it is the layer with which PEFT adapts a stack of experts' weights."""
    if getattr(module, "parameter_name", None) not in STACKS:
        return False
    return is_ours(module.get_base_layer()) or is_transformers_experts(module.get_base_layer())


def on_backend(config: Any) -> bool:
    """Whether a Transformers configuration asks for one of moefuse's backends."""
    name = config._experts_implementation
    return name is not None and name.startswith("moefuse")


def runs_on_moefuse(module: Any) -> bool:
    return is_ours(module) or (is_transformers_experts(module) and on_backend(module.config))


def has_lora_on_moefuse(model: torch.nn.Module) -> bool:
    """Whether its experts run on moefuse, and PEFT's LoRA adapts them or any other part of it."""
    return any(map(runs_on_moefuse, model.modules())) and any("lora_A" in each._modules for each in model.modules())


def projections_of(module: Any) -> dict[str, Projection]:
    """The module's stacks by attribute, in the order of STACKS. Empty unless it is a module of experts."""
    if isinstance(module, QuantizedExperts):
        return _describe_quantized(module)
    if not is_ours(module) and not is_transformers_experts(module):
        return {}
    transposed, found = getattr(module, "is_transposed", False), {}
    for name, role in STACKS.items():
        if (weights := getattr(module, name, None)) is not None:
            experts, rows, columns = getattr(weights, "ds_shape", weights.shape)  # ZeRO-3 leaves them empty.
            sizes = (columns, rows) if transposed else (rows, columns)
            found[name] = Projection(role, experts, *sizes, weights.device, weights.dtype, transposed)
    return found


def require_backend(module: Any) -> None:
    if not runs_on_moefuse(module):
        raise ValueError(
            f"adapters on {type(module).__name__} need experts_implementation='moefuse', "
            f"but it is {module.config._experts_implementation!r}"
        )


def factor_arguments(role: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """An adapter as keyword arguments of an experts module's forward."""
    return {f"{role}_lora_a": a, f"{role}_lora_b": b}


def takes_factors(experts: Any) -> bool:
    """False if other code has put a forward in the module's place that cannot be given adapters."""
    forward = getattr(experts, "_old_forward", experts.forward)  # Accelerate's hooks pass everything on.
    function: Any = forward.__func__ if isinstance(forward, MethodType) else forward
    if is_ours(experts):
        return not hasattr(function, "__wrapped__") and getattr(function, "__module__", "").startswith("moefuse.")
    has_kwargs = 0x08  # inspect.CO_VARKEYWORDS
    return not hasattr(function, "__code__") or bool(function.__code__.co_flags & has_kwargs)


def call_with_factors(layer: torch.nn.Module, experts: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Calls `layer`, which is `experts` or wraps it, and raises unless the factors among the options are applied."""
    if takes_factors(experts):
        if is_ours(experts):
            return layer(*arguments, **options)
        receipt = options.setdefault("receipt", Receipt())
        out = layer(*arguments, **options)
        if receipt.signed:
            return out
    raise RuntimeError(
        f"other code has replaced the forward of {type(experts).__name__}, so its adapters would be left out: "
        "undo that patch, or apply it to the module that holds the experts"
    )


def _describe_quantized(module: QuantizedExperts) -> dict[str, Projection]:
    experts, hidden, inner = module.num_experts, module.hidden_size, module.intermediate_size
    like = next(itertools.chain(module.parameters(), module.buffers())).device, torch.float32
    width = 2 * inner if ACTIVATIONS[module.activation] else inner
    return {
        "gate_up_proj": Projection("gate_up", experts, width, hidden, *like),
        "down_proj": Projection("down", experts, hidden, inner, *like),
    }
