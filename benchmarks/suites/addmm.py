"""`grouped_addmm` against `F.grouped_mm` followed by a compiled scale and add, on products of the layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import moefuse
import moefuse.reference

from ..contest import Entry, add_rates, check, contest
from ..matmuls import operands
from ..suite import ERROR, RATE, TIME, Column, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, make_inputs


@dataclass(frozen=True)
class Update:
    layer: Layer
    product: str


def updates_of(layers: Mapping[str, Layer]) -> dict[str, Update]:
    """The rows of `down` are scaled one by one and added to fp32 rows; `d_gate_up` is added into an fp32 buffer."""
    return {f"{shape}/{name}": Update(layer, name) for shape, layer in layers.items() for name in ("down", "d_gate_up")}


def scale_and_add(source: Tensor, product: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return (alpha[:, None] * product + beta[:, None] * source).to(product.dtype)


def accumulate(total: Tensor, product: Tensor) -> Tensor:
    return total.add_(product)


def compiled(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """For exact sizes, which is the peer at its best. A CPU only tries the suite out, and is spared the wait."""
    return torch.compile(function, dynamic=False, fullgraph=True) if device.type == "cuda" else function


def measure(update: Update, options: Options) -> dict[str, Record]:
    layer, device = update.layer, options.device
    inputs = make_inputs(layer, device)
    a, b = operands(layer, inputs)[update.product]
    ends = inputs.expert_ids.flatten().bincount(minlength=layer.experts).cumsum(0, dtype=torch.int32)
    by_rows = b.dim() == 3
    source = torch.randn(*(() if by_rows else ends.shape), a.shape[0], b.shape[-1], device=device)
    scales = {name: torch.randn(a.shape[0], device=device) for name in ("alpha", "beta") if by_rows}
    expected = cache(lambda: moefuse.reference.grouped_addmm(source, a, b, offs=ends, **scales))

    def make_step(name: str) -> Callable[[], Tensor]:
        if name == "moefuse" and by_rows:
            return partial(moefuse.grouped_addmm, source, a, b, offs=ends, out_dtype=layer.dtype, **scales)
        onto = source if by_rows else source.clone()
        if name == "moefuse":
            return partial(moefuse.grouped_addmm_, onto, a, b, offs=ends)
        finish = compiled(scale_and_add if by_rows else accumulate, device)
        return lambda: finish(onto, F.grouped_mm(a, b, offs=ends), **scales)

    def enter(name: str) -> Entry:
        step = make_step(name)
        return Entry(step, check({"out": step()}, {"out": expected()}, layer.dtype))

    records = contest(enter, options)
    add_rates(records, 2 * a.numel() * b.shape[-1], "composed")
    return records


SUITE = Suite(
    summary="Grouped products that are scaled and added to a source",
    cases=updates_of({"deepseek": Layer(4096, 7168, 2048, 32, 8), **SHAPES}),
    toy_cases=updates_of({"toy": TOY}),
    contenders=("moefuse", "composed"),
    columns=(TIME, RATE, Column("speed", "times composed", ".2f"), ERROR),
    measure=measure,
    window_ms=150,
)
