"""Dispatch, the local experts and combine, as a pipeline: one part of the tokens travels while another computes.

Each all-to-all is two autograd nodes, its start and its wait, and either is the other's gradient. Autograd runs nodes
in the reverse of the order that made them, so backward is the same pipeline from its other end.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse.distributed import _fp8

# More would leave less of the traffic bare, but cost more than that in smaller GEMMs and on the host.
PARTS = 2


class Link(NamedTuple):
    """All-to-alls within the process group of this name. The benchmark has a stand-in with the same two methods."""

    group_name: str

    def start(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        """The rows that will arrive. They must not be read before `wait`."""
        arrivals: Tensor = torch.ops._c10d_functional.all_to_all_single(rows, arriving, leaving, self.group_name)
        return arrivals

    def wait(self, arrivals: Tensor) -> Tensor:
        arrived: Tensor = torch.ops._c10d_functional.wait_tensor(arrivals)
        return arrived


def destinations(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """Whether each token needs each rank: bool [T, ranks], from ids [T, k] in which -1 skips."""
    owners = expert_ids.long() // experts_per_rank
    needs = expert_ids.new_zeros((expert_ids.shape[0], 1 + ranks), dtype=torch.bool)
    return needs.scatter(1, 1 + owners, True)[:, 1:]


def in_parts(per_token: Tensor, parts: int) -> Sequence[Tensor]:
    if parts == 1:
        return [per_token]
    return per_token.split([b - a for a, b in pairwise(len(per_token) * part // parts for part in range(parts + 1))])


def exchange(
    layer: Callable[[Tensor, Tensor, Tensor], Tensor],
    link: Link,
    inputs: tuple[Tensor, Tensor, Tensor],
    needs: Tensor,
    sent: list[list[int]],
    received: list[list[int]],
    experts_per_rank: int,
    in_fp8: bool = False,
) -> Tensor:
    """Has `layer` run on the `inputs`, x, ids and routing weights, on the ranks that they need, and sums the results.

    `sent` and `received` hold the numbers of rows, by part and rank. `in_fp8` is for x on its way out.
    """
    x, ids, weights = inputs
    parts, sizes = len(sent), [sum(rows) for rows in sent]
    copies, rank = _Copies.of(needs, parts, sum(sizes))
    # The shift puts other ranks' experts out of range, so the layer skips their slots.
    local_ids = ids.index_select(0, copies.token) - (rank * experts_per_rank).int()[:, None]
    columns = [each.split(sizes) if parts > 1 else [each] for each in (local_ids, copies.spread(weights))]
    x_parts, part_copies = in_parts(x, parts), copies.in_parts(sizes)
    ways = [_Way(link, leaving, arriving) for leaving, arriving in zip(sent, received, strict=True)]
    # These go ahead of all parts. Later, each would wait for a GEMM to free some multiprocessors, and hold up the rows.
    routing = [_start(way, *messages)() for way, *messages in zip(ways, *columns, strict=True)]

    def dispatch(part: int) -> Callable[[], list[Tensor]]:
        spread = part_copies[part].spread_in_fp8 if in_fp8 else part_copies[part].spread
        return _start(ways[part], spread(x_parts[part]))

    outbound, inbound = [dispatch(0)], []
    try:
        for part in range(parts):
            if part + 1 < parts:
                outbound.append(dispatch(part + 1))
            inbound.append(_start(ways[part].back(), layer(*outbound.pop(0)(), *routing[part])))
    except Exception:  # A checkpoint ends its recomputation by one. PyTorch would keep unawaited rows for ever.
        for arrivals in outbound + inbound:
            arrivals()
        raise
    sums = [each.sum(*arrivals()) for each, arrivals in zip(part_copies, inbound, strict=True)]
    return sums[0] if parts == 1 else torch.cat(sums)


class _Copies(NamedTuple):
    """A row is a token's copy for one rank. Rows leave in order of part, then of rank, then of token."""

    token: Tensor  # of each row
    rows_by_token: Tensor
    starts: Tensor  # of each token in `rows_by_token`

    @staticmethod
    def of(needs: Tensor, parts: int, rows: int) -> tuple["_Copies", Tensor]:
        """With each row's rank."""
        ranks = needs.shape[1]
        turns = torch.arange(parts * ranks, dtype=torch.int32, device=needs.device).view(parts, ranks)
        keys = [torch.where(each, turns[part], parts * ranks) for part, each in enumerate(in_parts(needs, parts))]
        # Sorting finds what `nonzero` would, without waiting for the device to count it.
        places = torch.cat(keys).flatten().argsort(stable=True)[torch.arange(rows, device=needs.device)]
        token, copies = places // ranks, needs.sum(1)
        return _Copies(token, token.int().argsort(stable=True), copies.cumsum(0) - copies), places % ranks

    def in_parts(self, sizes: list[int]) -> list["_Copies"]:
        """Each part counts its own tokens and rows from zero."""
        if len(sizes) == 1:
            return [self]
        parts, first_token, first_row = [], 0, 0
        for token, rows, starts in zip(
            self.token.split(sizes), self.rows_by_token.split(sizes), in_parts(self.starts, len(sizes)), strict=True
        ):
            parts.append(_Copies(token - first_token, rows - first_row, starts - first_row))
            first_token, first_row = first_token + len(starts), first_row + len(rows)
        return parts

    def spread(self, tokens: Tensor) -> Tensor:
        rows: Tensor = _Spread.apply(tokens, *self)
        return rows

    def spread_in_fp8(self, tokens: Tensor) -> "_Encoded":
        return _Encoded(_SpreadStub.apply(tokens, *self), _fp8.encode(tokens.detach()).index_select(0, self.token))

    def sum(self, rows: Tensor) -> Tensor:
        tokens: Tensor = _Sum.apply(rows, *self)
        return tokens


