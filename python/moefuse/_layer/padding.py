"""Zeros that bring sizes to the multiples which the tensor cores need. A faulty argument is left for the checks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from moefuse._layer.arguments import Layer
from moefuse._limits import MAX_RANK, require_limit

MULTIPLE = 8


def pad_rank(a: Any, b: Any) -> tuple[Any, Any]:
    """An adapter's factors."""
    fit = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 3 and a.shape[1] == b.shape[2]
    if not fit or not (padding := -a.shape[1] % MULTIPLE):
        return a, b
    require_limit("an adapter", "as its rank", a.shape[1], MAX_RANK)
    return F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))


def needs_padding(layer: Layer) -> bool:
    """Whether H or I keeps a float layer from a GPU's tensor cores. Copying its weights costs far less."""
    if not layer.x.is_cuda or layer.down.dim() != 3 or layer.gate_up_format or layer.down_format or layer.fp8:
        return False
    _experts, hidden, units = layer.down.shape
    return hidden % MULTIPLE != 0 or units % MULTIPLE != 0


def pad_widths(layer: Layer, gated: bool) -> Layer | None:
    """The layer with H and I padded, or None if its shapes do not agree. A padded unit meets zeros in `down`."""
    _experts, hidden, units = layer.down.shape
    # An axis is (runs, units in a run, columns for a unit): gates and up values are two runs, unless they alternate.
    h = (1, units, 1) if not gated else (1, units, 2) if layer.interleaved else (2, units, 1)
    own = (1, units, 1) if layer.up is not None else h
    model, inner = (1, hidden, 1), (1, units, 1)
    axes: dict[str, tuple[Any, ...]] = {
        "x": (*[None] * (layer.x.dim() - 1), model),
        "gate_up": (None, own, model),
        "up": (None, own, model),
        "down": (None, model, inner),
        "gate_up_bias": (None, h),
        "gate_up_lora_a": (None, None, model),
        "gate_up_lora_b": (None, h, None),
        "down_bias": (None, model),
        "down_lora_a": (None, None, inner),
        "down_lora_b": (None, model, None),
    }
    given = {name: tensor for name in axes if (tensor := getattr(layer, name)) is not None}
    if not all(_fits(tensor, axes[name]) for name, tensor in given.items()):
        return None
    return layer._replace(**{name: _padded(tensor, axes[name]) for name, tensor in given.items()})  # type: ignore[arg-type]


def _fits(tensor: Any, axes: tuple[Any, ...]) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dim() != len(axes):
        return False
    return all(
        axis is None or size == axis[0] * axis[1] * axis[2] for size, axis in zip(tensor.shape, axes, strict=True)
    )


def _padded(tensor: Tensor, axes: tuple[Any, ...]) -> Tensor:
    apart, padding, joined = [], [], []  # type: ignore[var-annotated]
    for size, axis in zip(tensor.shape, axes, strict=True):
        runs, length, each = axis or (1, size, 1)
        extra = -length % MULTIPLE if axis else 0
        apart += [runs, length * each]
        padding = [0, extra * each, 0, 0, *padding]
        joined.append(runs * (length + extra) * each)
    return F.pad(tensor.reshape(apart), padding).reshape(joined) if any(padding) else tensor
