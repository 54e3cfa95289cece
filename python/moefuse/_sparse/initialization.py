"""Initial values for a block-sparse weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from moefuse._sparse.layout import BlockSparseLayout


def _default_bounds(layout: BlockSparseLayout) -> Tensor:
    """1/√fan_in for each block column, where only the inputs that reach it count; 0 if there are none."""
    fan_in = layout._coords[:, 1].bincount(minlength=layout.grid[1]) * layout.block_size
    return fan_in.float().rsqrt().nan_to_num(posinf=0)


def default_(w: Tensor, layout: BlockSparseLayout) -> None:
    w.uniform_(-1, 1).mul_(_default_bounds(layout)[layout._coords[:, 1], None, None].to(w.device))


def default_bias_(bias: Tensor, layout: BlockSparseLayout) -> None:
    bias.uniform_(-1, 1).mul_(_default_bounds(layout).repeat_interleave(layout.block_size).to(bias.device))


def identity_(w: Tensor, layout: BlockSparseLayout) -> None:
    w.copy_(layout.identity_init(dtype=w.dtype, device=w.device))


def orthogonal_(w: Tensor, layout: BlockSparseLayout) -> None:
    """Block columns that have the same rows form a dense matrix, which is drawn as `torch.nn.init.orthogonal_` does."""
    columns: dict[int, dict[int, int]] = {}
    for block, (c, k) in enumerate(layout._coords.tolist()):
        columns.setdefault(k, {})[c] = block
    alike: dict[tuple[int, ...], list[list[int]]] = {}
    for column in columns.values():
        rows = tuple(sorted(column))
        alike.setdefault(rows, []).append([column[c] for c in rows])

    size, real = layout.block_size, torch.promote_types(w.dtype, torch.float32)
    for rows, blocks in alike.items():
        matrix = torch.nn.init.orthogonal_(w.new_empty(len(rows) * size, len(blocks) * size, dtype=real))
        by_columns = matrix.view(len(rows), size, len(blocks), size).permute(2, 0, 1, 3)
        w[torch.tensor(blocks, device=w.device)] = by_columns.to(w.dtype)


def sharded_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Under FSDP a parameter takes its part of the first rank's values."""
    if not hasattr(parameter, "device_mesh"):
        return values
    from torch.distributed.tensor import distribute_tensor  # It would slow down `import moefuse`.

    return distribute_tensor(values, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]


INITIALISERS: dict[str, Callable[[Tensor, BlockSparseLayout], None]] = {
    "default": default_,
    "identity": identity_,
    "orthogonal": orthogonal_,
}
