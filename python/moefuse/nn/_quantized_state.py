"""What a state dict of quantised experts says of itself, and the reading of version 1."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moefuse.formats import PackedWeights
from moefuse.formats._blocks import BITS, INT4, INT8, Layout
from moefuse.formats._columns import from_columns, separate

FORMAT_VERSION = 2


def header(options: Mapping[str, Any]) -> dict[str, Tensor]:
    """The entries that describe a state dict. They are tensors, so that safetensors can store them."""
    return {
        "format_version": torch.tensor(FORMAT_VERSION, dtype=torch.int32, device="cpu"),
        "options": torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8, device="cpu"),
    }


def saved_options(state: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    if prefix + "options" not in state:
        raise RuntimeError(f"the state dict lacks {prefix}options, which says how its experts are quantised")
    options: dict[str, Any] = json.loads(bytes(state[prefix + "options"].tolist()))
    return options


def saved_version(state: Mapping[str, Tensor], prefix: str) -> int | None:
    if prefix + "format_version" not in state:
        return None
    if (version := int(state[prefix + "format_version"])) > FORMAT_VERSION:
        raise RuntimeError(
            f"{prefix}format_version is {version}, but this moefuse reads quantised experts up to version "
            f"{FORMAT_VERSION}. Upgrade moefuse to load them."
        )
    return version


def require_like(key: str, saved: Tensor, dtype: torch.dtype, shape: tuple[int, ...], owner: str) -> None:
    if (saved.dtype, saved.shape) != (dtype, shape):
        raise RuntimeError(f"{key} must be {dtype} {list(shape)} for {owner}, but is {saved.dtype} {list(saved.shape)}")


def take_version_1(state: dict[str, Any], key: str, like: PackedWeights) -> PackedWeights:
    """Takes the stack `key` out of a state dict of version 1, and puts its bias in the order of `like`."""
    layout, (experts, outputs, inputs) = Layout.from_int(like.format), like.shape
    bits = BITS[layout.element]
    if like.activation_bits == 16 and (layout.element not in (INT8, INT4) or like.zero is not None):
        raise RuntimeError(f"{key} was saved as int8 or int4, but these experts are {like.describe()}")
    if missing := [name for name in (key, f"{key}_scale") if name not in state]:
        raise RuntimeError(f"the state dict lacks {missing[0]}")
    columns, scale = state.pop(key), state.pop(f"{key}_scale")
    words, word_type = (outputs, torch.int8) if bits == 8 else (outputs // 8, torch.int32)
    require_like(key, columns, word_type, (experts, inputs, words), f"bits={bits}")
    groups = layout.scale_shape(outputs, inputs)[1]
    require_like(f"{key}_scale", scale, torch.float32, (experts, groups, outputs), "this group_size")
    if f"{key}_bias" in state:
        state[f"{key}_bias"] = separate(state[f"{key}_bias"], layout.parts)
    format = layout._replace(element=INT8 if bits == 8 else INT4).to_int()
    return PackedWeights(like.shape, like.dtype, format, *from_columns(columns, scale, layout.parts))
