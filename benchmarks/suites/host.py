"""What an eager step costs the host, against `F.linear`.

The sizes are so small that a GPU always waits for the host. On a CPU the time includes the arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import moefuse
from moefuse.lora import LoraExperts

from ..contest import Entry, contest
from ..suite import Column, Options, Record, Suite
from ..workload import Inputs, Layer, make_inputs

LORA_RANK = 16

# A forward pass, which returns the output and perhaps a loss, and the leaves that it trains.
Model = tuple[Callable[[], list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Case:
    layer: Layer
    accumulates: bool  # whether the step calls `backward`, or `torch.autograd.grad`


def model_of(name: str, layer: Layer, inputs: Inputs) -> Model:
    x, like = inputs.x, {"device": inputs.x.device, "dtype": layer.dtype}
    if name == "linear":
        weight = torch.randn(layer.hidden, layer.hidden, requires_grad=True, **like)
        return lambda: [F.linear(x, weight)], [x, weight]
    if name == "layer":
        tensors = inputs.tensors()
        return lambda: [moefuse.moe_experts(**tensors)], list(inputs.leaves().values())
    if name == "lora":
        adapted = LoraExperts(moefuse.nn.Experts(layer.experts, layer.hidden, layer.intermediate, **like), LORA_RANK)
        ids, weights = inputs.expert_ids, inputs.expert_weights
        return lambda: [adapted(x, ids, weights)], [x, weights, *adapted.adapters.parameters()]
    sizes = layer.hidden, layer.intermediate, layer.experts, layer.top_k
    if name == "moe+loss":
        moe = moefuse.nn.MoE(*sizes, **like)
        return lambda: [moe(x), moe.router.balance_loss()], [x, *moe.parameters()]
    moe = moefuse.nn.MoE(*sizes, balance_coefficient=0.01, **like)
    return lambda: [moe(x)], [x, *moe.parameters()]


def measure(case: Case, options: Options) -> dict[str, Record]:
    inputs = make_inputs(case.layer, options.device)

    def enter(name: str) -> Entry:
        forward, leaves = model_of(name, case.layer, inputs)
        grads = [torch.randn_like(out) for out in forward()]

        def accumulate() -> None:
            torch.autograd.backward(forward(), grads)
            for leaf in leaves:
                leaf.grad = None

        return Entry(accumulate if case.accumulates else lambda: torch.autograd.grad(forward(), leaves, grads))

    records = contest(enter, options)
    timed = {name: record for name, record in records.items() if "ms" in record}
    for record in timed.values():
        record["us"] = record["ms"] * 1e3
        if "linear" in timed:
            record["ratio"] = record["ms"] / timed["linear"]["ms"]
    return records


def cases(layer: Layer) -> dict[str, Case]:
    return {"backward": Case(layer, True), "grad": Case(layer, False)}


SUITE = Suite(
    summary="The host's time for an eager step, forward plus backward",
    cases=cases(Layer(64, 256, 128, 8, 2)),
    toy_cases=cases(Layer(1, 8, 8, 2, 1)),
    contenders=("linear", "layer", "lora", "moe+loss", "moe+coef"),
    columns=(Column("us", "µs", ".0f"), Column("ratio", "time / linear", ".2f")),
    measure=measure,
    window_ms=100,
)
