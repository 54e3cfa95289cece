"""Block FP8: E4M3 times a float32 scale for each 128 × 128 weights."""

import torch
from torch import Tensor

from moefuse.formats._blocks import E4M3, Format, in_steps, largest_in_blocks

BLOCK = (128, 128)


def encode(matrix: Tensor) -> dict[str, Tensor]:
    scale = largest_in_blocks(matrix, BLOCK) / 448
    codes = in_steps(matrix, scale, BLOCK).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"codes": codes.view(torch.uint8), "scale": scale}


def decode(codes: Tensor) -> Tensor:
    """The codes' values, before their scales."""
    return codes.view(torch.float8_e4m3fn).float()


FORMAT = Format(E4M3, BLOCK, torch.float32, encode)
