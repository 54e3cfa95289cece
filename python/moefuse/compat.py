"""Other libraries' calls, answered by moefuse's operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moefuse._library import require_tensors
from moefuse._products.finalize import decode_scale, grouped_matmul_finalize_routing
from moefuse._products.grouped import grouped_mm

__all__ = ["gmm", "npu_grouped_matmul_finalize_routing"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The `grouped_gemm` package's `ops.gmm`, as MegaBlocks and Megatron call it.

    Multiplies the first `batch_sizes[0]` rows of a [M, K] by b[0], the next `batch_sizes[1]` by b[1], and so on.
    b is [E, K, N], or [E, N, K] with `trans_b`. The result is [M, N], zero in the rows past the last group.
    `batch_sizes` [E] may lie on the CPU or on a's device; neither makes the host wait for the GPU.
    """
    if a.dim() != 2:
        raise ValueError(f"a must be [M, K], got {list(a.shape)}")
    if b.dim() != 3 or b.shape[2 if trans_b else 1] != a.shape[1]:
        expected = f"[E, N, {a.shape[1]}]" if trans_b else f"[E, {a.shape[1]}, N]"
        raise ValueError(f"b must be {expected} with trans_b={trans_b}, got {list(b.shape)}")
    _check_batch_sizes(batch_sizes, groups=b.shape[0], rows=a.shape[0])

    # Only a copy to the GPU is ordered before the product without waiting for it.
    ends = batch_sizes.cumsum(0).to(a.device, non_blocking=a.is_cuda)
    return grouped_mm(a, b.mT if trans_b else b, offs=ends)


def _check_batch_sizes(batch_sizes: Tensor, groups: int, rows: int) -> None:
    if not isinstance(batch_sizes, Tensor):
        raise TypeError(f"batch_sizes must be a tensor, got {type(batch_sizes).__name__}")
    if batch_sizes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"batch_sizes must be int32 or int64, got {batch_sizes.dtype}")
    if batch_sizes.shape != (groups,):
        raise ValueError(
            f"batch_sizes must be [{groups}], one size for each matrix of b, got {list(batch_sizes.shape)}"
        )
    # Where the values cannot be read for free, grouped_mm deals with wrong ones.
    if batch_sizes.is_cpu and not torch.compiler.is_compiling():
        sizes = batch_sizes.tolist()
        if min(sizes, default=0) < 0:
            raise ValueError(f"batch_sizes must not be negative, got {min(sizes)}")
        if sum(sizes) > rows:
            raise ValueError(f"batch_sizes must sum to at most a's {rows} rows, got {sum(sizes)}")


def npu_grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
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
    """`torch_npu`'s call. It is `moefuse.grouped_matmul_finalize_routing`, except with int8 x and int4 w:

        z[m] = pertoken_scale[m] * (sum_k (x[m, k] - 8) * w[e, k] * scale[e] + bias[e] + offset[e] * sum_k x[m, k])

    There an int64 scale keeps only the bits 0xFFFFE000, and the weights are read twice.
    """
    require_tensors(x=x, w=w, group_list=group_list)
    if x.dtype == torch.int8 and w.dtype == torch.int32 and x.dim() == 2 and w.dim() >= 3:
        if scale is not None and scale.dtype == torch.int64:
            scale = decode_scale(scale & 0xFFFFE000)
        # One row of -8 for each expert gives what the shift of x adds, and the bias joins it.
        shifts, ones = x.new_full((len(w), x.shape[1]), -8), torch.ones(len(w), dtype=torch.int32, device=x.device)
        bias = grouped_matmul_finalize_routing(shifts, w, ones, scale=scale, bias=bias)
        # Anything of a wrong shape stays where it is, to be named in the error.
        if (
            pertoken_scale is not None
            and pertoken_scale.shape == x.shape[:1]
            and (logit is None or logit.shape == x.shape[:1])
        ):
            logit, pertoken_scale = pertoken_scale if logit is None else logit.float() * pertoken_scale, None
    return grouped_matmul_finalize_routing(
        x,
        w,
        group_list,
        scale=scale,
        bias=bias,
        offset=offset,
        pertoken_scale=pertoken_scale,
        shared_input=shared_input,
        logit=logit,
        row_index=row_index,
        dtype=dtype,
        shared_input_weight=shared_input_weight,
        shared_input_offset=shared_input_offset,
        output_bs=output_bs,
        group_list_type=group_list_type,
        tuning_config=tuning_config,
    )
