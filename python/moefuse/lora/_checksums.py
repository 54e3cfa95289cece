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

    shape: tuple[int, ...]
    sums: dict[torch.dtype, int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Checksums":
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        dtypes = [tensor.dtype, *([torch.bfloat16, torch.float16] if is_wide else [])]
        return cls(tuple(tensor.shape), {dtype: _checksum(tensor, dtype) for dtype in dtypes})

    def match(self, tensor: Tensor) -> bool:
        return any(_fits(tensor, dtype) and _checksum(tensor, dtype) == known for dtype, known in self.sums.items())


def has_values(tensor: Any) -> bool:
    """False for a tensor that is packed, sharded or offloaded."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return is_plain and not hasattr(tensor, "ds_shape") and not getattr(tensor, "_fsdp_flattened", False)


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or all(torch.equal(part.to(dtype).to(part), part) for part in _chunks(tensor))


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """The sum of the 64-bit words, modulo 2⁶⁴. Each has an odd factor of its own, so that their order counts."""
    total, start = torch.zeros((), dtype=torch.int64, device=tensor.device), 1
    for part in _chunks(tensor):
        data = part.to(dtype).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = F.pad(data, (0, 8 - len(data) % 8))[: (len(data) + 7) // 8 * 8]
        words = data.view(torch.int64)
        total += torch.arange(start, start := start + 2 * len(words), 2, device=words.device).mul_(words).sum()
    return int(total)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel():
        yield from tensor.detach().contiguous().view(-1).split(_CHUNK)
