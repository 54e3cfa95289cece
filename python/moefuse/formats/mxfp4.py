"""MXFP4: E2M1 times a power of two for each 32 inputs."""

import torch
from torch import Tensor

from moefuse.formats._blocks import E2M1, Format, in_steps, largest_in_blocks, look_up, pack_nibbles, scale_values

BLOCK = (1, 32)
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_VALUES = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))


def round_to_e2m1(values: Tensor) -> Tensor:
    """The packed codes of the nearest values. A tie goes to the even code."""
    size = values.abs()
    # The steps are 1/2 below 2, 1 below 4, and then 2.
    code = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round().clamp(max=7)
    return pack_nibbles(code + 8 * (values < 0))


def encode(matrix: Tensor) -> dict[str, Tensor]:
    largest = largest_in_blocks(matrix, BLOCK)
    # This puts the largest in (3.5, 7]. Up to 7, clipping it to 6 costs less than a scale twice as coarse.
    fraction, exponent = torch.frexp(largest)
    biased = (exponent + (fraction > 7 / 8) + 124).clamp(min=1)
    scale = biased.where(largest.isfinite(), 255).to(torch.uint8)
    return {"codes": round_to_e2m1(in_steps(matrix, scale_values(scale), BLOCK)), "scale": scale}


def decode(codes: Tensor) -> Tensor:
    """The codes' values, before their scales."""
    return look_up(_VALUES, codes)


FORMAT = Format(E2M1, BLOCK, torch.uint8, encode)
