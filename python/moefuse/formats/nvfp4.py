"""NVFP4: E2M1 times an E4M3 scale for each 16 inputs, times a float32 scale for the matrix."""

import torch
from torch import Tensor

from moefuse.formats._blocks import E2M1, Format, in_steps, largest_in_blocks
from moefuse.formats.mxfp4 import decode, round_to_e2m1

__all__ = ["FORMAT", "decode", "encode"]

BLOCK = (1, 16)


def encode(matrix: Tensor) -> dict[str, Tensor]:
    largest = largest_in_blocks(matrix, BLOCK)
    outer = largest.amax() / (6 * 448)
    outer = outer.where(outer != 0, 1)
    scale = (largest / (6 * outer)).clamp(max=448).to(torch.float8_e4m3fn)
    return {"codes": round_to_e2m1(in_steps(matrix, scale.float() * outer, BLOCK)), "scale": scale, "outer": outer}


FORMAT = Format(E2M1, BLOCK, torch.float8_e4m3fn, encode, has_outer=True)