@torch.library.custom_op("moefuse::_sum_copies", mutates_args=())
def _sum_copies(rows: Tensor, rows_by_token: Tensor, token_starts: Tensor) -> Tensor:
    if rows.numel() == 0:
        return rows.new_zeros(len(token_starts), rows.shape[1])
    # Unlike `index_add_`, this sums in fp32 and in a fixed order.
    return F.embedding_bag(rows_by_token, rows, token_starts, mode="sum")


@_sum_copies.register_fake
def _fake_sum_copies(rows: Tensor, _rows_by_token: Tensor, token_starts: Tensor) -> Tensor:
    return rows.new_empty(token_starts.shape[0], rows.shape[1])


# The backward passes below are differentiable, for a second derivative to reach the experts, which refuse it, and not
# to pass them by.


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, rows_by_token: Tensor, starts: Tensor) -> Tensor:
        ctx.indices = token_of_row, rows_by_token, starts
        return tokens.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(grad, *ctx.indices), None, None, None


class _SpreadStub(torch.autograd.Function):
    """`_Spread` for its gradient alone."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, rows_by_token: Tensor, starts: Tensor) -> Tensor:
        ctx.indices = token_of_row, rows_by_token, starts
        return tokens.new_empty_strided((token_of_row.shape[0], tokens.shape[1]), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(grad, *ctx.indices), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_by_token: Tensor, starts: Tensor) -> Tensor:
        ctx.indices = token_of_row, rows_by_token, starts
        tokens: Tensor = _sum_copies(rows, rows_by_token, starts)
        return tokens

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Spread.apply(grad, *ctx.indices), None, None, None


class _Way(NamedTuple):
    link: Link
    leaving: list[int]
    arriving: list[int]

    def back(self) -> "_Way":
        return _Way(self.link, self.arriving, self.leaving)


class _Encoded(NamedTuple):
    """Rows that travel as bytes. Their gradient comes back in full, to a stub that has their shape and no memory."""

    stub: Tensor
    message: Tensor


def _start(way: _Way, *messages: Tensor | _Encoded) -> Callable[[], list[Tensor]]:
    """Sends the rows off. The function that it returns waits for those that arrive."""
    under_way = [_Start.apply(*(each if isinstance(each, _Encoded) else (each, None)), way) for each in messages]
    return lambda: [_Wait.apply(stub, arrivals, way) for stub, arrivals in under_way]


class _Start(torch.autograd.Function):
    """The stub has the shape of the rows that leave, and no memory. Its gradient is theirs, while that is under way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, encoded: Tensor | None, way: _Way) -> tuple[Tensor, Tensor]:
        ctx.way = way
        arrivals = way.link.start(rows.contiguous() if encoded is None else encoded, way.leaving, way.arriving)
        ctx.mark_non_differentiable(arrivals)
        ctx.set_materialize_grads(False)
        return rows.new_empty_strided(rows.shape, (0, 0)), arrivals

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _unused: None) -> tuple[Tensor, None, None]:
        return grad if torch.is_grad_enabled() else ctx.way.link.wait(grad), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stub: Tensor, arrivals: Tensor, way: _Way) -> Tensor:
        ctx.way, rows = way, way.link.wait(arrivals)
        return rows if rows.dtype == stub.dtype else _fp8.decode(rows, stub.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        way = ctx.way.back()
        if torch.is_grad_enabled():
            return _start(way, grad)()[0], None, None
        return way.link.start(grad.contiguous(), way.leaving, way.arriving), None, None
