"""The arguments of the layer's operators, by name. csrc/ops/layer/layer.h and backward.h have the same fields."""

from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from moefuse.formats.packed import PackedWeights


class Layer(NamedTuple):
    """What forward and backward share. Operators take it flat, since a list of tensors would double a call's cost."""

    x: Tensor
    offs: Tensor | None
    expert_weights: Tensor | None

    gate_up: Tensor
    gate_up_scale: Tensor | None
    gate_up_zero: Tensor | None
    gate_up_outer: Tensor | None
    gate_up_format: int
    gate_up_bias: Tensor | None
    gate_up_lora_a: Tensor | None
    gate_up_lora_b: Tensor | None
    gate_up_cast: Tensor | None
    gate_up_cast_scale: Tensor | None

    up: Tensor | None
    up_scale: Tensor | None
    up_zero: Tensor | None
    up_outer: Tensor | None
    up_format: int

    down: Tensor
    down_scale: Tensor | None
    down_zero: Tensor | None
    down_outer: Tensor | None
    down_format: int
    down_bias: Tensor | None
    down_lora_a: Tensor | None
    down_lora_b: Tensor | None
    down_cast: Tensor | None
    down_cast_scale: Tensor | None

    activation: int
    interleaved: bool
    limit: float | None
    alpha: float
    scale_inputs: bool
    max_rows: int | None
    fp8: bool
    tf32: bool
    autocast: torch.dtype | None


class ForwardOnly(NamedTuple):
    """What follows the `Layer` in forward."""

    expert_ids: Tensor | None
    shared: Tensor | None
    shared_weight: float
    keep_h: bool
    deterministic: bool


class Kept(NamedTuple):
    """What forward returns after its output, and backward takes after the gradient of that."""

    h: Tensor
    plan: Tensor
    gate_up_thin: Tensor
    down_thin: Tensor


#: The stacks of weights.
STACKS = ("gate_up", "up", "down")
#: The fields that have gradients, in the order of backward's results.
LEAVES = ("x", "expert_weights", *STACKS, "gate_up_bias", "down_bias")
LEAVES += ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")  # type: ignore[assignment]
#: Where each field stands among forward's arguments.
PLACES = {name: place for place, name in enumerate(Layer._fields + ForwardOnly._fields)}
#: Those of the layer's tensors.
TENSOR_PLACES = {name: PLACES[name] for name, kind in get_type_hints(Layer).items() if kind in (Tensor, Tensor | None)}


def split(arguments: tuple[Any, ...]) -> tuple[Layer, tuple[Any, ...]]:
    """An operator's arguments, as the layer and those that follow."""
    return Layer._make(arguments[: len(Layer._fields)]), arguments[len(Layer._fields) :]


def matrices(weights: Tensor | None) -> tuple[Any, Any, Any, Any, int]:
    """The five fields of a stack of weights."""
    return weights.operand() if isinstance(weights, PackedWeights) else (weights, None, None, None, 0)
