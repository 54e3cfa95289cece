"""The layer's forms: gate and up joined or apart, and `grouped_experts` on sorted rows, with and without weights."""

from functools import partial

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, check
from ..suite import ERROR, RATE, SHARE_OF_BMM, TIME, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Layer
from .layer import against_bmm


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().requires_grad_()


def joined(training: Training) -> Entry:
    return training.enter("moefuse")


def apart(training: Training) -> Entry:
    gate, up = map(leaf, training.inputs.gate_up.chunk(2, 1))
    leaves = training.inputs.leaves() | {"gate_up": gate, "up": up}

    def step() -> dict[str, Tensor]:
        out = moefuse.moe_experts(**training.inputs.tensors() | leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), training.grad_out)
        return {"out": out} | {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}

    results = step()
    results["d_gate_up"] = torch.cat([results["d_gate_up"], results["d_up"]], 1)
    return Entry(step, check(results, training.expected, training.layer.dtype))


def grouped(training: Training, weighted: bool) -> Entry:
    """The check puts the gather and the combine around it. The clock sees neither."""
    layer, inputs = training.layer, training.inputs
    ids, slot_of_row = inputs.expert_ids.flatten().sort()
    offs, token_of_row = ids.bincount(minlength=layer.experts).cumsum(0).int(), slot_of_row // layer.top_k
    x, weights = inputs.x[token_of_row], inputs.expert_weights.flatten()[slot_of_row]

    def experts(x: Tensor, row_weights: Tensor | None = None) -> Tensor:
        return moefuse.grouped_experts(x, offs, inputs.gate_up, inputs.down, row_weights=row_weights)

    rows = experts(x, weights) if weighted else experts(x) * weights[:, None]
    out = rows[slot_of_row.argsort()].unflatten(0, (layer.tokens, -1)).sum(1).to(layer.dtype)
    figures = check(training.backward(out), training.expected, layer.dtype)

    own, grad = [leaf(x), leaf(weights)][: 1 + weighted], training.grad_out[token_of_row]
    return Entry(lambda: torch.autograd.grad(experts(*own), [*own, inputs.gate_up, inputs.down], grad), figures)


FORMS = {
    "joined": joined,
    "apart": apart,
    "grouped": partial(grouped, weighted=False),
    "row-weights": partial(grouped, weighted=True),
}


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    training = Training(layer, options.device)
    return against_bmm(training, lambda name: FORMS[name](training), options)


SUITE = Suite(
    summary="The forms of the experts layer, forward plus backward",
    cases=SHAPES,
    toy_cases={"toy": TOY},
    contenders=("bmm", *FORMS),
    columns=(TIME, RATE, SHARE_OF_BMM, ERROR),
    measure=measure,
    window_ms=50,
)
