"""`grouped_matmul_finalize_routing` on an expert's down projection, in CUDA graphs.

The peers multiply with `F.grouped_mm` in bf16, or with `torch._int_mm` for each expert, and then run a compiled scale
and `index_add_`. With few tokens the yardstick is a large copy, by its bytes read plus its bytes written.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moefuse
from moefuse import quant

from ..contest import Entry, Unavailable, check, contest
from ..suite import ERROR, RATE, TIME, Column, Options, Record, Suite
from ..workload import Layer, route
from .decode import Calls, enter_copy

CALLS = 4  # in a graph, each on its own copy of the weights, so that none finds them in L2
PEERS = ("F.grouped_mm", "_int_mm")
INT_MM_ROWS = 32  # torch._int_mm refuses few rows.


@dataclass(frozen=True)
class Mode:
    weight_bits: int = 16
    activation_bits: int = 16
    group_size: int | None = None


MODES = {
    "float": Mode(),
    "w8a8": Mode(8, 8),
    "w4a8": Mode(4, 8),
    "w4a8-g128": Mode(4, 8, 128),
    "w8a16": Mode(8),
    "w4a16": Mode(4),
    "w4a16-g128": Mode(4, 16, 128),
}


@dataclass(frozen=True)
class Case:
    layer: Layer  # K is its intermediate size, and N its hidden size.
    mode: Mode


def cases_of(layer: Layer, tokens: Sequence[int]) -> dict[str, Case]:
    return {f"{name}/{n}": Case(replace(layer, tokens=n), mode) for name, mode in MODES.items() for n in tokens}


def scale_and_add(z: Tensor, tokens: int, row_index: Tensor, row_scale: Tensor, *columns: Tensor) -> Tensor:
    """`columns`, if given, are the scales [E, N] and each row's expert."""
    z = z.float() * row_scale[:, None]
    z = z * columns[0][columns[1]] if columns else z
    return z.new_zeros(tokens, z.shape[1]).index_add_(0, row_index, z)


class Problem:
    """One case's tensors. `operands` are `x` and `w`, quantised as the mode says."""

    def __init__(self, case: Case, device: torch.device) -> None:
        layer = case.layer
        ids, weights = route(layer, device)
        self.experts, slots = ids.flatten().long().sort(stable=True)
        self.counts = self.experts.bincount(minlength=layer.experts)
        self.routing = {"logit": weights.flatten()[slots], "row_index": slots // layer.top_k}
        self.tokens = layer.tokens
        self.finish = torch.compile(scale_and_add, dynamic=True) if device.type == "cuda" else scale_and_add

        like: dict[str, Any] = {"dtype": layer.dtype, "device": device}
        self.x = torch.randn(layer.slots, layer.intermediate, **like)
        self.w = torch.randn(layer.experts, layer.intermediate, layer.hidden, **like) * layer.intermediate**-0.5
        self.operands = {"x": self.x, "w": self.w}
        if case.mode.weight_bits < 16:
            w, scale = quant.quantize_weight(self.w, case.mode.weight_bits, case.mode.group_size)
            self.operands = {"x": self.x, "w": w, "antiquant_scale": scale}
            if case.mode.activation_bits == 8:
                x, pertoken_scale = quant.quantize_per_token(self.x)
                self.operands = {"x": x, "w": w, "scale": scale, "pertoken_scale": pertoken_scale}

    def expected(self, contender: str) -> Tensor:
        operands = {"x": self.x, "w": self.w} if contender == "F.grouped_mm" else self.operands
        widened = {name: each.float() if each.is_floating_point() else each for name, each in operands.items()}
        return self.call(moefuse.reference.grouped_matmul_finalize_routing, **widened)

    def call(self, function: Callable[..., Tensor], **operands: Any) -> Tensor:
        return function(group_list=self.counts, output_bs=self.tokens, **self.routing, **operands)

    def moefuse(self) -> list[Callable[[], Tensor]]:
        w = self.operands["w"]
        w = w if w.is_floating_point() else quant.prepack(w)
        call = partial(self.call, moefuse.grouped_matmul_finalize_routing, **self.operands)
        return [partial(call, w=w.clone()) for _ in range(CALLS)]

    def grouped_mm(self) -> list[Callable[[], Tensor]]:
        ends, (logit, row_index) = self.counts.cumsum(0, dtype=torch.int32), self.routing.values()
        return [lambda: self.finish(F.grouped_mm(self.x, self.w, offs=ends), self.tokens, row_index, logit)]

    def int_mm(self) -> list[Callable[[], Tensor]]:
        if self.operands["x"].dtype != torch.int8 or self.operands["w"].dtype != torch.int8:
            raise Unavailable("it is for W8A8")
        x, w = F.pad(self.operands["x"], (0, 0, 0, INT_MM_ROWS)), self.operands["w"].mT.contiguous().mT
        bounds = list(pairwise([0, *self.counts.cumsum(0).tolist()]))
        logit, row_index = self.routing.values()
        factors = (logit * self.operands["pertoken_scale"], self.operands["scale"], self.experts)

        def forward() -> Tensor:
            z = x.new_empty((len(x), w.shape[2]), dtype=torch.int32)
            for e, (begin, end) in enumerate(bounds):
                if end > begin:  # The next experts overwrite any rows too many.
                    rows = slice(begin, max(end, begin + INT_MM_ROWS))
                    torch._int_mm(x[rows], w[e], out=z[rows])
            return self.finish(z[:-INT_MM_ROWS], self.tokens, row_index, *factors)

        return [forward]


@torch.no_grad()
def measure(case: Case, options: Options) -> dict[str, Record]:
    problem = Problem(case, options.device)

    def enter(name: str) -> Entry:
        if name == "copy":
            return enter_copy(options.device)
        forwards = {"moefuse": problem.moefuse, "F.grouped_mm": problem.grouped_mm, "_int_mm": problem.int_mm}[name]()
        step = Calls(forwards, options.device)
        return Entry(
            step,
            check({"out": step()[-1]}, {"out": problem.expected(name)}, case.layer.dtype) | {"calls": len(forwards)},
        )

    records = contest(enter, options)
    timed = {name: record for name, record in records.items() if "ms" in record and "wrong" not in record}
    copy = timed.pop("copy", None)
    for record in timed.values():
        record["ms"] /= record["calls"]
        record["tflops"] = 2 * problem.x.numel() * case.layer.hidden / record["ms"] / 1e9
    if ours := timed.get("moefuse"):
        if peers := [timed[name]["ms"] for name in PEERS if name in timed]:
            ours["speed"] = min(peers) / ours["ms"]
        if copy:
            read = problem.operands["w"][0].nbytes * int(problem.counts.count_nonzero())
            ours["share"] = read / ours["ms"] / (copy["bytes"] / copy["ms"])
    return records


SUITE = Suite(
    summary="The grouped product with the routing finalised, in a CUDA graph",
    cases=cases_of(Layer(0, 7168, 2048, 32, 8), (16, 128, 4096)),
    toy_cases=cases_of(Layer(0, 32, 128, 4, 2), (24,)),
    contenders=("copy", "moefuse", *PEERS),
    columns=(TIME, RATE, Column("speed", "times the peer", ".2f"), Column("share", "share of copy", ".3f"), ERROR),
    measure=measure,
    window_ms=40,
)
