"""Dispatch, the local experts and combine, as a pipeline: one part of the tokens travels while another computes.

    _Dispatch -> for each part: _Arrive -> the layer -> _Return -> _Collect

Each all-to-all starts in one of these autograd nodes and is waited for in the next. Between them autograd sees a stub,
which has the shape of the rows that leave and no memory. Its gradient is theirs, while that is under way. Autograd runs
nodes in the reverse of the order that made them, so backward is the same pipeline from its other end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moefuse._layer import late_wgrad
from moefuse.distributed._copies import plan_copies, read_message, spread_copies, sum_copies, write_message


class Split(NamedTuple):
    """How a rank's tokens are divided into parts."""

    cuts: tuple[float, ...] = ()  # The share of the tokens that comes before each further part.
    own_apart: bool = False  # Whether the rows for the rank's own experts are one more part, the last.

    @property
    def parts(self) -> int:
        return len(self.cuts) + 1 + self.own_apart

    def plan(self, ids: Tensor, experts_per_rank: int, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
        """Each slot's row, and the numbers of rows to send and of the slots that those are for, [2, parts, ranks]."""
        cuts, own = [int(share * ids.shape[0]) for share in self.cuts], rank if self.own_apart else -1
        plan, rows = plan_copies(ids, experts_per_rank, ranks, cuts, own)
        _, slots = plan_copies(ids.reshape(-1, 1), experts_per_rank, ranks, [cut * ids.shape[1] for cut in cuts], own)
        return plan, torch.stack([rows, slots])


WHOLE = Split()
# The first part is as small as can cover the second's way out. The rank's own rows need no link, so they cover the
# second's way back, and its gradient's way out. Further parts would cost more in smaller GEMMs than they hide.
IN_PARTS = Split((3 / 8,), own_apart=True)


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


class Part(NamedTuple):
    link: Link | None  # None for rows that stay on this rank.
    first_row: int
    sent: list[int]  # Numbers of rows, by rank.
    received: list[int]
    slots: int  # How many of the received rows' slots are for this rank's experts.

    def send(self, rows: Tensor) -> Tensor:
        return rows if self.link is None else self.link.start(rows, self.sent, self.received)

    def send_back(self, rows: Tensor) -> Tensor:
        return rows.detach() if self.link is None else self.link.start(rows.contiguous(), self.received, self.sent)

    def wait(self, arrivals: Tensor) -> Tensor:
        return arrivals if self.link is None else self.link.wait(arrivals)


class Traffic(NamedTuple):
    """The fields of all parts."""

    sent: list[list[int]]
    received: list[list[int]]
    slots: list[int]


def parts_of(split: Split, link: Link, traffic: Traffic) -> list[Part]:
    parts, first_row = [], 0
    for part, (sent, received, slots) in enumerate(zip(*traffic, strict=True)):
        parts.append(Part(link if part <= len(split.cuts) else None, first_row, sent, received, slots))
        first_row += sum(sent)
    return parts


def exchange(
    layer: Callable[..., Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    plan: Tensor,
    parts: list[Part],
    experts_per_rank: int,
    in_fp8: bool = False,
) -> Tensor:
    """Has `layer` run on the `inputs`, x, ids and routing weights, on the ranks that they need, and sums the results.

    `in_fp8` is for x on its way out.
    """
    x, ids, weights = inputs
    trains = x.requires_grad, weights.requires_grad
    outbound = _in_runs(3, _Dispatch.apply(x, weights, ids, plan, parts, experts_per_rank, in_fp8, trains))
    inbound: list[Sequence[Tensor]] = []
    try:
        for part in parts:
            arrived = _Arrive.apply(*outbound.pop(0), part, in_fp8, trains)
            rows = layer(*arrived, max_rows=part.slots)
            if len(parts) > 1 and not inbound:  # In backward, no part is left to cover the first one's way home.
                late_wgrad.call_before(rows, arrived[0], partial(_send_home_early, arrived[0].grad_fn))
            inbound.append(_Return.apply(rows, part))
    except Exception:  # A checkpoint ends its recomputation by one. PyTorch would keep unawaited rows for ever.
        others = parts[: len(inbound)] + parts[len(inbound) + 1 :]
        for part, (*_, arrivals) in zip(others, inbound + outbound, strict=False):
            part.wait(arrivals)
        raise
    out: Tensor = _Collect.apply(plan, parts, *[each for pair in inbound for each in pair])
    return out


class _Dispatch(torch.autograd.Function):
    """For each part: stubs of x and of the routing weights, and the message that will arrive."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        plan: Tensor,
        parts: list[Part],
        experts_per_rank: int,
        in_fp8: bool,
        trains: tuple[bool, bool],
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.parts, ctx.trains = plan, parts, trains
        outputs = []
        for part in parts:
            rows, ranks = sum(part.sent), len(part.sent)
            arrivals = part.send(
                write_message(plan, x, part.first_row, rows, ids, weights, experts_per_rank, ranks, in_fp8)
            )
            outputs += [_stub(x, rows), _stub(weights, rows), arrivals]
        _differentiate_only(ctx, outputs, (*trains, False) * len(parts))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        def total(under_way: Sequence[Tensor]) -> Tensor:
            arrived = [part.wait(each.detach()) for part, each in zip(ctx.parts, under_way, strict=True)]
            return _made_from(sum_copies(ctx.plan, arrived), *under_way)

        return *[total(grads[i::3]) if ctx.trains[i] else None for i in range(2)], *[None] * 6


class _Arrive(torch.autograd.Function):
    """The layer's inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, arrivals: Tensor, part: Part, in_fp8: bool, trains: tuple[bool, bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.part, ctx.trains, ctx.under_way = part, trains, None
        inputs = read_message(part.wait(arrivals), x.shape[1], weights.shape[1], x.dtype, weights.dtype, in_fp8)
        _differentiate_only(ctx, inputs, (trains[0], False, trains[1]))
        return inputs

    @staticmethod
    def backward(ctx: Any, dx: Tensor, _unused: None, dw: Tensor) -> tuple[Tensor | None, ...]:
        if (under_way := ctx.under_way) is None:
            under_way = _send_home(ctx, dx, dw)
        else:
            ctx.under_way = None
        return *under_way, None, None, None, None


def _send_home_early(arrival: Any, *grads: Tensor) -> None:
    arrival.under_way = _send_home(arrival, *grads)


def _send_home(arrival: Any, *grads: Tensor) -> list[Tensor | None]:
    return [
        _as_gradient(arrival.part, arrival.part.send_back(grad.detach()), grad) if trains else None
        for grad, trains in zip(grads, arrival.trains, strict=True)
    ]


class _Return(torch.autograd.Function):
    """A stub of the layer's output, and the rows that will come home."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, part: Part) -> tuple[Tensor, Tensor]:
        ctx.part = part
        outputs = _stub(rows, rows.shape[0]), part.send_back(rows)
        _differentiate_only(ctx, outputs, (True, False))
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _unused: None) -> tuple[Tensor, None]:
        return _made_from(ctx.part.wait(grad.detach()), grad), None


class _Collect(torch.autograd.Function):
    """Sums what `_Return` gave for each part."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        # Where nothing trains, Dynamo leaves out `ctx` if the call has as many arguments as this has parameters.
        plan, parts, *inbound = arguments
        arrived = [part.wait(each) for part, each in zip(parts, inbound[1::2], strict=True)]
        ctx.plan, ctx.parts = _copy_after(plan, arrived) if torch.compiler.is_compiling() else plan, parts
        out: Tensor = sum_copies(plan, arrived)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens = grad.detach().contiguous()
        grads: list[Tensor | None] = []
        for part in reversed(ctx.parts):
            arrivals = part.send(spread_copies(ctx.plan, tokens, part.first_row, sum(part.sent)))
            grads = [_as_gradient(part, arrivals, grad), None, *grads]
        return None, None, *grads


@torch.library.custom_op("moefuse::_copy_after", mutates_args=())
def _copy_after(plan: Tensor, arrived: Sequence[Tensor]) -> Tensor:
    """A plan for backward that makes a compiled checkpoint repeat the whole forward exchange first.

    Each rank's compiler would otherwise choose by itself. With no tokens it keeps what follows the layer, which takes
    no memory, and so leaves out or puts off all-to-alls that the other ranks make.
    """
    return plan.clone()


_copy_after.register_fake(lambda plan, _arrived: torch.empty_like(plan))


def _stub(like: Tensor, rows: int) -> Tensor:
    return like.new_empty_strided((rows, like.shape[1]), (0, 0))


def _in_runs(length: int, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [tensors[first : first + length] for first in range(0, len(tensors), length)]


def _differentiate_only(ctx: Any, outputs: Sequence[Tensor], flags: Sequence[bool]) -> None:
    ctx.mark_non_differentiable(*[output for output, flag in zip(outputs, flags, strict=True) if not flag])
    ctx.set_materialize_grads(False)


def _as_gradient(part: Part, arrivals: Tensor, source: Tensor) -> Tensor:
    """Autograd passes it on unread, unless it is detecting anomalies. A second wait does nothing."""
    is_read = not torch.compiler.is_compiling() and torch.is_anomaly_enabled()
    return _made_from(part.wait(arrivals) if is_read else arrivals, source)


def _made_from(gradient: Tensor, *sources: Tensor) -> Tensor:
    """Keeps a gradient's history under `create_graph`, so that a second derivative is refused and not left out."""
    return _Refusal.apply(gradient, *sources) if torch.is_grad_enabled() else gradient


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> NoReturn:
        raise RuntimeError("moe_experts has no second derivative; its definition in moefuse.reference has")
