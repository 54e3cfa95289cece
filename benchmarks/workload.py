"""The layer's sizes and inputs."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

import moefuse.reference

Forward = Callable[[], Tensor]


@dataclass(frozen=True)
class Layer:
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    routing: Literal["natural", "skewed", "skipping"] = "natural"
    dtype: torch.dtype = torch.bfloat16
    gpt_oss: bool = False  # Transposed, interleaved and biased weights, and the clamped activation.
    interleaved: bool = False  # Gate and up rows alternate. Only moefuse and SonicMoE take that with plain SwiGLU.

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def expert_bytes(self) -> int:
        return 3 * self.hidden * self.intermediate * self.dtype.itemsize

    @property
    def h_bytes(self) -> int:
        """The size of the up projection's result, the least that backward can do with unless it recomputes."""
        return self.slots * 2 * self.intermediate * self.dtype.itemsize


SHAPES = {
    "olmoe": Layer(16384, 2048, 1024, 64, 8),
    "qwen3-30b": Layer(16384, 2048, 768, 128, 8),
    "gpt-oss-20b": Layer(16384, 2880, 2880, 32, 4),  # Its sizes, with plain SwiGLU; the sweep has the real thing.
    "mixtral": Layer(8192, 4096, 14336, 8, 2),
    "fine-7b": Layer(24576, 1536, 256, 128, 8),
    "fine-30b": Layer(32768, 4096, 512, 128, 8),
}
TOY = Layer(24, 32, 16, 4, 2)

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0


@dataclass(frozen=True)
class Inputs:
    """The tensors of `moefuse.moe_experts`, under its names. An id equal to the number of experts means "skip"."""

    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {each.name: tensor for each in fields(self) if (tensor := getattr(self, each.name)) is not None}

    def leaves(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.requires_grad}

    def widened(self) -> "Inputs":
        return replace(self, **{name: leaf.detach().float().requires_grad_() for name, leaf in self.leaves().items()})


def route(layer: Layer, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and weights: the top k of N(0, 1) logits plus an N(0, 0.2²) offset per expert."""
    # As on one of four expert-parallel ranks, three quarters of the experts live elsewhere.
    experts = layer.experts * (4 if layer.routing == "skipping" else 1)
    logits = torch.randn(layer.tokens, experts, device=device) + 0.2 * torch.randn(experts, device=device)
    scores, ids = logits.topk(layer.top_k)
    if layer.routing == "skewed":
        # Expert 0 takes 30 % of the slots, so a token may name it twice, and the last quarter take none.
        others = torch.randint_like(ids, 1, experts - experts // 4)
        ids = torch.where(torch.rand_like(scores) < 0.3, 0, others)
    return ids.clamp(max=layer.experts).int(), scores.softmax(-1)


def make_inputs(layer: Layer, device: torch.device) -> Inputs:
    """Random inputs that keep every activation at unit scale."""

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=layer.dtype, device=device).normal_(std=std)

    def weight(rows: int, columns: int) -> Tensor:
        if layer.gpt_oss:
            return normal(layer.experts, columns, rows, std=columns**-0.5).mT
        return normal(layer.experts, rows, columns, std=columns**-0.5)

    ids, weights = route(layer, device)
    floats = {
        "x": normal(layer.tokens, layer.hidden),
        "expert_weights": weights,
        "gate_up": weight(2 * layer.intermediate, layer.hidden),
        "down": weight(layer.hidden, layer.intermediate),
    }
    if layer.gpt_oss:
        floats["gate_up_bias"] = normal(layer.experts, 2 * layer.intermediate, std=0.5)
        floats["down_bias"] = normal(layer.experts, layer.hidden, std=0.5)
    return Inputs(expert_ids=ids, **{name: tensor.requires_grad_() for name, tensor in floats.items()})


def arguments(layer: Layer, inputs: Inputs) -> dict[str, Any]:
    """The keyword arguments of `moefuse.moe_experts` and of its reference."""
    gpt_oss = {"activation": "swiglu_oai", "interleaved": True, "alpha": GPT_OSS_ALPHA, "limit": GPT_OSS_LIMIT}
    return {**inputs.tensors(), **(gpt_oss if layer.gpt_oss else {"interleaved": layer.interleaved})}


def reference_forward(layer: Layer, inputs: Inputs) -> Tensor:
    return moefuse.reference.moe_experts(**arguments(layer, inputs))
