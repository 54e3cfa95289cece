"""The stored form of a block-sparse layer, which docs/block-sparse.md describes. The planner's tables stay out."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moefuse._sparse.layout import BlockSparseLayout

FORMAT_VERSION = 1
# Each is also the path of an attribute of the layer, which torch.distributed.checkpoint demands of a key.
LAYOUT_KEYS = ("format_version", "layout.shape", "layout.block_size", "layout.coords", "layout.checksum")


def parameter_shapes(layout: BlockSparseLayout) -> dict[str, tuple[int, ...]]:
    return {"weight": layout.w_shape, "bias": layout.shape[1:], "gate": (layout.blocks,), "gain": layout.shape[1:]}


def stored_layout(layout: BlockSparseLayout) -> dict[str, NDArray[np.int64]]:
    values = FORMAT_VERSION, layout.shape, layout.block_size, layout._coords.numpy(), layout.checksum
    return {key: np.array(value, np.int64) for key, value in zip(LAYOUT_KEYS, values, strict=True)}


def read_layout(state: Mapping[str, Any], prefix: str) -> BlockSparseLayout:
    """Raises RuntimeError, as `load_state_dict` does for its own reasons, unless the layout is whole and sound."""
    version = _integers(state, prefix + "format_version", ()).item()
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"{prefix}format_version is {version}, but this moefuse reads block-sparse layers up to version "
            f"{FORMAT_VERSION}. Upgrade moefuse to load it."
        )
    if version < 1:
        raise RuntimeError(f"{prefix}format_version is damaged: there is no version {version}")
    shape = _integers(state, prefix + "layout.shape", (2,))
    block_size, checksum = (int(_integers(state, f"{prefix}layout.{name}", ())) for name in ("block_size", "checksum"))
    coords = _integers(state, prefix + "layout.coords")
    try:
        layout = BlockSparseLayout.from_coords(coords, (int(shape[0]), int(shape[1])), block_size)
    except ValueError as error:
        raise RuntimeError(f"{prefix}layout is damaged: {error}") from None
    if layout.checksum != checksum:
        raise RuntimeError(f"{prefix}layout is damaged: its coords and sizes do not give its checksum")
    return layout


def check_parameters(state: Mapping[str, Any], prefix: str, layout: BlockSparseLayout, names: Collection[str]) -> None:
    """The state must have a fitting tensor for each of `names`, and no other parameter."""
    for name, shape in parameter_shapes(layout).items():
        if name in names:
            tensor = _tensor(state, prefix + name)
            if tensor.shape != shape or not tensor.is_floating_point():
                raise RuntimeError(
                    f"{prefix}{name} must be floats of shape {list(shape)} for its layout, but is {_describe(tensor)}"
                )
        elif prefix + name in state:
            raise RuntimeError(
                f"the state dict has {prefix}{name}, but this layer has no {name}. "
                "BlockSparseLinear.from_state_dict makes one that fits."
            )


def _tensor(state: Mapping[str, Any], key: str) -> Tensor:
    if key not in state:
        raise RuntimeError(f"the state dict lacks {key}, and a block-sparse layer loads whole or not at all")
    tensor = state[key]
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise RuntimeError(f"{key} must be a dense tensor, but is {getattr(tensor, 'layout', type(tensor).__name__)}")
    return tensor


def _integers(state: Mapping[str, Any], key: str, shape: tuple[int, ...] | None = None) -> Tensor:
    tensor = _tensor(state, key)
    if tensor.dtype not in (torch.int32, torch.int64) or (shape is not None and tensor.shape != shape):
        of_shape = "" if shape is None else f" of shape {list(shape)}"
        raise RuntimeError(f"{key} must be integers{of_shape}, but is {_describe(tensor)}")
    if tensor.is_meta:
        raise RuntimeError(f"{key} must have values, but is on the meta device")
    return tensor


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
