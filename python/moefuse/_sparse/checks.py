"""Checks of what a block-sparse layout is made from. Each comes before anything of that size is allocated."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from moefuse._library import native, require_tensors

BLOCK_SIZES = (8, 16, 32, 64, 128)
MAX_MASK_ENTRIES = 1 << 31


def checked_block_size(block_size: int) -> int:
    if not isinstance(block_size, int | np.integer) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 8, 16, 32, 64 or 128, but is {block_size!r}")
    return int(block_size)


def checked_mask(mask: Tensor | ArrayLike, block_size: int) -> NDArray[np.bool_]:
    mask = _shaped("mask", mask)
    if mask.ndim != 2:
        raise ValueError(f"mask must have shape [C/b, K/b], but has {list(mask.shape)}")
    if math.prod(mask.shape) > MAX_MASK_ENTRIES:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but the limit is {MAX_MASK_ENTRIES} entries. "
            "BlockSparseLayout.from_coords needs no mask."
        )
    _check_grid("mask", block_size, mask.shape[0] * block_size, mask.shape[1] * block_size, blocks=0)
    array = _as_array("mask", mask)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"mask must be an array or tensor of booleans or real numbers, but holds {array.dtype}")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError("mask must be zero or not zero for each block, but holds NaN")
    return np.ascontiguousarray(array != 0)


def checked_shape(shape: Any, block_size: int) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or [isinstance(size, int | np.integer) for size in shape] != [True, True]:
        raise ValueError(f"shape must be two integers, (C, K), but is {shape!r}")
    height, width = map(int, shape)
    _check_grid("shape", block_size, height, width, blocks=0)
    return height, width


def checked_coords(coords: Tensor | ArrayLike, shape: tuple[int, int], block_size: int) -> NDArray[np.int64]:
    """A copy. The planner checks its values."""
    coords = _shaped("coords", coords)
    if coords.shape[1:] != (2,):
        raise ValueError(f"coords must have shape [blocks, 2], but have {list(coords.shape)}")
    _check_grid("coords", block_size, *shape, blocks=len(coords))
    array = _as_array("coords", coords)
    if array.dtype.kind not in "iu":
        raise ValueError(f"coords must be integers, but are {coords.dtype}")
    return array.astype(np.int64, order="C")


def coords_of_bsr(bsr: Tensor) -> NDArray[np.int64]:
    starts, columns = _as_array("bsr", bsr.crow_indices()), _as_array("bsr", bsr.col_indices())
    counts, blocks = np.diff(starts), len(bsr.values())
    if starts[:1].tolist() != [0] or (counts < 0).any() or not starts[-1] == len(columns) == blocks:
        raise ValueError(f"bsr is damaged: its crow_indices must rise from 0 to its {blocks} blocks")
    return np.stack([np.arange(len(counts)).repeat(counts), columns], 1)


def check_shape(name: str, tensor: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    require_tensors(**{name: tensor})
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {list(shape)}, but has {list(tensor.shape)}")


def _check_grid(name: str, block_size: int, height: int, width: int, blocks: int) -> None:
    if max(abs(height), abs(width)) >= 1 << 63:
        raise ValueError(f"{name} does not fit: {height} by {width} features are past the limit")
    try:
        native().check_block_grid(block_size, height, width, blocks)
    except ValueError as error:
        raise ValueError(f"{name} does not fit: {error}") from None


def _shaped(name: str, values: Tensor | ArrayLike) -> Tensor | NDArray[Any]:
    """An array or a tensor stays as it is: it may be expanded or sparse, and far larger than its memory."""
    try:
        return values if isinstance(values, Tensor) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def _as_array(name: str, values: Tensor | NDArray[Any]) -> NDArray[Any]:
    if not isinstance(values, Tensor):
        return values
    if values.is_meta:
        raise ValueError(f"{name} must have values, but is on the meta device: make it with device='cpu'")
    values = values.detach().to_dense().cpu()
    is_narrow = values.is_floating_point() and values.itemsize < 4  # NumPy has no bfloat16.
    return (values.float() if is_narrow else values).numpy()
