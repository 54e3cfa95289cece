"""The experts of a Mixture-of-Experts layer, as a module."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer.activations import ACTIVATIONS
from moefuse._layer.experts import is_fp8, moe_experts
from moefuse.nn._adapted import accept_wrapped_keys
from moefuse.nn._fsdp_inputs import TakesRoutingWeights
from moefuse.nn._initialization import uniform_


class Experts(TakesRoutingWeights):
    """A stack of feed-forward experts. `moefuse.moe_experts` describes the options and the result.

    The parameters are named and laid out as in Transformers: `gate_up_proj` [E, 2I, H] ([E, I, H] for an ungated
    activation), `down_proj` [E, H, I] and, with `bias`, `gate_up_proj_bias` and `down_proj_bias`.
    """

    precision: str | None = None  # for modules that were pickled without one

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        interleaved: bool = False,
        limit: float | None = None,
        alpha: float = 1.702,
        accumulate_into_main_grad: bool = False,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        for name, size in sizes.items():
            if size < 0:
                raise ValueError(f"{name} must not be negative, got {size}")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
        is_fp8(precision)
        gated = ACTIVATIONS[activation]
        if limit is not None and not gated:
            raise ValueError(f"limit needs a gated activation, got {activation!r}")

        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.interleaved = interleaved
        self.limit = limit
        self.alpha = alpha
        self.accumulate_into_main_grad = accumulate_into_main_grad
        self.precision = precision

        def per_expert(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        width = 2 * intermediate_size if gated else intermediate_size
        self.gate_up_proj = per_expert(width, hidden_size)
        self.down_proj = per_expert(hidden_size, intermediate_size)
        self.gate_up_proj_bias = per_expert(width) if bias else None
        self.down_proj_bias = per_expert(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert as `torch.nn.Linear` would: uniform within ±1/√fan_in."""
        for weight, bias in (self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias):
            bound = max(weight.shape[-1], 1) ** -0.5
            uniform_(weight, bound)
            if bias is not None:
                uniform_(bias, bound)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        shared: Tensor | None = None,
        shared_weight: float = 1.0,
        **lora: Any,
    ) -> Tensor:
        """Send each token of x [..., H] to its experts `ids` [..., k], and sum their outputs by `weights` [..., k].

        `lora` is for the adapters' factors, under their names in `moefuse.moe_experts`.
        """
        return moe_experts(
            x,
            ids,
            weights,
            self.gate_up_proj,
            self.down_proj,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            activation=self.activation,
            interleaved=self.interleaved,
            limit=self.limit,
            alpha=self.alpha,
            shared=shared,
            shared_weight=shared_weight,
            accumulate_into_main_grad=self.accumulate_into_main_grad,
            precision=self.precision,
            **lora,
        )

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"bias={self.down_proj_bias is not None}, precision={self.precision!r}"
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        accept_wrapped_keys(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
