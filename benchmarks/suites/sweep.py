"""Is the speed general? Other sizes, routings, types and layouts, against the compiled layer."""

from dataclasses import replace

import torch

from ..contest import add_rates, contest
from ..precompile import precompile
from ..suite import ERROR, RATE, TIME, Column, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Layer


def variants(layer: Layer) -> dict[str, Layer]:
    return {
        "skewed": replace(layer, routing="skewed"),
        "skipping": replace(layer, routing="skipping"),
        "fp16": replace(layer, dtype=torch.float16),
    }


BASE = Layer(8192, 2048, 768, 64, 8)
CASES = {
    **{f"tokens/{tokens}": replace(BASE, tokens=tokens) for tokens in (1, 16, 250, 2048, 8192, 65536)},
    "experts/8": Layer(8192, 2048, 3584, 8, 2),
    "experts/24": Layer(5000, 1280, 896, 24, 3),
    "experts/256": Layer(8192, 2048, 512, 256, 8),
    "experts/512": Layer(8192, 2048, 512, 512, 10),
    "intermediate/128": replace(BASE, intermediate=128),
    "intermediate/352": replace(BASE, intermediate=352),
    "intermediate/1408": Layer(8192, 2048, 1408, 60, 4),
    "intermediate/6400": Layer(4096, 2560, 6400, 16, 2),
    **variants(BASE),
    "gpt-oss": replace(SHAPES["gpt-oss-20b"], tokens=8192, gpt_oss=True),
}


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    training = Training(layer, options.device)
    records = contest(training.enter, options)
    add_rates(records, training.flops, "compiled")
    return records


SUITE = Suite(
    summary="The experts layer, forward plus backward, on other sizes, routings, types and layouts",
    cases=CASES,
    toy_cases={**variants(TOY), "gpt-oss": replace(TOY, gpt_oss=True)},
    contenders=("moefuse", "compiled"),
    columns=(TIME, RATE, Column("speed", "speed / compiled", ".2f"), ERROR),
    measure=measure,
    window_ms=50,
    prepare=precompile,
)
