"""Integers by output column: signed [E, in, out] with scales [E, groups, out], gate and up columns alternating.

The kernels for int8 activations read this order, prepacked, and state dicts of version 1 hold it.
"""

import torch
from torch import Tensor

from moefuse import quant
from moefuse.formats._blocks import pack_nibbles, unpack_nibbles


def alternate(halves: Tensor, parts: int = 2) -> Tensor:
    """[E, out, ...], whose outputs come in `parts` runs, with one of each run in turn."""
    return halves.unflatten(1, (parts, halves.shape[1] // parts)).transpose(1, 2).flatten(1, 2)


def separate(alternating: Tensor, parts: int = 2) -> Tensor:
    """The reverse of `alternate`."""
    return alternating.unflatten(1, (alternating.shape[1] // parts, parts)).transpose(1, 2).flatten(1, 2)


def to_columns(codes: Tensor, scale: Tensor, bits: int, parts: int) -> tuple[Tensor, Tensor]:
    def convert(expert: Tensor) -> Tensor:
        unsigned = alternate(expert if bits == 8 else unpack_nibbles(expert), parts).mT
        signed = (unsigned - 2 ** (bits - 1)).view(torch.int8)
        return signed if bits == 8 else quant._pack(signed)

    return torch.cat([convert(each) for each in codes.split(1)]), alternate(scale, parts).mT.contiguous()


def from_columns(columns: Tensor, scale: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    def convert(expert: Tensor) -> Tensor:
        if expert.dtype == torch.int8:
            return separate(expert.mT, parts).view(torch.uint8) ^ 128
        return pack_nibbles(separate(quant.unpack_int4(expert).mT, parts) + 8)

    return torch.cat([convert(each) for each in columns.split(1)]).contiguous(), separate(scale.mT, parts).contiguous()
