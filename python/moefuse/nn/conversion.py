"""Quantises all the experts of a model."""

from typing import Any

import torch

from moefuse.formats import quantize
from moefuse.nn._float_experts import is_stock_experts, read_experts, require_quantizable
from moefuse.nn._packed_modules import pack_weights, stacks_of
from moefuse.nn.experts import Experts
from moefuse.nn.quantized import QuantizedExperts


def quantize_experts(
    model: torch.nn.Module,
    bits: int | None = None,
    group_size: int | None = None,
    activation_bits: int = 16,
    *,
    format: str | None = None,
) -> None:
    """Quantises and freezes every module of experts inside `model`. The options are those of `QuantizedExperts`.

    An `Experts` is replaced by a `QuantizedExperts`. Transformers' modules stay, get `PackedWeights` as their
    parameters, and are turned to moefuse's backend. If any module cannot be converted, none is. Each one's float
    weights are let go before the next is quantised.
    """
    options: dict[str, Any] = {"format": format, "bits": bits, "group_size": group_size}
    places: dict[int, list[str]] = {}  # A module may be used in several.
    for name, module in model.named_modules(remove_duplicate=False):
        if name and isinstance(module, Experts):
            places.setdefault(id(module), []).append(name)
    stacks = stacks_of(model)
    if not places and not stacks:
        raise ValueError(
            f"{type(model).__name__} holds no float experts in stacks of weights, which DBRX's are not. "
            "For a module that is itself the experts, use QuantizedExperts.from_float."
        )
    for same in places.values():
        for like in [weights.to("meta") for weights in read_experts(model.get_submodule(same[0]))[1]]:
            quantize(like, **options).with_activation_bits(activation_bits)
    for name, stack in stacks.items():
        require_quantizable(stack.module, stack.weights)
        if stack.attribute not in stack.module._parameters:
            raise ValueError(f"{name} is computed, and not a parameter; merge any adapters first")
        if getattr(getattr(stack.module, "_hf_hook", None), "offload", False):
            raise ValueError(f"{name} is offloaded, which quantised experts cannot be")
        stack.quantize(stack.weights.to("meta"), activation_bits, **options)

    options["activation_bits"] = activation_bits
    for same in places.values():
        quantized = QuantizedExperts.from_float(model.get_submodule(same[0]), **options)
        for name in same:
            model.set_submodule(name, quantized)
    if stacks:
        # Imported this late because they need Transformers.
        from moefuse.integrations import _base_model, _quantized, transformers

        transformers.register()
        _base_model.before_packing(model)
        for module in filter(is_stock_experts, model.modules()):
            pack_weights(module, **options)
        _quantized.adopt(model, options)
