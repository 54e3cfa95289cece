"""moefuse as the experts of Megatron-Core's `MoELayer`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.utils import divide
from torch import Tensor

from moefuse._layer.experts import grouped_experts, is_fp8
from moefuse.integrations._counts import offs_of
from moefuse.integrations._megatron_checkpoints import Placement

__all__ = ["FusedExperts", "fuse_experts"]

#: By `activation_func` and `glu_linear_offset`.
_GATED = {(F.silu, 0): "swiglu", (F.gelu, 0): "geglu", (F.relu, 0): "reglu", (quick_gelu, 1): "swiglu_oai"}
_UNGATED = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", squared_relu: "relu2"}
#: Options that change what the experts compute or how they are stored, with the values at which they do not.
_UNSUPPORTED = {
    "activation_func_tanh_clamp_scale": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_megakernel_backend": None,
    "moe_virtual_expert_load_balance": False,
    "moe_ncclep_zero_copy": False,
    "expert_gtp_weight_remat_size": 1,
}


def fuse_experts(spec: Any, *, precision: str | None = None) -> Any:
    """Puts `FusedExperts` into every `MoESubmodules` of a layer's or a block's spec, and returns that spec."""
    is_fp8(precision)
    if not (found := list(_moe_submodules(spec))):
        raise ValueError("the spec has no MoESubmodules: build it with num_experts set")
    for submodules in found:
        submodules.experts = ModuleSpec(FusedExperts, params={"precision": precision})
    return spec


class FusedExperts(MegatronModule):
    """A rank's experts, stacked. `precision` is that of `moe_experts`, and the other arguments are `MoELayer`'s."""

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        *,
        pg_collection: Any,
        name: str | None = None,
        precision: str | None = None,
    ) -> None:
        super().__init__(config)
        is_fp8(precision)
        for option, neutral in _UNSUPPORTED.items():
            if getattr(config, option, None) not in (None, neutral):
                raise ValueError(f"moefuse's experts do not support {option}={getattr(config, option)!r}")
        self.num_local_experts, self.precision, self._gating = num_local_experts, precision, _gating_of(config)
        self.ep_group, self.tp_group, self.dp_group = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp

        hidden = config.moe_latent_size or config.hidden_size
        inner = divide(config.moe_ffn_hidden_size, self.tp_group.size())
        halves = 2 if config.gated_linear_unit else 1
        self.linear_fc1 = _Stack(config, (num_local_experts, halves * inner, hidden), split_axis=0, halves=halves)
        self.linear_fc2 = _Stack(config, (num_local_experts, hidden, inner), split_axis=1, halves=1)
        # In the stock experts' order, so that a seed gives the same weights.
        for expert in range(num_local_experts if config.perform_initialization else 0):
            self.linear_fc1.initialize(expert, config, config.init_method, self.tp_group)
            self.linear_fc2.initialize(expert, config, config.output_layer_init_method, self.tp_group)
        self.register_load_state_dict_pre_hook(_adapt_stock_state)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        (gate_up, gate_up_bias), (down, down_bias) = self.linear_fc1(), self.linear_fc2()
        out = grouped_experts(
            rows,
            offs_of(tokens_per_expert, rows),
            gate_up,
            down,
            row_weights=probs,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            scale_inputs=self.config.moe_apply_probs_on_input,
            accumulate_into_main_grad=_can_accumulate(gate_up) and _can_accumulate(down),
            precision=self.precision,
            **self._gating,
        )
        return out, None

    def backward_dw(self) -> None:
        """Megatron's hook for delayed weight gradients. Backward has already computed them."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """What the stock experts save."""
        count, first = self.num_local_experts, self.ep_group.rank() * self.num_local_experts
        place = Placement(
            outer=tuple(sharded_offsets),
            experts=range(first, first + count),
            all_experts=self.ep_group.size() * count,
            tp_rank=self.tp_group.rank(),
            tp_size=self.tp_group.size(),
            dp_rank=self.dp_group.rank(),
            singleton=(metadata or {}).get("singleton_local_shards", False),
        )
        state = {}
        for name, stack in self.named_children():
            ours, theirs, gated = f"{prefix}{name}", f"{prefix}experts.{name}", stack.halves == 2
            state[f"{ours}.weight"] = place.stack(f"{theirs}.weight", stack.weight, stack.split_axis, gated)
            if stack.bias is not None:
                state[f"{ours}.bias"] = place.stack(
                    f"{theirs}.bias", stack.bias, None if stack.split_axis else 0, gated
                )
            for expert in place.experts:
                state[f"{ours}._extra_state{expert}"] = place.no_state(f"{theirs}._extra_state", expert)
        return state

    def _fused_down(self) -> tuple[Tensor, torch.dtype | None]:
        return self.linear_fc2.weight, None


