"""How much of expert parallelism's traffic is hidden, simulated on one GPU.

The GPU plays one rank. Its rows come back to it as if from the other ranks, so it has a rank's share of the work, and
a kernel on another stream stands in for the link: it holds 16 SMs for as long as the bytes would take. It moves no
bytes, so it takes none of the memory's bandwidth.

"free-link" sends one part in no time, "one-part" sends it over the link, and "moefuse" sends the tokens in parts.
"free-parts" shows what splitting costs by itself. The hidden share is 1 - (time - free-link's) / the link's time.
"halves", "halves-own" and "three-parts" are other ways to split. "fp8" is "moefuse" in that precision, and "fp8-wide-x"
the same with x sent in 16 bits.

Each step runs eagerly, with the handshake's wait for the GPU, and from a CUDA graph, which takes the host's time out.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moefuse
from moefuse._layer import running_sums
from moefuse.distributed._exchange import IN_PARTS, WHOLE, Split, Traffic, exchange, parts_of

from ..contest import Entry, check, contest
from ..suite import ERROR, TIME, Column, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, make_inputs, reference_forward

RANKS, SMS, BYTES_PER_SECOND = 8, 16, 450e9


class Variant(NamedTuple):
    split: Split = IN_PARTS
    link_takes_time: bool = True
    precision: str | None = None
    x_in_fp8: bool = False


CONTENDERS = {
    "moefuse": Variant(),
    "halves": Variant(Split((1 / 2,))),
    "halves-own": Variant(Split((1 / 2,), own_apart=True)),
    "three-parts": Variant(Split((1 / 4, 3 / 4))),
    "one-part": Variant(WHOLE),
    "free-parts": Variant(link_takes_time=False),
    "free-link": Variant(WHOLE, link_takes_time=False),
    "fp8": Variant(precision="fp8", x_in_fp8=True),
    "fp8-wide-x": Variant(precision="fp8"),
}


class StandInLink:
    def __init__(self, device: torch.device, takes_time: bool) -> None:
        self.seconds = 0.0
        self._stream = torch.cuda.Stream(device, priority=-1) if takes_time and device.type == "cuda" else None
        self._arrived: dict[int, Any] = {}  # Events, by the address of their rows.

    def start(self, rows: Tensor, leaving: list[int], _arriving: list[int]) -> Tensor:
        seconds = sum(leaving[1:]) * rows.shape[1] * rows.itemsize / BYTES_PER_SECOND  # The first rank is this one.
        self.seconds += seconds
        if self._stream is not None:
            from ..spin import hold

            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                hold(SMS, seconds)
            self._arrived[rows.data_ptr()] = self._stream.record_event()
        return rows.detach()

    def wait(self, arrivals: Tensor) -> Tensor:
        if self._stream is not None:
            torch.cuda.current_stream().wait_event(self._arrived.pop(arrivals.data_ptr()))
        return arrivals


def measure(case: Layer, options: Options) -> dict[str, Record]:
    per_rank, whole = case.experts // RANKS, make_inputs(case, options.device)
    ids, stacks = whole.expert_ids, {name: getattr(whole, name)[:per_rank] for name in ("gate_up", "down")}
    stacks = {name: stack.detach().requires_grad_() for name, stack in stacks.items()}
    inputs, grad = replace(whole, expert_ids=ids % per_rank, **stacks), torch.randn_like(whole.x)

    def results(out: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
        return {"out": out.detach()} | {f"d_{name}": each for name, each in zip(leaves, gradients, strict=True)}

    wide = inputs.widened()
    expected = results(reference_forward(case, wide), wide.leaves())

    def step(variant: Variant, link: Any, known_counts: Any = None) -> dict[str, Tensor]:
        # New leaves, since older ones would tie backward to the stream of their first use.
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in inputs.leaves().items()}
        shards = {name: leaves[name] for name in stacks}
        if variant.split.parts > 1:
            shards = running_sums.for_several_calls(shards)
        layer = partial(moefuse.moe_experts, **shards, precision=variant.precision)
        tokens = leaves["x"], ids, leaves["expert_weights"]
        plan, counts = variant.split.plan(ids, per_rank, 0, RANKS)
        rows, slots = known_counts or counts.tolist()  # Waits, as the handshake does.
        parts = parts_of(variant.split, link, Traffic(rows, rows, [sum(by_rank) for by_rank in slots]))
        return results(exchange(layer, tokens, plan, parts, per_rank, variant.x_in_fp8), leaves)

    def enter(name: str, pool: Any = None) -> Entry:
        variant = CONTENDERS[name]
        link = StandInLink(options.device, variant.link_takes_time)
        run: Callable[[], object] = partial(step, variant, link)
        got = step(variant, link)
        figures = {"link_ms": link.seconds * 1e3} if variant.link_takes_time else {}
        if pool is not None:
            counts, graph = variant.split.plan(ids, per_rank, 0, RANKS)[1].tolist(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                got = step(variant, link, counts)
            run = graph.replay
            run()
        return Entry(run, figures | check(got, expected, torch.float8_e4m3fn if variant.precision else case.dtype))

    records = _with_hidden_shares(contest(enter, options))
    if options.device.type == "cuda":
        graphs = _with_hidden_shares(contest(partial(enter, pool=torch.cuda.graph_pool_handle()), options))
        for name, record in graphs.items():
            records[name] |= {f"graph_{key}": record[key] for key in ("ms", "hidden") if key in record}
            records[name] |= {key: f"in a graph, {record[key]}" for key in ("wrong", "failed") if key in record}
    return records


def _with_hidden_shares(records: dict[str, Record]) -> dict[str, Record]:
    free = records.get("free-link", {})
    for name, record in records.items():
        if "ms" in record and "link_ms" in record and "ms" in free and CONTENDERS[name].precision is None:
            record["hidden"] = 1 - (record["ms"] - free["ms"]) / record["link_ms"]
    return records


SUITE = Suite(
    summary=f"One of {RANKS} expert-parallel ranks, forward and backward, with a simulated link",
    cases={"qwen3-30b": SHAPES["qwen3-30b"]},
    toy_cases={"toy": replace(TOY, experts=2 * RANKS, hidden=128)},
    contenders=tuple(CONTENDERS),
    columns=(
        Column("link_ms", "link, ms", ".3f"),
        TIME,
        Column("hidden", "share hidden (simulated)", ".2f"),
        Column("graph_ms", "in a graph, ms", ".3f"),
        Column("graph_hidden", "share hidden", ".2f"),
        ERROR,
    ),
    measure=measure,
    window_ms=200,
)
