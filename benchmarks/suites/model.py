"""A whole Transformers model, forward and backward, with only the experts' backend changed."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, add_speed, check, contest
from ..layers import peer
from ..probes import step_memory
from ..suite import ERROR, TIME, Column, Options, Record, Suite
from ..training import gradients
from ..workload import SHAPES, TOY, Forward, Inputs, Layer, reference_forward

BACKENDS = {"moefuse": "moefuse", "transformers": "grouped_mm"}


@dataclass(frozen=True)
class Model:
    """Of Qwen3's MoE architecture. The layer's tokens are divided among the sequences."""

    layer: Layer
    layers: int
    sequences: int
    vocabulary: int
    heads: int
    key_value_heads: int
    head_size: int


def build(case: Model, device: torch.device) -> Any:
    transformers = peer("transformers")
    moefuse.integrations.transformers.register()
    config = transformers.Qwen3MoeConfig(
        vocab_size=case.vocabulary,
        num_hidden_layers=case.layers,
        hidden_size=case.layer.hidden,
        moe_intermediate_size=case.layer.intermediate,
        num_experts=case.layer.experts,
        num_experts_per_tok=case.layer.top_k,
        norm_topk_prob=True,
        num_attention_heads=case.heads,
        num_key_value_heads=case.key_value_heads,
        head_dim=case.head_size,
        use_cache=False,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=case.layer.dtype)


def check_experts(layer: Layer, experts: torch.nn.Module, loss: Forward) -> Record:
    """Checks one layer's experts on what reaches them: the whole model in fp32 would route some tokens otherwise."""
    calls: list[tuple[tuple[Tensor, ...], Tensor]] = []
    with experts.register_forward_hook(lambda _, arguments, out: calls.append((arguments, out))):
        total = loss()
    [(arguments, out)] = calls
    inputs = Inputs(*arguments, experts.gate_up_proj, experts.down_proj)
    (grad_out,) = torch.autograd.grad(total, out, retain_graph=True)
    wide = inputs.widened()
    exact = reference_forward(layer, wide)
    results, expected = gradients(out, inputs, grad_out), gradients(exact, wide, grad_out.float())
    del expected["d_x"]  # In the model, x's gradient also has a part that comes through the router.
    return check(results | {"out": out}, expected | {"out": exact.detach()}, layer.dtype)


def measure(case: Model, options: Options) -> dict[str, Record]:
    shared_model = cache(partial(build, case, options.device))
    tokens = torch.randint(case.vocabulary, (case.layer.tokens,), device=options.device).view(case.sequences, -1)

    def enter(name: str) -> Entry:
        model = shared_model()
        parameters = list(model.parameters())

        def forward() -> Tensor:
            model.set_experts_implementation(BACKENDS[name])
            return model(tokens, labels=tokens).loss

        def backward(loss: Tensor) -> object:
            return torch.autograd.grad(loss, parameters)

        figures = check_experts(case.layer, model.model.layers[-1].mlp.experts, forward)
        if tokens.is_cuda:
            _, peak = step_memory(forward, backward)
            figures["total_gb"] = (peak + sum(each.nbytes for each in parameters)) / 1e9
        return Entry(lambda: backward(forward()), figures)

    records = contest(enter, options)
    add_speed(records, "transformers")
    return records


SUITE = Suite(
    summary="A Transformers model, forward plus backward",
    cases={
        "qwen3-30b": Model(
            SHAPES["qwen3-30b"], layers=4, sequences=4, vocabulary=8192, heads=32, key_value_heads=4, head_size=128
        )
    },
    toy_cases={"toy": Model(TOY, layers=2, sequences=2, vocabulary=64, heads=2, key_value_heads=1, head_size=16)},
    contenders=tuple(BACKENDS),
    columns=(TIME, Column("speed", "speed over transformers", ".2f"), Column("total_gb", "total GB", ".1f"), ERROR),
    measure=measure,
    window_ms=500,
)
