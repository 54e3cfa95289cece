"""DBRX, which keeps the gates, the up projections and the down projections of all experts as three matrices."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.dbrx import modeling_dbrx as stock

from moefuse.lora._projections import on_backend


class DbrxExperts(stock.DbrxExperts):
    has_gate = True

    @property
    def act_fn(self) -> Any:
        return self.mlp.activation_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if not on_backend(self.config):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        backend = ALL_EXPERTS_FUNCTIONS[self.config._experts_implementation]
        return backend(self, hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)

    def _operands(self) -> dict[str, Any]:
        shape = self.num_experts, self.ffn_hidden_size, self.hidden_size
        return {"gate_up": self.mlp.w1.view(shape), "up": self.mlp.v1.view(shape), "down": self.mlp.w2.view(shape).mT}

    def _apply_gate(self, h: Tensor) -> Any:
        gate, up = h.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def adopt(module: Any, config: Any) -> None:
    if type(module) is stock.DbrxExperts:
        module.__class__, module.config = DbrxExperts, config
