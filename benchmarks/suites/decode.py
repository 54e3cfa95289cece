"""A few tokens without gradients, where the time goes to reading the weights of the experts that they touch.

One CUDA graph holds several calls, each with weights and routing of its own, as a model's layers have. Together they
read so much that a replay finds nothing of the last one in L2. The yardstick is a large copy, by its bytes read plus
its bytes written.
"""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..contest import Entry, add_bandwidths, check, contest
from ..layers import moefuse_layer
from ..suite import BANDWIDTH, ERROR, SHARE_OF_COPY, Column, Options, Record, Suite
from ..timing import no_collection, synchronize
from ..workload import SHAPES, TOY, Forward, Inputs, Layer, make_inputs, reference_forward

FEWEST_CALLS = 4
HOST_CALLS = 50  # Few enough that the launch queue never fills, which would make the host wait for the device.


def with_few_tokens(layers: Mapping[str, Layer]) -> dict[str, Layer]:
    return {f"{name}/{count}": replace(layer, tokens=count) for name, layer in layers.items() for count in (1, 8, 64)}


def cache_defeating_bytes(device: torch.device) -> int:
    return 10 * torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 1 << 12


class Calls:
    """Several forward calls as one step. It holds on to their inputs, of which a graph keeps only the addresses."""

    def __init__(self, forwards: Sequence[Forward], device: torch.device) -> None:
        self.forwards = forwards
        self.graph: torch.cuda.CUDAGraph | None = None
        self()  # Kernels load on first use, which is better done outside a capture.
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self()
            self.graph = graph

    def __call__(self) -> list[Tensor]:
        if self.graph is None:
            self.outs = [forward() for forward in self.forwards]
        else:
            self.graph.replay()
        return self.outs


@no_collection()
def host_us(forward: Forward, device: torch.device) -> float:
    """How long an eager call keeps the host busy."""
    synchronize(device)
    seconds = []
    for _ in range(HOST_CALLS):
        began = time.perf_counter()
        forward()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1e6


def enter_copy(device: torch.device) -> Entry:
    source = torch.randn(cache_defeating_bytes(device) // 2, device=device)
    target = torch.empty_like(source)
    return Entry(lambda: target.copy_(source), {"bytes": 2 * source.nbytes})


def enter_moefuse(layer: Layer, device: torch.device) -> Entry:
    calls: list[Inputs] = []
    touched_bytes = 0
    while len(calls) < FEWEST_CALLS or touched_bytes < cache_defeating_bytes(device):
        calls.append(make_inputs(layer, device))
        touched_bytes += len(calls[-1].expert_ids.unique()) * layer.expert_bytes
    forwards = [moefuse_layer(layer, inputs) for inputs in calls]
    step = Calls(forwards, device)
    outs = step()
    ends = {"first": 0, "last": -1}
    expected = {name: reference_forward(layer, calls[index].widened()) for name, index in ends.items()}
    figures = check({name: outs[index] for name, index in ends.items()}, expected, layer.dtype)
    figures |= {"bytes": touched_bytes, "calls": len(calls), "host_us": host_us(forwards[0], device)}
    return Entry(step, figures)


@torch.no_grad()
def measure(layer: Layer, options: Options) -> dict[str, Record]:
    device = options.device
    records = contest(lambda name: enter_copy(device) if name == "copy" else enter_moefuse(layer, device), options)
    add_bandwidths(records)
    ours = records.get("moefuse", {})
    if "ms" in ours:
        ours["us_per_call"] = ours["ms"] * 1e3 / ours["calls"]
    return records


SUITE = Suite(
    summary="The experts layer's forward pass on a few tokens, in a CUDA graph",
    cases=with_few_tokens(SHAPES),
    toy_cases=with_few_tokens({"toy": TOY}),
    contenders=("copy", "moefuse"),
    columns=(
        Column("us_per_call", "µs", ".1f"),
        BANDWIDTH,
        SHARE_OF_COPY,
        Column("host_us", "eager host µs", ".0f"),
        ERROR,
    ),
    measure=measure,
    window_ms=25,
)
