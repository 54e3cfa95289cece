"""How much of expert parallelism's traffic is hidden, simulated on one GPU.

The GPU plays one rank. Its rows come back to it as if from the other ranks, so it has a rank's share of the work, and
a kernel on another stream stands in for the link: it holds 16 SMs for as long as the bytes would take. It moves no
bytes, so it takes none of the memory's bandwidth.

"free-link" sends one part in no time, "one-part" sends it over the link, and "moefuse" sends the tokens in parts.
"free-parts" shows what splitting costs by itself. The hidden share is 1 - (time - free-link's) / the link's time.
"fp8" is "moefuse" in that precision, and "fp8-wide-x" the same with x sent in 16 bits.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moefuse
from moefuse.distributed._exchange import PARTS, destinations, exchange, in_parts

from ..contest import Entry, check, contest
from ..suite import ERROR, TIME, Column, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, make_inputs, reference_forward

RANKS, SMS, BYTES_PER_SECOND = 8, 16, 450e9


class Variant(NamedTuple):
    parts: int = PARTS
    link_takes_time: bool = True
    precision: str | None = None
    x_in_fp8: bool = False


CONTENDERS = {
    "moefuse": Variant(),
    "one-part": Variant(parts=1),
    "free-parts": Variant(link_takes_time=False),
    "free-link": Variant(parts=1, link_takes_time=False),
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

    def step(variant: Variant, link: Any) -> dict[str, Tensor]:
        needs = destinations(ids, per_rank, RANKS)
        counts = torch.stack([part.sum(0) for part in in_parts(needs, variant.parts)])
        rows = counts.tolist()  # Waits, as the handshake does.
        layer = partial(moefuse.moe_experts, **stacks, precision=variant.precision)
        tokens = inputs.x, ids, inputs.expert_weights
        return results(exchange(layer, link, tokens, needs, rows, rows, per_rank, variant.x_in_fp8), inputs.leaves())

    def enter(name: str) -> Entry:
        variant = CONTENDERS[name]
        link = StandInLink(options.device, variant.link_takes_time)
        figures = check(step(variant, link), expected, torch.float8_e4m3fn if variant.precision else case.dtype)
        if variant.link_takes_time:
            figures["link_ms"] = link.seconds * 1e3
        return Entry(partial(step, variant, link), figures)

    records = contest(enter, options)
    for record in (records.get(name, {}) for name in ("moefuse", "one-part")):
        if "ms" in record and "ms" in records.get("free-link", {}):
            record["hidden"] = 1 - (record["ms"] - records["free-link"]["ms"]) / record["link_ms"]
    return records


SUITE = Suite(
    summary=f"One of {RANKS} expert-parallel ranks, forward and backward, with a simulated link",
    cases={"qwen3-30b": SHAPES["qwen3-30b"]},
    toy_cases={"toy": replace(TOY, experts=2 * RANKS)},
    contenders=tuple(CONTENDERS),
    columns=(TIME, Column("link_ms", "link, ms", ".3f"), Column("hidden", "share hidden (simulated)", ".2f"), ERROR),
    measure=measure,
    window_ms=200,
)
