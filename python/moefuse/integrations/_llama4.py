"""Llama 4, whose stock code sends every token through every expert, scaled by a weight that is mostly zero.

The classes keep their stock names, by which Transformers' plans and the trainers' wrapping policies find them.
"""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4 import modeling_llama4 as stock

from moefuse.lora._projections import ROLES, factor_arguments, on_backend


class Llama4TextExperts(stock.Llama4TextExperts):
    """Its weights are [E, in, out]. It has no `is_transposed`, so that PEFT's files fit the stock class too."""

    has_gate = True

    def forward(self, hidden_states: Tensor, *routing: Tensor, **options: Any) -> Any:
        if not routing:
            return super().forward(hidden_states)
        for role in ROLES:  # PEFT takes these weights' inputs for their outputs.
            if f"{role}_lora_a" in options:
                options |= factor_arguments(role, options[f"{role}_lora_b"].mT, options[f"{role}_lora_a"].mT)
        return ALL_EXPERTS_FUNCTIONS[self.config._experts_implementation](self, hidden_states, *routing, **options)

    def _operands(self) -> dict[str, Any]:
        gate_up, down = self.gate_up_proj, self.down_proj
        if hasattr(gate_up, "device_mesh") or gate_up.shape != (
            self.num_experts,
            self.hidden_size,
            2 * self.expert_dim,
        ):
            raise ValueError("moefuse does not run Llama 4 under Transformers' tensor-parallel or expert-parallel plan")
        return {"gate_up": gate_up.mT, "down": down.mT, "scale_inputs": True}

    def _apply_gate(self, h: Tensor) -> Any:
        gate, up = h.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class Llama4TextMoe(stock.Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> Any:
        if not on_backend(self.config):
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(-1, ids)), logits


def adopt(module: Any, config: Any) -> None:
    for ours in Llama4TextExperts, Llama4TextMoe:
        if type(module) is ours.__base__:
            module.__class__, module.config = ours, config
