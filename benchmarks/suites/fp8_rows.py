"""From how many rows for each expert does FP8 pay? Casting the weights costs the same however few there are."""

from dataclasses import replace
from functools import partial

from ..contest import add_rates, contest
from ..suite import ERROR, RATE, TIME, Column, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Layer
from .fp8 import enter


def with_rows(layer: Layer, rows: int) -> Layer:
    return replace(layer, tokens=rows * layer.experts // layer.top_k)


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    training = Training(layer, options.device)
    records = contest(partial(enter, training), options)
    add_rates(records, training.flops, "bf16")
    return records


SUITE = Suite(
    summary="FP8 against bf16, forward plus backward, by the rows for each expert",
    cases={
        f"{name}/{rows}": with_rows(SHAPES[name], rows)
        for name in ("qwen3-30b", "mixtral", "fine-7b")
        for rows in (64, 128, 256, 512, 1024, 2048, 4096)
    },
    toy_cases={"toy/16": with_rows(TOY, 16)},
    contenders=("bf16", "fp8", "fp8-cached"),
    columns=(TIME, RATE, Column("speed", "speed / bf16", ".2f"), ERROR),
    measure=measure,
    window_ms=20,
)
