"""Moving tokens to the ranks that hold their experts, and the results back. Each move is the other's gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Move = Callable[[Tensor], Tensor]


def destinations(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """Whether each token needs each rank: bool [T, ranks], from ids [T, k] in which -1 skips."""
    owners = expert_ids.long() // experts_per_rank
    needs = expert_ids.new_zeros((len(expert_ids), 1 + ranks), dtype=torch.bool)
    return needs.scatter_(1, 1 + owners, True)[:, 1:]


class Exchange:
    """One call's traffic. A row is a token's copy for one rank; rows leave in order of rank, then of token."""

    def __init__(self, group: dist.ProcessGroup, needs: Tensor, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        # Sorting finds what `nonzero` would, without waiting for the device to count it.
        places = needs.T.flatten().byte().argsort(descending=True, stable=True)[: sum(sent)]
        self._token_of_row = places % max(len(needs), 1)
        self._rows_by_token = self._token_of_row.argsort(stable=True)
        copies = needs.sum(1)
        self._token_starts = copies.cumsum(0) - copies

    def dispatch(self, tokens: Tensor) -> Tensor:
        """From this rank's tokens [T, n] to the rows that the ranks have for it."""
        rows: Tensor = _LinearMap.apply(tokens, self._dispatch, self._combine)
        return rows

    def combine(self, rows: Tensor) -> Tensor:
        """Sends rows back to where they came from, and sums those of each token."""
        tokens: Tensor = _LinearMap.apply(rows, self._combine, self._dispatch)
        return tokens

    def _dispatch(self, tokens: Tensor) -> Tensor:
        return self._all_to_all(tokens.index_select(0, self._token_of_row), self._sent, self._received)

    def _combine(self, rows: Tensor) -> Tensor:
        rows = self._all_to_all(rows, self._received, self._sent)
        if rows.numel() == 0:
            return rows.new_zeros(len(self._token_starts), rows.shape[1])
        # Unlike `index_add_`, this sums in fp32 and in a fixed order.
        return F.embedding_bag(self._rows_by_token, rows, self._token_starts, mode="sum")

    def _all_to_all(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        arrivals = rows.new_empty(sum(arriving), rows.shape[1])
        dist.all_to_all_single(arrivals, rows.contiguous(), arriving, leaving, group=self._group)
        return arrivals


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operand: Tensor, apply: Move, transposed: Move) -> Tensor:
        ctx.moves = transposed, apply
        return apply(operand)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Differentiable, for a second derivative to reach the experts, which refuse it, and not to pass them by.
        return _LinearMap.apply(grad, *ctx.moves), None, None
