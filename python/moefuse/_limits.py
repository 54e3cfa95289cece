"""The limits on sizes, for the functions that copy an argument before a primitive checks it.

The primitives' own checks, in csrc/ops/check.h, are the whole ones. These spare a huge copy on the way there.
"""

import torch
from torch import Tensor

from moefuse._library import cast_type

MAX_GROUPS = 4096
MAX_RANK = 2**16
MAX_ROWS = 2**31 - 1
MAX_WIDTH = 2**30


def require_limit(name: str, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {what}, but the limit is {limit}")


def require_small_operands(**operands: Tensor) -> None:
    """Each is a matrix or a stack of them."""
    for name, operand in operands.items():
        limits = [("groups", MAX_GROUPS), ("rows", MAX_WIDTH), ("columns", MAX_WIDTH)][operand.dim() < 3 :]
        for size, (what, limit) in zip(operand.shape, limits, strict=False):
            require_limit(name, what, size, limit)


def cast_operands(autocast: torch.dtype, **operands: Tensor) -> list[Tensor]:
    """As `F.linear` would."""
    require_small_operands(**operands)
    return [operand.to(cast_type(operand, autocast)) for operand in operands.values()]
