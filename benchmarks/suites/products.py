"""`grouped_mm` alone, on each of the layer's six products. bmm splits the rows evenly; the others, as routed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

import moefuse
import moefuse.reference

from ..contest import Entry, add_rates, check, contest
from ..matmuls import PRODUCTS, evenly_split, operands
from ..suite import ERROR, RATE, SHARE_OF_BMM, TIME, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, make_inputs


@dataclass(frozen=True)
class Product:
    layer: Layer
    name: str


def products_of(layers: Mapping[str, Layer]) -> dict[str, Product]:
    return {f"{shape}/{name}": Product(layer, name) for shape, layer in layers.items() for name in PRODUCTS}


def measure(product: Product, options: Options) -> dict[str, Record]:
    layer = product.layer
    inputs = make_inputs(layer, options.device)
    a, b = operands(layer, inputs)[product.name]
    ends = inputs.expert_ids.flatten().bincount(minlength=layer.experts).cumsum(0, dtype=torch.int32)
    expected = cache(lambda: moefuse.reference.grouped_mm(a.float(), b.float(), offs=ends))

    def enter(name: str) -> Entry:
        if name == "bmm":
            return Entry(partial(torch.bmm, *evenly_split(a, b, layer.experts)))
        step = partial(moefuse.grouped_mm if name == "moefuse" else F.grouped_mm, a, b, offs=ends)
        return Entry(step, check({"out": step()}, {"out": expected()}, layer.dtype))

    records = contest(enter, options)
    add_rates(records, 2 * a.numel() * b.shape[-1], "bmm")
    return records


SUITE = Suite(
    summary="The layer's six grouped products, one at a time",
    cases=products_of(SHAPES),
    toy_cases=products_of({"toy": TOY}),
    contenders=("bmm", "moefuse", "F.grouped_mm"),
    columns=(TIME, RATE, SHARE_OF_BMM, ERROR),
    measure=measure,
    window_ms=150,
)
