"""Grouped matrix products, one group at a time."""

from collections.abc import Iterable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ._types import product_type


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The definition of `moefuse.grouped_mm`."""
    dtype = out_dtype or product_type(mat_a)
    a, b = mat_a.to(dtype), mat_b.to(dtype)
    m, n = a.shape[-2], b.shape[-1]

    def multiply(lefts: Iterable[Tensor], rights: Iterable[Tensor]) -> list[Tensor]:
        return [
            F.linear(left, right.mT, None if bias is None else bias[e].to(dtype)).to(dtype)
            for e, (left, right) in enumerate(zip(lefts, rights, strict=True))
        ]

    if offs is None:  # [E, M, K] by [E, K, N]
        products = multiply(a, b)
    elif b.dim() == 3:  # [M, K] by [E, K, N]
        *groups, rest = _split(a, offs, axis=0)
        return torch.cat([*multiply(groups, b), a.new_zeros(rest.shape[0], n)], dim=0)
    elif a.dim() == 3:  # [E, M, K] by [K, N]
        *groups, rest = _split(b, offs, axis=1)
        return torch.cat([*multiply(a, groups), a.new_zeros(m, rest.shape[1])], dim=1)
    else:  # [M, K] by [K, N]
        products = multiply(_split(a, offs, axis=1)[:-1], _split(b, offs, axis=0)[:-1])
    return torch.stack(products) if products else a.new_zeros(0, m, n)


def grouped_addmm(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The definition of `moefuse.grouped_addmm`."""
    out_dtype = out_dtype or source.dtype
    real = torch.float64 if torch.float64 in (mat_a.dtype, source.dtype, out_dtype) else torch.float32
    a, b = (operand.to(product_type(operand)).to(real) for operand in (mat_a, mat_b))
    with torch.autocast(a.device.type, enabled=False):
        product = a @ b if offs is None else grouped_mm(a, b, offs=offs)

    out = (alpha.unsqueeze(-1) if isinstance(alpha, Tensor) else alpha) * product
    if isinstance(beta, Tensor):
        out = out + beta.unsqueeze(-1) * source.to(real)
    elif beta != 0:
        out = out + beta * source.to(real)
    return out.to(out_dtype)


def grouped_addmm_(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
) -> Tensor:
    """The definition of `moefuse.grouped_addmm_`."""
    return source.copy_(grouped_addmm(source, mat_a, mat_b, offs=offs, alpha=alpha, beta=beta))


def _split(matrix: Tensor, offs: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Each group's part of `matrix`, and lastly the part that belongs to no group."""
    bounds = [0, *offs.tolist(), matrix.shape[axis]]
    return matrix.split([end - start for start, end in pairwise(bounds)], dim=axis)
