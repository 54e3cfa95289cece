"""Where the blocks of a block-sparse weight lie."""

import operator
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from moefuse._constants import on_device
from moefuse._library import native, require_tensors

BLOCK_SIZES = (8, 16, 32, 64, 128)


def checked_block_size(block_size: int) -> int:
    if not isinstance(block_size, int | np.integer) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 8, 16, 32, 64 or 128, but is {block_size!r}")
    return int(block_size)


def _as_array(name: str, values: Tensor | ArrayLike) -> NDArray[Any]:
    if isinstance(values, Tensor):
        if values.is_meta:
            raise ValueError(f"{name} must have values, but is on the meta device")
        values = values.detach().to_dense().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()  # NumPy has no bfloat16.
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None


def _checked_mask(mask: Tensor | ArrayLike) -> NDArray[np.bool_]:
    array = _as_array("mask", mask)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"mask must be an array or tensor of booleans or real numbers, but holds {array.dtype}")
    if array.ndim != 2:
        raise ValueError(f"mask must have shape [C/b, K/b], but has {list(array.shape)}")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError("mask must be zero or not zero for each block, but holds NaN")
    return np.ascontiguousarray(array != 0)


class BlockSparseLayout:
    """Which blocks of a weight [C, K] exist, and in which order they are stored. A layout never changes.

    Args:
        mask: [C/b, K/b], NumPy or torch. A block exists where it is not zero.
        block_size: b, which is 8, 16, 32, 64 or 128.
        z_order: stores the blocks in Morton order, with c in the even bits; otherwise by k and then c.
    """

    def __init__(self, mask: Tensor | ArrayLike, block_size: int, z_order: bool = True) -> None:
        block_size, mask = checked_block_size(block_size), _checked_mask(mask)
        rows, columns = mask.shape
        self._plan(
            native().order_blocks(mask, block_size, z_order), rows * block_size, columns * block_size, block_size
        )

    @classmethod
    def from_coords(cls, coords: Tensor | ArrayLike, shape: tuple[int, int], block_size: int) -> Self:
        """The layout of a weight of `shape` (C, K) whose block i lies at `coords[i]`, in any order."""
        array = _as_array("coords", coords)
        if array.dtype.kind not in "iu" or array.shape[1:] != (2,):
            raise ValueError(f"coords must be integers [blocks, 2], but are {array.dtype} {list(array.shape)}")
        if len(shape) != 2:
            raise ValueError(f"shape must be (C, K), but is {shape}")
        layout = cls.__new__(cls)
        in_features, out_features = map(operator.index, shape)
        layout._plan(array.astype(np.int64, order="C"), in_features, out_features, checked_block_size(block_size))
        return layout

    def _plan(self, coords: NDArray[np.int64], in_features: int, out_features: int, block_size: int) -> None:
        tables = native().plan_blocks(coords, block_size, in_features, out_features)
        self._sizes = (in_features, out_features, len(coords), block_size)
        self._key = (self._sizes, coords.tobytes())
        with torch.inference_mode(False):  # Backward may save them.
            self._tables, self._coords = torch.from_numpy(tables), torch.from_numpy(coords)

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
        _check_shape("dense", dense, "[C, K]", self.shape)
        rows, columns = self.grid
        return (
            dense.reshape(rows, self.block_size, columns, self.block_size)
            .transpose(1, 2)[self._places(dense)]
            .contiguous()
        )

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
        """The layout and `w` of a matrix [C, K] in PyTorch's BSR format. The blocks keep its order."""
        require_tensors(bsr=bsr)
        if bsr.layout != torch.sparse_bsr or bsr.dim() != 2:
            raise ValueError(f"bsr must be a torch.sparse_bsr matrix, but is {bsr.layout} of shape {list(bsr.shape)}")
        w = bsr.values()
        if w.shape[1] != w.shape[2]:
            raise ValueError(f"bsr must have square blocks, but has {w.shape[1]} by {w.shape[2]}")
        starts, columns = _as_array("bsr", bsr.crow_indices()), _as_array("bsr", bsr.col_indices())
        counts = np.diff(starts)
        if starts[:1].tolist() != [0] or (counts < 0).any() or not starts[-1] == len(columns) == len(w):
            raise ValueError(f"bsr is damaged: its crow_indices must rise from 0 to its {len(w)} blocks")
        coords = np.stack([np.arange(len(counts)).repeat(counts), columns], 1)
        layout = cls.from_coords(coords, (bsr.shape[0], bsr.shape[1]), w.shape[1])
        return layout, w.clone(memory_format=torch.contiguous_format)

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
        _check_shape("gate", gate, "[blocks]", (self.blocks,))
        kept = (gate != 0).cpu()
        layout = self.from_coords(self._coords[kept], self.shape, self.block_size)
        return layout, (gate[kept].to(w.device)[:, None, None] * w[kept]).to(w.dtype)

    def l2_normalize(self, w: Tensor, gain: Tensor | None = None, eps: float = 1e-12) -> Tensor:
        """Scales each output feature's weights to the length `gain` [K], or 1. It is differentiable.

        w · gain / sqrt(max(Σ w², eps)), with the sum over that feature's column of the dense weight.
        """
        self._check_w(w)
        wide = w.to(torch.promote_types(w.dtype, torch.float32))
        _, k = self._places(w)
        # Unlike index_add, an accumulating index_put sums in a fixed order on CUDA.
        sums = wide.new_zeros(self.grid[1], self.block_size).index_put((k,), wide.square().sum(1), accumulate=True)
        scales = sums.clamp(min=eps).rsqrt()
        if gain is not None:
            _check_shape("gain", gain, "[K]", self.shape[1:])
            scales = scales * gain.reshape(scales.shape)
        return (wide * scales[k].unsqueeze(1)).to(w.dtype)

    def _places(self, beside: Tensor) -> tuple[Tensor, ...]:
        return on_device(self._coords, beside.device).unbind(1)

    def _check_w(self, w: Tensor) -> None:
        _check_shape("w", w, "[blocks, b, b]", self.w_shape)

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


def _check_shape(name: str, tensor: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    require_tensors(**{name: tensor})
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {list(shape)}, but has {list(tensor.shape)}")
