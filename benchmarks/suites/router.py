"""`route` with renormalised weights, against the same in PyTorch.

One CUDA graph holds several calls on the same logits, which stay in L2 if they fit, as they do after the router's
linear map.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, add_speed, check, contest
from ..layers import compile_for
from ..suite import ERROR, Column, Options, Record, Suite
from .decode import Calls

CALLS = 8


@dataclass(frozen=True)
class Routing:
    tokens: int
    experts: int
    k: int
    groups: int | None = None  # With groups, the routing is DeepSeek-V3's: biased sigmoid scores, and half the groups.
    dtype: torch.dtype = torch.float32
    backward: bool = False


def in_pytorch(logits: Tensor, k: int, bias: Tensor, groups: int | None) -> tuple[Tensor, Tensor]:
    if groups is None:
        weights, ids = logits.float().softmax(-1).topk(k)
    else:
        scores = logits.float().sigmoid()
        ranks = (scores.detach() + bias).unflatten(-1, (groups, -1))
        worst = ranks.topk(2).values.sum(-1).topk(groups // 2, largest=False, sorted=False).indices
        ids = (
            ranks.scatter(-2, worst[..., None].expand(-1, -1, ranks.shape[-1]), -torch.inf).flatten(-2).topk(k).indices
        )
        weights = scores.gather(-1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), ids


def measure(routing: Routing, options: Options) -> dict[str, Record]:
    device, k, groups = options.device, routing.k, routing.groups
    logits = torch.randn(routing.tokens, routing.experts, device=device, dtype=routing.dtype)
    grad, bias = torch.randn(routing.tokens, k, device=device), torch.randn(routing.experts, device=device) / 10
    keywords = {"renormalize": True}
    if groups:
        keywords |= {"score": "sigmoid", "bias": bias, "groups": groups, "top_groups": groups // 2}

    def run(route: partial, logits: Tensor) -> dict[str, Tensor]:
        leaf = logits.detach().requires_grad_(routing.backward)
        weights, ids = route(leaf)
        gradient = {"d_logits": torch.autograd.grad(weights, leaf, grad)[0]} if routing.backward else {}
        return {"weights": weights.detach(), "ids": ids, **gradient}

    def enter(name: str) -> Entry:
        if name == "moefuse":
            route = partial(moefuse.route, k=k, **keywords)
        else:
            function = compile_for(device, in_pytorch) if name == "compiled" else in_pytorch
            route = partial(function, k=k, bias=bias, groups=groups)
        step = Calls([partial(run, route, logits)] * CALLS, device)
        results = step()[-1]
        # Ties may go either way, so each contender is held to the weights of its own choice.
        expected = run(partial(moefuse.reference.route, k=k, expert_ids=results["ids"], **keywords), logits.double())
        del expected["ids"]
        return Entry(step, check(results, expected, routing.dtype))

    records = contest(enter, options)
    add_speed(records, "compiled")
    for record in records.values():
        if "ms" in record:
            record["us_per_call"] = record["ms"] * 1e3 / CALLS
    return records


def variants(**routings: Routing) -> dict[str, Routing]:
    return {
        f"{name}/{variant}": replace(routing, **changes)
        for name, routing in routings.items()
        for variant, changes in {"fp32": {}, "bf16": {"dtype": torch.bfloat16}, "training": {"backward": True}}.items()
    }


SUITE = Suite(
    summary="The router in a CUDA graph: forward, or in `training` forward and backward",
    cases=variants(
        top8of128=Routing(16384, 128, 8), top10of512=Routing(16384, 512, 10), grouped=Routing(16384, 256, 8, 8)
    ),
    toy_cases=variants(toy=Routing(50, 16, 2), grouped=Routing(50, 16, 2, 4)),
    contenders=("moefuse", "compiled", "eager"),
    columns=(Column("us_per_call", "µs", ".1f"), Column("speed", "× compiled", ".2f"), ERROR),
    measure=measure,
    window_ms=20,
)
