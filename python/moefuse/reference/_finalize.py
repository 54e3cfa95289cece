"""The grouped product with the routing finalised, one expert at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse.quant import unpack_int4


def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    dtype: torch.dtype | None = None,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    output_bs: int = 0,
    group_list_type: int = 1,
    tuning_config: Sequence[int] | None = None,
) -> Tensor:
    """The definition of `moefuse.grouped_matmul_finalize_routing`, for w in the plain layout."""
    real = torch.promote_types(x.dtype, torch.float32)
    w = unpack_int4(w) if w.dtype == torch.int32 else w
    if x.dtype == torch.int8:
        scale = scale.int().view(torch.float32) if scale is not None and scale.dtype == torch.int64 else scale
        x, w = x.double(), w * _along_k(scale, w, 1) + _along_k(offset, w, 0)
    elif not w.is_floating_point():
        w = ((w + _along_k(antiquant_offset, w, 0)) * _along_k(antiquant_scale, w, 1)).to(x.dtype)

    y = x.new_zeros(output_bs or len(x), w.shape[2], dtype=real)
    if shared_input is not None:
        below = len(y) - shared_input_offset - len(shared_input)
        y = y + shared_input_weight * F.pad(shared_input.to(real), (0, 0, shared_input_offset, below))

    all_rows = torch.arange(len(x), device=x.device)
    row_index = all_rows if row_index is None else row_index
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    for e, rows in enumerate(all_rows.tensor_split(ends)[:-1]):
        rows = rows[(row_index[rows] >= 0) & (row_index[rows] < len(y))]
        z = (x[rows] @ w[e]).to(real)
        z = z if pertoken_scale is None else pertoken_scale[rows, None] * z
        z = z if bias is None else z + bias[e]
        z = z if logit is None else logit[rows, None] * z
        y = y.index_add(0, row_index[rows], z.to(real))
    return y.to(dtype or real)


def _along_k(factors: Tensor | None, w: Tensor, absent: float) -> Tensor:
    """Scales or offsets, [E, N] or [E, G, N], for each element of w, in fp64."""
    if factors is None:
        return torch.full_like(w, absent, dtype=torch.float64)
    factors = factors if factors.dim() == 3 else factors[:, None]
    return factors.double().repeat_interleave(w.shape[1] // factors.shape[1], dim=1)
