"""The message with which each call begins: how many tokens will follow, and what the sender takes the call to be.

Every rank hears from every other, so all of them find a disagreement, or none does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moefuse.nn._recomputation import is_recomputing

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_swaps = ContextVar("swaps", default=0)  # How many of these messages the thread has sent.


class Terms(NamedTuple):
    """What the ranks must agree on. Types are positions in `FLOAT_TYPES`."""

    num_experts: int = 0
    hidden_size: int = 0
    intermediate_size: int = 0
    top_k: int = 0
    x_dtype: int = 0
    expert_weights_dtype: int = 0
    grad_enabled: int = 0
    trainable_weights: int = 0
    the_rest: int = 0  # a checksum


class Agreement(NamedTuple):
    sent: list[int]  # Tokens to each rank.
    received: list[int]  # Tokens from each rank.
    needs_grad: list[bool]  # Whether any rank needs the gradient of its x, and of its routing weights.


def shake_hands(group: dist.ProcessGroup, counts: Tensor, terms: Terms, needs_grad: Sequence[bool]) -> Agreement:
    """`counts` holds the number of tokens for each rank."""
    sent, received, failed, needs_dx, needs_dw, *columns, checksums = _swap(group, counts, [False, *needs_grad, *terms])
    if any(failed):
        ranks = [rank for rank, flag in enumerate(failed) if flag]
        raise ValueError(f"ranks {ranks} of the experts' group had wrong arguments or failed. Their errors say more")
    require_agreement(
        {
            name: [FLOAT_TYPES[value] for value in column] if name.endswith("dtype") else column
            for name, column in zip(Terms._fields[:-1], columns, strict=True)
        }
    )
    if odd := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise ValueError(
            f"ranks {odd} disagree with rank 0 on a weight's shape, type or requires_grad, on autocast, "
            "or on an option of the experts"
        )
    return Agreement(sent, received, [any(needs_dx), any(needs_dw)])


@contextmanager
def failing_together(group: dist.ProcessGroup, device: torch.device | str) -> Iterator[None]:
    """For code that leads to `shake_hands`. If it fails on the way, the ranks that wait there are told, and raise."""
    before = _swaps.get()
    try:
        yield
    except Exception:
        # A checkpoint ends its recomputation by an exception, which is no failure.
        if _swaps.get() == before and not is_recomputing():
            _swap(group, torch.zeros(group.size(), dtype=torch.int64, device=device), [True, False, False, *Terms()])
        raise


def require_agreement(values_by_rank: Mapping[str, Sequence[object]]) -> None:
    for name, values in values_by_rank.items():
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(f"the ranks disagree on {name}: rank 0 has {values[0]}, and rank {rank} has {value}")


@torch.compiler.disable
def _swap(group: dist.ProcessGroup, counts: Tensor, fields: Sequence[int]) -> list[list[int]]:
    """Sends each rank its count and the fields. Returns, by rank: the counts sent, those received, and each field."""
    same_for_all = torch.tensor(fields, device="cpu").to(counts.device, non_blocking=True).expand(len(counts), -1)
    outgoing = torch.column_stack([counts, same_for_all])
    incoming = torch.empty_like(outgoing)
    _swaps.set(_swaps.get() + 1)
    dist.all_to_all_single(incoming, outgoing, group=group)
    return torch.column_stack([counts, incoming]).T.tolist()  # The layer's one wait for the device.
