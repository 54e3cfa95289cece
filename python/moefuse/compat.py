"""Other libraries' calls, answered by moefuse's operators."""

import torch
from torch import Tensor

from moefuse._grouped import grouped_mm

__all__ = ["gmm"]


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
