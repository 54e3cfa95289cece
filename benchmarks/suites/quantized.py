"""The layer over each format, against the same over bf16: a LoRA step, and one token without gradients.

One token is timed as in the `decode` suite, by several calls on weights of their own in one CUDA graph.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, add_speed, check, contest
from ..probes import parameter_gradient_bytes, step_memory
from ..suite import ERROR, PEAK, TIME, Column, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, arguments, make_inputs, route
from .decode import Calls

FORMS: dict[str, dict[str, Any]] = {name: {"format": name} for name in ("mxfp4", "nvfp4", "nf4", "fp8_block")}
FORMS |= {"int4": {"bits": 4, "group_size": 32}, "int8": {"bits": 8}, "bf16": {}}
STACKS = {"gate_up": 2, "down": 1}  # with their parts
DECODING_CALLS = 6  # At 4 bits they read 120 MB of qwen3-30b, and more of gpt-oss-20b.


@dataclass(frozen=True)
class Case:
    layer: Layer
    rank: int  # 0 for generation


class Operands:
    """One case's inputs and adapters, which all formats share."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.given = arguments(case.layer, make_inputs(case.layer, device))
        self.floats = {name: self.given.pop(name).detach() for name in STACKS}
        for name, weights in self.floats.items() if case.rank else ():
            experts, outputs, inputs = weights.shape
            a = torch.randn(experts, case.rank, inputs, device=device) * inputs**-0.5
            b = torch.randn(experts, outputs, case.rank, device=device) * 0.5 * case.rank**-0.5
            self.given |= {f"{name}_lora_a": a.requires_grad_(), f"{name}_lora_b": b.requires_grad_()}
        self.leaves = {name: each for name, each in self.given.items() if getattr(each, "requires_grad", False)}
        self.grad = torch.randn_like(self.given["x"])

    def backward(self, out: Tensor) -> dict[str, Tensor]:
        if not self.case.rank:
            return {"out": out}
        grads = torch.autograd.grad(out, list(self.leaves.values()), self.grad.to(out.dtype))
        return {"out": out.detach()} | {f"d_{name}": grad for name, grad in zip(self.leaves, grads, strict=True)}

    def enter(self, form: str) -> Entry:
        stacks = dict(self.floats)
        for name, parts in STACKS.items() if FORMS[form] else ():
            stacks[name] = moefuse.formats.quantize(stacks[name], **FORMS[form], parts=parts)
        forward = partial(moefuse.moe_experts, **self.given, **stacks)
        with torch.set_grad_enabled(bool(self.case.rank)):
            results = self.backward(forward())
            figures = check(results, self.expected(stacks), self.case.layer.dtype)
            if not self.case.rank:
                calls = [self.own_call(forward, stacks) for _ in range(DECODING_CALLS)]
                return Entry(Calls(calls, self.device), figures)
        if self.device.type == "cuda":
            kept, peak = step_memory(forward, self.backward)
            peak -= parameter_gradient_bytes(results)
            figures |= {"kept": kept / self.case.layer.h_bytes, "peak_mb": peak / 1e6}
        return Entry(lambda: self.backward(forward()), figures)

    def expected(self, stacks: dict[str, Any]) -> dict[str, Tensor]:
        wide = {name: each.float() for name, each in self.leaves.items()}
        for name, each in stacks.items():
            wide[name] = each.dequantize(torch.float32) if isinstance(each, moefuse.PackedWeights) else each.float()
        results = self.backward(moefuse.reference.moe_experts(**self.given | wide))
        return {name: each.float() for name, each in results.items()}

    def own_call(self, forward: Any, stacks: dict[str, Tensor]) -> Any:
        """On a copy of the weights, so that it finds nothing of another call's in L2."""
        ids = route(self.case.layer, self.device)[0]
        own = {name: each.clone() for name, each in stacks.items()}
        return partial(forward, expert_ids=ids, **own, **{name: each.detach() for name, each in self.leaves.items()})


def measure(case: Case, options: Options) -> dict[str, Record]:
    records = contest(Operands(case, options.device).enter, options)
    add_speed(records, "bf16")
    for record in records.values():
        if "speed" in record:
            record["time"] = 1 / record["speed"]
        if "ms" in record and not case.rank:
            record["ms"] /= DECODING_CALLS
    return records


SUITE = Suite(
    summary="The experts layer over quantised weights: LoRA of rank 16, and one token",
    cases={
        f"{name}/{tokens}": Case(replace(SHAPES[name], tokens=tokens), 16 if tokens > 1 else 0)
        for name in ("qwen3-30b", "gpt-oss-20b")
        for tokens in (16384, 4096, 1024, 1)
    },
    toy_cases={
        "toy": Case(replace(TOY, intermediate=32), 4),
        "toy/1": Case(replace(TOY, tokens=1, intermediate=32), 0),
    },
    contenders=tuple(FORMS),
    columns=(
        TIME,
        Column("time", "time over bf16", ".2f"),
        Column("kept", "kept, in h", ".2f"),
        PEAK,
        ERROR,
    ),
    measure=measure,
    window_ms=100,
)
