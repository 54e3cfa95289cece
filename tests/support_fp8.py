"""Calls of the layer in FP8."""

import dataclasses

import pytest
import torch

from support import has_hopper_kernels

TOLERANCE = 0.1  # Each E4M3 operand is off by 0.027, and a gradient passes through five or six.


def require_fp8(device):
    if torch.device(device).type == "cuda" and not has_hopper_kernels():
        pytest.skip("FP8 needs a Hopper GPU")


def error_of(got, want):
    return ((got.to(want) - want).norm() / want.norm()).item()


def in_fp8(case):
    require_fp8(case.grad.device)

    def exact(precision, **arguments):
        return case.reference(**arguments)

    return dataclasses.replace(case.but(precision="fp8"), reference=exact, tolerance=TOLERANCE)
