"""Where the blocks of a block-sparse weight lie."""

import zlib
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from moefuse._library import native, require_tensors
from moefuse._sparse.checks import (
    check_shape,
    checked_block_size,
    checked_coords,
    checked_mask,
    checked_shape,
    coords_of_bsr,
)
from moefuse._sparse.columns import ColumnSums
from moefuse._sparse.constants import as_constant, on_device


class BlockSparseLayout:
    """Which blocks of a weight [C, K] exist, and in which order they are stored. A layout never changes.

    Args:
        mask: [C/b, K/b], NumPy or torch. A block exists where it is not zero.
        block_size: b, which is 8, 16, 32, 64 or 128.
        z_order: stores the blocks in Morton order, with c in the even bits; otherwise by k and then c.
    """

    __module__ = "moefuse"  # the path that pickles store

    def __init__(self, mask: Tensor | ArrayLike, block_size: int, z_order: bool = True) -> None:
        block_size = checked_block_size(block_size)
        mask = checked_mask(mask, block_size)
        coords = native().order_blocks(mask, block_size, bool(z_order))
        self._plan(coords, mask.shape[0] * block_size, mask.shape[1] * block_size, block_size)

    @classmethod
    def from_coords(cls, coords: Tensor | ArrayLike, shape: tuple[int, int], block_size: int) -> Self:
        """The layout of a weight of `shape` (C, K) whose block i lies at `coords[i]`, in any order."""
        block_size = checked_block_size(block_size)
        shape = checked_shape(shape, block_size)
        layout = cls.__new__(cls)
        layout._plan(checked_coords(coords, shape, block_size), *shape, block_size)
        return layout

    def _plan(self, coords: NDArray[np.int64], in_features: int, out_features: int, block_size: int) -> None:
        tables = native().plan_blocks(coords, block_size, in_features, out_features)
        self._sizes = (in_features, out_features, len(coords), block_size)
        self._key = np.concatenate([[in_features, out_features, block_size], coords.ravel()]).astype("<i8").tobytes()
        self._tables, self._coords = as_constant(tables), as_constant(coords)
        self._columns = ColumnSums(coords[:, 1], out_features // block_size)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """(C, K, blocks, b), as the operators in `torch.ops.moefuse` take them."""
        return self._sizes

    def tables(self, device: torch.device | str) -> Tensor:
        """What the kernels read, as those operators take it. Its format changes between versions: never store it."""
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return on_device(self._tables, device)

    @property
    def shape(self) -> tuple[int, int]:
        """(C, K)."""
        return self._sizes[:2]

    @property
    def blocks(self) -> int:
        return self._sizes[2]

    @property
    def block_size(self) -> int:
        return self._sizes[3]

    @property
    def w_shape(self) -> tuple[int, int, int]:
        return self.blocks, self.block_size, self.block_size

    @property
    def grid(self) -> tuple[int, int]:
        """(C/b, K/b)."""
        return self.shape[0] // self.block_size, self.shape[1] // self.block_size

    @property
    def density(self) -> float:
        return self.blocks / max(self.grid[0] * self.grid[1], 1)

    @property
    def checksum(self) -> int:
        """The CRC-32 of C, K, b and the coordinates, as little-endian int64."""
        return zlib.crc32(self._key)

    @cached_property
    def coords(self) -> Tensor:
        """[blocks, 2], int64, on the CPU: the (c, k) of each block. It is a copy, which the layout never reads."""
        return self._coords.clone()

    @property
    def mask(self) -> Tensor:
        """[C/b, K/b], bool, on the CPU."""
        mask = torch.zeros(self.grid, dtype=torch.bool, device="cpu")
        mask[self._coords.unbind(1)] = True
        return mask

    def to_dense(self, w: Tensor) -> Tensor:
        """[C, K], with zeros where there is no block."""
        self._check_w(w)
        blocks = w.new_zeros(*self.grid, self.block_size, self.block_size).index_put(self._places(w), w)
        return blocks.transpose(1, 2).reshape(self.shape)

    def from_dense(self, dense: Tensor) -> Tensor:
        """The blocks of `dense` [C, K] that this layout has."""
        check_shape("dense", dense, "[C, K]", self.shape)
        (rows, columns), size = self.grid, self.block_size
        return dense.reshape(rows, size, columns, size).transpose(1, 2)[self._places(dense)].contiguous()

    def to_bsr(self, w: Tensor) -> Tensor:
        """[C, K] in PyTorch's BSR format."""
        self._check_w(w)
        rows, columns = self._coords.unbind(1)
        order = torch.argsort(rows * self.grid[1] + columns)
        starts = torch.searchsorted(rows[order], torch.arange(self.grid[0] + 1, device="cpu"))
        return torch.sparse_bsr_tensor(
            starts, columns[order], w[order], self.shape, device=w.device, check_invariants=False
        )

    @classmethod
    def from_bsr(cls, bsr: Tensor) -> tuple[Self, Tensor]:
        """The layout and `w` of a matrix [C, K] in PyTorch's BSR format. The blocks come in Morton order."""
        require_tensors(bsr=bsr)
        if bsr.layout != torch.sparse_bsr or bsr.dim() != 2:
            raise ValueError(f"bsr must be a torch.sparse_bsr matrix, but is {bsr.layout} of shape {list(bsr.shape)}")
        w = bsr.values()
        if w.shape[1] != w.shape[2]:
            raise ValueError(f"bsr must have square blocks, but has {w.shape[1]} by {w.shape[2]}")
        size, coords = w.shape[1], coords_of_bsr(bsr)
        order = np.argsort(_morton_codes(coords))
        try:
            layout = cls.from_coords(coords[order], (bsr.shape[0], bsr.shape[1]), size)
        except ValueError as error:
            raise ValueError(f"bsr gives no layout: {error}") from None
        return layout, w[torch.from_numpy(order)].contiguous()

    def identity_init(
        self, scale: float = 1.0, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> Tensor:
        """A `w` with scale · I in each block where c mod (K/b) = k mod (C/b), and zeros in the others."""
        identity = torch.eye(self.block_size, dtype=dtype, device=device) * scale
        c, k = self._places(identity)
        rows, columns = self.grid
        return torch.where((c % columns == k % rows)[:, None, None], identity, 0)

    def prune(self, w: Tensor, gate: Tensor) -> tuple[Self, Tensor]:
        """Drops the blocks whose gate is 0, and folds the other gates into their blocks, which keep their order."""
        self._check_w(w)
        check_shape("gate", gate, "[blocks]", (self.blocks,))
        kept = (gate != 0).cpu()
        layout = self.from_coords(self._coords[kept], self.shape, self.block_size)
        exact = gate[kept].to(w.device)[:, None, None] * w[kept]
        folded = exact.to(w.dtype)
        if not w.is_meta and (folded.isinf() & exact.isfinite()).any():
            raise ValueError(f"gate · w is past the range of {w.dtype}: cast the weight to a wider type first")
        return layout, folded

    def l2_norms(self, w: Tensor, eps: float = 1e-12) -> Tensor:
        """[K], at least float32: sqrt(max(Σ w², eps)) over each output feature's column of the dense weight."""
        self._check_w(w)
        squares = w.to(torch.promote_types(w.dtype, torch.float32)).square().sum(1)
        return self._columns.sum(squares).flatten().clamp(min=eps).sqrt()

    def l2_normalize(self, w: Tensor, gain: Tensor | None = None, eps: float = 1e-12) -> Tensor:
        """Scales each output feature's weights to the length `gain` [K], or 1. It is differentiable."""
        scales = self.l2_norms(w, eps).reciprocal()
        if gain is not None:
            check_shape("gain", gain, "[K]", self.shape[1:])
            scales = scales * gain
        return (w * self._columns.spread(scales.view(self.grid[1], self.block_size)).unsqueeze(1)).to(w.dtype)

    def _places(self, beside: Tensor) -> tuple[Tensor, ...]:
        return on_device(self._coords, beside.device).unbind(1)

    def _check_w(self, w: Tensor) -> None:
        check_shape("w", w, "[blocks, b, b]", self.w_shape)

    def __eq__(self, other: object) -> bool:
        """Whether the same `w` stands for the same matrix in both."""
        return self._key == other._key if isinstance(other, BlockSparseLayout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_coords, (self._coords.numpy(), self.shape, self.block_size)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"BlockSparseLayout(shape={self.shape}, block_size={self.block_size}, blocks={self.blocks})"


def _morton_codes(coords: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.sum([((coords >> bit) & 1) @ [1, 2] << 2 * bit for bit in range(21)], axis=0)
