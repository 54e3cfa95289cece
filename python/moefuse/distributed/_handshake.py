"""The message with which each call begins: how many tokens will follow, and what the sender takes the call to be.

Every rank hears from every other, so all of them find a disagreement, or none does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

from moefuse.distributed._exchange import IN_PARTS, Traffic
from moefuse.distributed._shards import group_named
from moefuse.nn._recomputation import is_recomputing

PARTS = IN_PARTS.parts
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


class Wishes(NamedTuple):
    """What the ranks may differ in."""

    needs_dx: int = 0
    needs_dw: int = 0  # The gradient of the routing weights.
    wants_parts: int = 0
    is_traced: int = 0  # Such a rank sends one part, and exchanges the gradients that it needs itself.
    is_out_of_step: int = 0  # It has no tokens, and `may_recompute_out_of_step`.


class Agreement(NamedTuple):
    traffic: Traffic
    needs_grad: list[bool]  # Whether any rank needs the gradient of its x, and of its routing weights.


def shake_hands(group: dist.ProcessGroup, counts: Tensor, wishes: Wishes, terms: Terms) -> Agreement:
    """`counts` [2, parts, ranks] holds the numbers of tokens to send, and of slots. Parts that it lacks are empty."""
    answer = _shake_hands(counts, [int(each) for each in (*wishes, *terms)], group.group_name)
    table = answer[:-3].view(4, PARTS, -1)
    if wishes.is_traced:
        sent, received, slots = table[0, 0].tolist(), table[2, 0].tolist(), table[3, 0].sum().item()
        for count in *sent, *received, slots:
            torch._check(count >= 0)
        return Agreement(Traffic([sent], [received], [slots]), [bool(wishes.needs_dx), bool(wishes.needs_dw)])
    parts, *needs_grad = answer[-3:].tolist()
    sent, _, received, slots = table[:, :parts].tolist()
    return Agreement(Traffic(sent, received, [sum(by_rank) for by_rank in slots]), needs_grad)


@torch.library.custom_op("moefuse::_shake_hands", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _shake_hands(counts: Tensor, fields: Sequence[int], group_name: str) -> Tensor:
    """On the host: the counts sent and received, [4, PARTS, ranks], then the number of parts and `needs_grad`."""
    counts = torch.nn.functional.pad(counts, (0, 0, 0, PARTS - counts.shape[1]))
    rows, (failed, *columns) = _swap(group_named(group_name), counts, [0, *fields])
    if any(failed):
        ranks = [rank for rank, flag in enumerate(failed) if flag]
        raise ValueError(f"ranks {ranks} of the experts' group had wrong arguments or failed. Their errors say more")
    needs_dx, needs_dw, wants_parts, is_traced, is_out_of_step, *terms = columns
    _require_same_terms(*terms)
    if any(is_out_of_step):
        raise ValueError(
            f"rank {is_out_of_step.index(1)} has no tokens, so a checkpoint inside its compiled graph may not repeat "
            "the other ranks' exchanges in their order: give it a padding token, or checkpoint around the compiled code"
        )
    if any(is_traced):
        require_agreement({"x.requires_grad, in a whole graph": needs_dx, "the routing's requires_grad": needs_dw})
    parts = PARTS if any(wants_parts) and not any(is_traced) else 1
    if parts == 1:
        rows[:, 0] = rows.sum(1)
    return torch.cat([rows.flatten(), rows.new_tensor([parts, any(needs_dx), any(needs_dw)])])


@_shake_hands.register_fake
def _fake_shake_hands(counts: Tensor, _fields: Sequence[int], _group_name: str) -> Tensor:
    return counts.new_empty(4 * PARTS * counts.shape[2] + 3, device="cpu")


def _require_same_terms(*terms: list[int]) -> None:
    *columns, checksums = terms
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


@contextmanager
def failing_together(group: dist.ProcessGroup, device: torch.device | str) -> Iterator[None]:
    """For code that leads to `shake_hands`. If it fails on the way, the ranks that wait there are told, and raise."""
    before = _swaps.get()
    try:
        yield
    except Exception:
        # A checkpoint ends its recomputation by an exception, which is no failure.
        if _swaps.get() == before and not is_recomputing():
            nothing = torch.zeros(2, PARTS, group.size(), dtype=torch.int64, device=device)
            _swap(group, nothing, [True, *Wishes(), *Terms()])
        raise


def require_agreement(values_by_rank: Mapping[str, Sequence[object]]) -> None:
    for name, values in values_by_rank.items():
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(f"the ranks disagree on {name}: rank 0 has {values[0]}, and rank {rank} has {value}")


@torch.compiler.assume_constant_result
def is_tracing_whole() -> bool:
    """While compiling: whether the graph can hold sizes that depend on data, as with `fullgraph=True`."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and context.fake_mode.shape_env.allow_scalar_outputs  # type: ignore[union-attr]


@torch.compiler.assume_constant_result
def may_recompute_out_of_step(trains: bool) -> bool:
    """While compiling an exchange without tokens: whether its graph may differ from the other ranks' in backward.

    The compiler saves empty tensors where the others recompute theirs. `_copy_after` makes up for that, but cannot
    order one exchange against another, and needs a backward pass through the layer.
    """
    graph: Any = InstructionTranslator.current_tx().output
    tracer = graph.current_tracer
    while tracer is not None and tracer.source_target is not torch.ops.higher_order.tag_activation_checkpoint:
        tracer = tracer.parent
    checkpointed = vars(graph).setdefault("_checkpointed_exchanges", [])
    checkpointed.append(tracer is not None)
    return any(checkpointed) and (len(checkpointed) > 1 or not trains)


@torch.compiler.disable
def _swap(group: dist.ProcessGroup, counts: Tensor, fields: Sequence[int]) -> tuple[Tensor, list[list[int]]]:
    """Sends each rank its counts and the fields. Returns the counts sent and received, and each field by rank."""
    same_for_all = torch.tensor(fields, device="cpu").to(counts.device, non_blocking=True).expand(group.size(), -1)
    counts = counts.flatten(0, 1)
    outgoing = torch.column_stack([counts.T, same_for_all])
    incoming = torch.empty_like(outgoing)
    _swaps.set(_swaps.get() + 1)
    dist.all_to_all_single(incoming, outgoing, group=group)
    table = torch.cat([counts, incoming.T]).cpu()  # The layer's one wait for the device.
    return table[: 4 * PARTS].view(4, PARTS, -1), table[4 * PARTS :].tolist()
