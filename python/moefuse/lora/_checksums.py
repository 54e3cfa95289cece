"""Tells by their values which tensors have changed: fused optimisers and writes to `.data` leave no other trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 1 << 22  # Elements at a time, which bounds the temporaries.


@dataclass(frozen=True)
class Checksums:
    """A tensor's shape, and a checksum for each type that it may be cast to. A cast does not count as a change."""

    shape: tuple[int, ...] | None
    sums: dict[torch.dtype, int]  # Empty if the values could not be seen.

    @classmethod
    def of(cls, tensor: Tensor) -> "Checksums":
        is_cast = tensor.is_floating_point() and tensor.itemsize > 1
        dtypes = dict.fromkeys([tensor.dtype, *([torch.bfloat16, torch.float16] if is_cast else [])])
        return cls(shape_of(tensor), {dtype: _checksum(tensor, dtype) for dtype in dtypes if has_values(tensor)})

    def match(self, tensor: Tensor) -> bool:
        return any(_fits(tensor, dtype) and _checksum(tensor, dtype) == known for dtype, known in self.sums.items())


def shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """That of the whole tensor, if this is a shard. The first FSDP does not tell it."""
    return None if getattr(tensor, "_fsdp_flattened", False) else tuple(getattr(tensor, "ds_shape", tensor.shape))


def has_values(tensor: Any) -> bool:
    """False for a tensor that is packed, sharded or offloaded."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return is_plain and not hasattr(tensor, "ds_shape") and not getattr(tensor, "_fsdp_flattened", False)


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or all(torch.equal(part.to(dtype).to(part), part) for part in _chunks(tensor))


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """The sum of the 64-bit words, modulo 2⁶⁴. Each has an odd factor of its own, so that their order counts.

    A product's high half is folded into its low one, or else two changed signs could cancel.
    """
    total, start = torch.zeros((), dtype=torch.int64, device=tensor.device), 1
    for part in _chunks(tensor):
        data = part.to(dtype).contiguous().view(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = F.pad(data, (0, 8 - len(data) % 8))[: (len(data) + 7) // 8 * 8]
        words = data.view(torch.int64)
        products = torch.arange(start, start := start + 2 * len(words), 2, device=words.device).mul_(words)
        total += products.bitwise_xor_(products >> 32).sum()
    return int(total)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views, which depend on the shape alone."""
    if tensor.numel() <= _CHUNK:
        yield from [tensor.detach()] if tensor.numel() else []
    else:
        rows = _CHUNK * len(tensor) // tensor.numel()
        for part in tensor.detach().split(rows) if rows else tensor.detach():
            yield from _chunks(part)
