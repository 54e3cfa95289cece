"""What all formats share: blocks of weights with one scale each, and codes of 4 bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: The kinds of code, as the kernels number them. The last two are integers in the order of the W8A8 and W4A8 kernels.
INT8, INT4, E2M1, NF4, E4M3, PREPACKED_INT8, PREPACKED_INT4 = range(1, 8)
BITS = {INT8: 8, INT4: 4, E2M1: 4, NF4: 4, E4M3: 8, PREPACKED_INT8: 8, PREPACKED_INT4: 4}

Block = tuple[int, int]
#: The longest side of a block that `Layout.to_int` has room for.
MAX_BLOCK = 2**24 - 1


class Layout(NamedTuple):
    """How a stack of matrices [out, in] is coded.

    With `parts` = 2 the rows are a gate half and an up half that were quantised apart: the blocks restart in the
    middle, and each half has its own outer scale.
    """

    element: int
    block_rows: int
    block_columns: int
    parts: int = 1

    def to_int(self) -> int:
        return self.element | self.parts << 4 | self.block_rows << 8 | self.block_columns << 32

    @classmethod
    def from_int(cls, number: int) -> "Layout":
        return cls(number & 15, number >> 8 & MAX_BLOCK, number >> 32, number >> 4 & 15)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return self.parts * -(-(rows // self.parts) // self.block_rows), -(-columns // self.block_columns)


class Format(NamedTuple):
    """A way to quantise. `encode` takes one float32 matrix, and gives its `codes`, `scale` and perhaps `outer`."""

    element: int
    block: Block
    scale_type: torch.dtype
    encode: Callable[[Tensor], dict[str, Tensor]]
    has_outer: bool = False


def largest_in_blocks(matrix: Tensor, block: Block) -> Tensor:
    """Each block's greatest magnitude. The last blocks may be ragged."""
    padded = F.pad(matrix.abs(), (0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))


def spread(per_block: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """Each block's value at all of its places in a matrix of this shape."""
    rows, columns = shape
    wide = per_block.repeat_interleave(min(block[1], columns), 1)[:, :columns]
    return wide if block[0] == 1 else wide.repeat_interleave(min(block[0], rows), 0)[:rows]


def in_steps(matrix: Tensor, step: Tensor, block: Block) -> Tensor:
    """The matrix over its blocks' scales. A block whose scale is zero or not finite gives zeros."""
    return (matrix / spread(step, block, matrix.shape)).nan_to_num(0, 0, 0)


def scale_values(scale: Tensor) -> Tensor:
    """Scales in float32. A byte is E8M0: 2^(s − 127), or NaN for 255."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte along the last axis, the earlier one in the low half."""
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def look_up(table: Sequence[float], pairs: Tensor) -> Tensor:
    """The float32 values of packed codes."""
    return torch.tensor(table, dtype=torch.float32, device=pairs.device)[unpack_nibbles(pairs).int()]
