"""`PackedWeights` as the parameters of Transformers' own experts modules."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.formats import PackedWeights, quantize
from moefuse.nn._float_experts import gating_of, is_stock_experts, require_quantizable, stack_names
from moefuse.nn._quantized_state import saved_version, take_version_1


class Stack(NamedTuple):
    """One of the two parameters of such a module."""

    module: Any
    attribute: str

    @property
    def weights(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def transposed(self) -> bool:
        return getattr(self.module, "is_transposed", True)  # Llama 4 does not say so, and is.

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.weights.shape
        return (experts, columns, rows) if self.transposed else (experts, rows, columns)

    @property
    def parts(self) -> int:
        """2 if the outputs are a gate half and an up half. It raises if moefuse does not fuse the activation."""
        interleaved = gating_of(self.module).get("interleaved")
        return 2 if self.attribute == "gate_up_proj" and not interleaved else 1

    def turn(self, weights: Any) -> Any:
        """From the module's order of axes to [E, out, in], or back."""
        return weights.mT if self.transposed else weights

    def quantize(self, weights: Tensor, activation_bits: int = 16, **options: Any) -> Any:
        """Weights that are laid out as this parameter is, packed."""
        require_quantizable(self.module, weights)
        packed = quantize(self.turn(weights), **options, parts=self.parts)
        return self.turn(packed.with_activation_bits(activation_bits))


def stacks_of(model: torch.nn.Module) -> dict[str, Stack]:
    """By the name of the parameter."""
    modules = [(f"{path}." if path else "", each) for path, each in model.named_modules() if is_stock_experts(each)]
    return {path + name: Stack(module, name) for path, module in modules for name in stack_names(module)}


def pack_weights(module: Any, **options: Any) -> None:
    """Quantises a module's weights in place, and freezes it."""
    for name in stack_names(module):
        stack = Stack(module, name)
        setattr(module, name, torch.nn.Parameter(stack.quantize(stack.weights, **options)))
    module.requires_grad_(False)
    module.register_load_state_dict_pre_hook(_read_version_1)


def unpack_weights(module: torch.nn.Module, trainable: bool) -> None:
    """Gives a module float weights in place of any packed ones."""
    for name, weights in list(module.named_parameters(recurse=False)):
        if isinstance(weights, PackedWeights):
            setattr(module, name, torch.nn.Parameter(weights.dequantize().contiguous(), trainable))


def _read_version_1(module: Any, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """Version 1 was that of a `QuantizedExperts` in the module's place."""
    if saved_version(state, prefix) != 1 or not isinstance(module.down_proj, PackedWeights):
        return
    del state[prefix + "format_version"]
    for key, name in zip(("gate_up_proj", "down_proj"), stack_names(module), strict=True):
        stack = Stack(module, name)
        packed = take_version_1(state, prefix + key, stack.turn(stack.weights))
        state[prefix + name] = stack.turn(packed.with_activation_bits(stack.weights.activation_bits))
        if f"{prefix}{key}_bias" in state:
            state[f"{prefix}{name}_bias"] = state.pop(f"{prefix}{key}_bias")
