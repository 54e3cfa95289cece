"""A training step of the layer with low-rank adapters on both stacks of weights, against training the weights."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import moefuse

from ..contest import Entry, add_speed, check, contest
from ..layers import moefuse_layer, peer
from ..probes import parameter_gradient_bytes, step_memory
from ..suite import ERROR, KEPT, PEAK, TIME, Column, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Forward, Layer, arguments

# Each contender with adapters: its Transformers backend, and who applies the adapters.
ADAPTED = {
    "moefuse": ("moefuse", "moefuse"),
    "peft-moefuse": ("moefuse", "peft"),
    "peft": ("grouped_mm", "peft"),
}


@dataclass(frozen=True)
class Case:
    layer: Layer
    rank: int


class Tuning:
    """One case's inputs and adapters, which all contenders share."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.training = case, Training(case.layer, device)

    def model(self, backend: str) -> torch.nn.Module:
        """Qwen3's experts on the case's own weights, as the only child of a module."""
        layer, inputs = self.case.layer, self.training.inputs
        qwen = peer("transformers.models.qwen3_moe.modeling_qwen3_moe")
        moefuse.integrations.transformers.register()
        config = qwen.Qwen3MoeConfig(num_experts=layer.experts, experts_implementation=backend)
        with torch.device("meta"):
            experts = qwen.Qwen3MoeExperts(config)
        experts.gate_up_proj = torch.nn.Parameter(inputs.gate_up.detach())
        experts.down_proj = torch.nn.Parameter(inputs.down.detach())
        return torch.nn.ModuleDict({"experts": experts})

    @cached_property
    def ours(self) -> torch.nn.Module:
        model = self.model("moefuse")
        moefuse.lora.add_adapters(model, self.case.rank, alpha=2 * self.case.rank)
        for adapter in model.experts.adapters.values():
            torch.nn.init.normal_(adapter.b, std=0.25 * self.case.rank**-0.5)
        return model

    def adapted(self, backend: str, applier: str) -> torch.nn.Module:
        if applier == "moefuse":
            return self.ours
        with tempfile.TemporaryDirectory() as folder:
            moefuse.lora.save_adapters(self.ours, folder)
            return peer("peft").PeftModel.from_pretrained(self.model(backend), folder, is_trainable=True)

    def backward(self, out: Tensor, x: Tensor, weights: Tensor, model: torch.nn.Module) -> dict[str, Tensor]:
        leaves = {"x": x, "expert_weights": weights} | {n: p for n, p in model.named_parameters() if p.requires_grad}
        grads = torch.autograd.grad(out, list(leaves.values()), self.training.grad_out.to(out.dtype))
        return {"out": out} | {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        wide = self.training.inputs.widened()
        factors = {name: each for adapter in self.ours.experts.adapters.values() for name, each in adapter().items()}
        out = moefuse.reference.moe_experts(**arguments(self.case.layer, wide), **factors)
        return self.backward(out, wide.x, wide.expert_weights, self.ours) | {"out": out.detach()}

    def enter(self, name: str) -> Entry:
        layer, inputs = self.case.layer, self.training.inputs
        if name == "full":
            return self.checked(moefuse_layer(layer, inputs), self.training.backward, self.training.expected)
        model, ids = self.adapted(*ADAPTED[name]), inputs.expert_ids.long()
        return self.checked(
            # Transformers' models narrow the routing weights.
            lambda: model.experts(inputs.x, ids, inputs.expert_weights.to(layer.dtype)),
            lambda out: self.backward(out, inputs.x, inputs.expert_weights, model),
            self.expected,
        )

    def checked(
        self, forward: Forward, backward: Callable[[Tensor], dict[str, Tensor]], expected: dict[str, Tensor]
    ) -> Entry:
        results = backward(forward())
        # PEFT's factors have other names and layouts, so its adapters' gradients are left to the tests.
        figures = check(results, {key: expected[key] for key in results if key in expected}, self.case.layer.dtype)
        if self.training.grad_out.is_cuda:
            kept, peak = step_memory(forward, backward)
            peak -= parameter_gradient_bytes(results)
            figures |= {"kept_mb": kept / 1e6, "peak_mb": peak / 1e6}
        return Entry(lambda: backward(forward()), figures)


def measure(case: Case, options: Options) -> dict[str, Record]:
    records = contest(Tuning(case, options.device).enter, options)
    add_speed(records, "full")
    return records


SUITE = Suite(
    summary="The experts layer with LoRA, forward plus backward",
    cases={
        "qwen3-30b/r16": Case(SHAPES["qwen3-30b"], 16),
        "qwen3-30b/r64": Case(SHAPES["qwen3-30b"], 64),
        "mixtral/r16": Case(SHAPES["mixtral"], 16),
    },
    toy_cases={"toy": Case(TOY, 4)},
    contenders=(*ADAPTED, "full"),
    columns=(
        TIME,
        Column("speed", "speed over full", ".2f"),
        KEPT,
        PEAK,
        ERROR,
    ),
    measure=measure,
    window_ms=150,
)
