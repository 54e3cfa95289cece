"""The softmax gradient and its front. The yardstick is a copy, by its bytes read plus its bytes written."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, add_bandwidths, check, contest
from ..layers import compile_for
from ..suite import BANDWIDTH, ERROR, SHARE_OF_COPY, TIME, Options, Record, Suite


@dataclass(frozen=True)
class Rows:
    rows: int
    width: int
    front_only: bool
    dtype: torch.dtype = torch.bfloat16


def in_pytorch(grad: Tensor, y: Tensor, front_only: bool) -> Tensor:
    front = (grad.float() * y).sum(-1, keepdim=True)
    return (front if front_only else (grad - front) * y).to(y.dtype)


def measure(case: Rows, options: Options) -> dict[str, Record]:
    grad, logits = torch.randn(2, case.rows, case.width, device=options.device, dtype=case.dtype)
    y = logits.softmax(-1)
    expected = in_pytorch(grad.float(), y.float(), case.front_only)

    def enter(name: str) -> Entry:
        if name == "copy":
            return Entry(partial(torch.empty_like(y).copy_, y), {"bytes": 2 * y.nbytes})
        if name == "moefuse":
            step = partial(moefuse.softmax_grad_front if case.front_only else moefuse.softmax_grad, grad, y)
        else:
            step = partial(compile_for(options.device, in_pytorch), grad, y, case.front_only)
        out = step()
        return Entry(step, check({"out": out}, {"out": expected}, case.dtype) | {"bytes": 2 * y.nbytes + out.nbytes})

    records = contest(enter, options)
    add_bandwidths(records)
    return records


def cases(elements: int, *widths: int) -> dict[str, Rows]:
    return {
        f"{name}/{width}": Rows(elements // width, width, name == "front")
        for name in ("front", "whole")
        for width in widths
    }


SUITE = Suite(
    summary="The softmax gradient on two bf16 inputs of 256 MiB, by the width of a row",
    cases=cases(1 << 27, 64, 4096, 1 << 24),
    toy_cases=cases(1 << 10, 64),
    contenders=("copy", "moefuse", "compiled"),
    columns=(TIME, BANDWIDTH, SHARE_OF_COPY, ERROR),
    measure=measure,
    window_ms=20,
)
