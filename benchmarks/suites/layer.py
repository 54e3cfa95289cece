"""The whole layer, forward and backward, on the shapes of real models."""

from collections.abc import Callable

import torch

from ..contest import Entry, add_rates, contest, reported
from ..layers import LAYERS
from ..matmuls import evenly_split, operands
from ..precompile import precompile
from ..probes import kernel_times
from ..suite import ERROR, KEPT, PEAK, RATE, SHARE_OF_BMM, TIME, Column, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Layer


def bare_products(training: Training) -> Entry:
    """The yardstick: cuBLAS on the six products alone, with no sort, gather, activation or combine."""
    layer = training.layer
    pairs = [evenly_split(a, b, layer.experts) for a, b in operands(layer, training.inputs).values()]

    def step() -> None:
        for a, b in pairs:
            torch.bmm(a, b)

    return Entry(step)


def against_bmm(training: Training, enter: Callable[[str], Entry], options: Options) -> dict[str, Record]:
    entries = {}

    def remembered(name: str) -> Entry:
        entries[name] = bare_products(training) if name == "bmm" else enter(name)
        return entries[name]

    records = contest(remembered, options)
    add_rates(records, training.flops, "bmm")
    for name, record in records.items():
        if name in options.profiled and "ms" in record and options.device.type == "cuda":
            with reported(record, "no_profile"), entries[name].around():
                record["kernels"] = kernel_times(entries[name].step, round(options.window_ms / record["ms"]))
    return records


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    training = Training(layer, options.device)
    return against_bmm(training, training.enter, options)


SUITE = Suite(
    summary="The experts layer, forward plus backward",
    cases=SHAPES,
    toy_cases={"toy": TOY},
    contenders=("bmm", *LAYERS),
    columns=(
        TIME,
        RATE,
        SHARE_OF_BMM,
        KEPT,
        Column("kept_over_h", "kept / h", ".3f"),
        PEAK,
        ERROR,
    ),
    measure=measure,
    window_ms=150,
    prepare=precompile,
)
