"""The NZ layout: a matrix cut into narrow bands of columns, each stored as a stack of 16-row tiles."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._library import require_tensors

__all__ = ["from_nz", "to_nz"]

_TILE_ROWS = 16


def to_nz(t: Tensor) -> Tensor:
    """Copies [..., R, C] into [..., ⌈C/C0⌉, ⌈R/16⌉, 16, C0], padded with zeros.

    Element (r, c) goes to [c // C0, r // 16, r % 16, c % C0]. C0 is 16 for float types, 32 for int8, and 8 for int32
    words of int4.
    """
    band = _band_width(t)
    if t.dim() < 2:
        raise ValueError(f"t must be [..., R, C], but is {list(t.shape)}")
    *batch, rows, columns = t.shape
    tiles, bands = _ceil_div(rows, _TILE_ROWS), _ceil_div(columns, band)
    padded = F.pad(t, (0, bands * band - columns, 0, tiles * _TILE_ROWS - rows))
    return padded.reshape(*batch, tiles, _TILE_ROWS, bands, band).movedim(-2, -4).contiguous()


def from_nz(t: Tensor, shape: Sequence[int]) -> Tensor:
    """Copies the matrices back out of `to_nz`'s result. `shape` is (R, C), or the whole shape [..., R, C]."""
    band = _band_width(t)
    if t.dim() < 4 or t.shape[-2:] != (_TILE_ROWS, band):
        raise ValueError(f"t must be [..., bands, tiles, {_TILE_ROWS}, {band}] in {t.dtype}, but is {list(t.shape)}")
    *batch, bands, tiles = t.shape[:-2]
    if len(shape) < 2 or list(shape[:-2]) not in ([], batch):
        raise ValueError(f"shape must be (R, C), alone or after t's leading axes {batch}, but is {list(shape)}")
    rows, columns = shape[-2:]
    height, width = tiles * _TILE_ROWS, bands * band
    if not (0 <= rows <= height and 0 <= columns <= width):
        raise ValueError(f"shape must lie within the {height} x {width} elements of t, but is {list(shape)}")
    padded = t.movedim(-4, -2).reshape(*batch, height, width)
    return padded[..., :rows, :columns].clone(memory_format=torch.contiguous_format)


def _band_width(t: Tensor) -> int:
    require_tensors(t=t)
    if t.is_floating_point():
        return 16
    if t.dtype not in (torch.int8, torch.int32):
        raise TypeError(f"t must have a float type, int8 or int32, but has {t.dtype}")
    return 32 // t.dtype.itemsize


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
