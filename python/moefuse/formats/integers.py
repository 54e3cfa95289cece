"""int8 and int4: an unsigned code less a zero point, times a scale for each output or each group of its inputs."""

from functools import partial

import torch
from torch import Tensor

from moefuse.formats._blocks import INT4, INT8, Block, Format, in_steps, largest_in_blocks, pack_nibbles, unpack_nibbles


def encode(matrix: Tensor, bits: int, block: Block) -> dict[str, Tensor]:
    """Symmetric: to ±127 or ±7 steps around the middle code."""
    middle = 2 ** (bits - 1)
    scale = largest_in_blocks(matrix, block) / (middle - 1)
    codes = in_steps(matrix, scale, block).round().clamp(1 - middle, middle - 1) + middle
    return {"codes": codes.to(torch.uint8) if bits == 8 else pack_nibbles(codes), "scale": scale}


def decode(codes: Tensor, bits: int, zero: Tensor | None = None) -> Tensor:
    """The codes' values, before their scales. The zero point is the middle code unless one is given for each."""
    return (codes if bits == 8 else unpack_nibbles(codes)).float() - (2 ** (bits - 1) if zero is None else zero)


def format_of(bits: int, group_size: int | None, inputs: int) -> Format:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, but is {bits}")
    if group_size is not None and (group_size <= 0 or group_size % 32 or inputs % group_size or inputs == 0):
        raise ValueError(f"group_size must be a multiple of 32 that divides the {inputs} inputs, but is {group_size}")
    block = (1, group_size or max(inputs, 1))
    return Format(INT8 if bits == 8 else INT4, block, torch.float32, partial(encode, bits=bits, block=block))
