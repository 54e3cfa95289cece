"""NF4: a NormalFloat code, as QLoRA defines it, times the greatest magnitude of each 64 inputs."""

import torch
from torch import Tensor

from moefuse.formats._blocks import NF4, Format, in_steps, largest_in_blocks, look_up, pack_nibbles

BLOCK = (1, 64)
# Quantiles of the normal distribution, scaled to [-1, 1].
_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def encode(matrix: Tensor) -> dict[str, Tensor]:
    scale, values = largest_in_blocks(matrix, BLOCK), matrix.new_tensor(_VALUES)
    codes = torch.bucketize(in_steps(matrix, scale, BLOCK), (values[:-1] + values[1:]) / 2, out_int32=True)
    return {"codes": pack_nibbles(codes), "scale": scale}


def decode(codes: Tensor) -> Tensor:
    """The codes' values, before their scales."""
    return look_up(_VALUES, codes)


FORMAT = Format(NF4, BLOCK, torch.float32, encode)