class _Stack(torch.nn.Module):
    """One linear layer of each expert. Megatron knows a bias by its name, and gathers parameters before a call."""

    def __init__(self, config: Any, shape: tuple[int, int, int], split_axis: int, halves: int) -> None:
        super().__init__()
        self.split_axis, self.halves = split_axis, halves
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        like: Any = {"device": device, "dtype": config.params_dtype}
        self.weight = torch.nn.Parameter(torch.empty(shape, **like))
        self.bias = torch.nn.Parameter(torch.zeros(shape[:2], **like)) if config.add_bias_linear else None

        layers.set_tensor_model_parallel_attributes(self.weight, True, 1 + split_axis, halves)
        if self.bias is not None and split_axis == 0:
            layers.set_tensor_model_parallel_attributes(self.bias, True, 1, halves)
        # Whether the ranks that share these parameters are those that share the dense ones.
        like_dense = config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        like_dense &= config.expert_model_parallel_size == getattr(config, "gtp_weight_remat_size", 1) == 1
        for parameter in self.parameters():
            parameter.allreduce = like_dense  # type: ignore[attr-defined]

    def initialize(self, expert: int, config: Any, method: Any, group: Any) -> None:
        weight, axis = self.weight.detach()[expert], self.split_axis
        if not config.use_cpu_initialization:
            layers._initialize_affine_weight_gpu(weight, method, axis, self.halves, is_expert=True)
            return
        whole = list(weight.shape)
        whole[axis] *= group.size()
        ranks = {"rank": group.rank(), "world_size": group.size(), "params_dtype": weight.dtype}
        layers._initialize_affine_weight_cpu(weight, *whole, weight.shape[axis], axis, method, self.halves, **ranks)

    def forward(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


def _can_accumulate(weight: Any) -> bool:
    """Megatron's DDP adds any other gradient to `main_grad` itself, and its FSDP has no buffer before backward."""
    if not hasattr(weight, "grad_added_to_main_grad") or hasattr(weight, "__fsdp_param__"):
        return False
    return getattr(weight, "main_grad", None) is not None and weight.main_grad.dtype == torch.float32


def _gating_of(config: Any) -> dict[str, Any]:
    function, offset = config.activation_func, config.glu_linear_offset
    activation = _GATED.get((function, offset)) if config.gated_linear_unit else _UNGATED.get(function)
    if activation is None:
        raise ValueError(
            f"moefuse does not fuse activation_func={getattr(function, '__name__', function)} with "
            f"gated_linear_unit={config.gated_linear_unit} and glu_linear_offset={offset}"
        )
    return {"activation": activation, "limit": config.activation_func_clamp_value if config.gated_linear_unit else None}


def _adapt_stock_state(module: Any, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """Stacks the tensors of `SequentialMLP` or `TEGroupedMLP`, which a lenient `load_state_dict` would pass over."""
    for name, _ in module.named_parameters():
        for pattern in f"local_experts.{{}}.{name}", f"{name}{{}}":
            keys = [prefix + pattern.format(expert) for expert in range(module.num_local_experts)]
            if all(key in state for key in keys):
                state[prefix + name] = torch.stack([state.pop(key) for key in keys])
    for key in [key for key in state if key.startswith(prefix) and "._extra_state" in key]:
        del state[key]


def _moe_submodules(spec: Any) -> Iterator[Any]:
    """Specs nest through dataclasses, lists and partial functions."""
    if isinstance(spec, MoESubmodules):
        yield spec
        return
    parts: Any = spec if isinstance(spec, (list, tuple)) else ()
    if isinstance(spec, functools.partial):
        parts = *spec.args, *spec.keywords.values()
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        parts = vars(spec).values()
    for part in parts:
        yield from _moe_submodules(part)
