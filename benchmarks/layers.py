"""The implementations of the layer, each through its public call. A peer is imported only when it is asked for."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

import moefuse

from . import compiled
from .contest import Unavailable
from .workload import Forward, Inputs, Layer, arguments

TRANSFORMERS_MODULE = "transformers.integrations.moe"

# Liger tunes some 240 kernel variants for each shape, which takes minutes, and all that it offers instead is one fixed
# variant of each kernel. Set this to 1 to have it tune.
LIGER_AUTOTUNE = "LIGER_FUSED_MOE_AUTOTUNE"


def peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # A peer built for another torch fails in many ways.
        raise Unavailable(f"cannot import {module}: {error}") from error


def moefuse_layer(layer: Layer, inputs: Inputs) -> Forward:
    return partial(moefuse.moe_experts, **arguments(layer, inputs))


def compile_for(device: torch.device, function: Callable, fullgraph: bool = True) -> Callable:
    torch.compiler.reset()  # Each case is compiled for its own sizes, and they would exceed the recompile limit.
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # A CPU only tries the suites out, so skip the C++.
    return torch.compile(function, fullgraph=fullgraph, dynamic=False, backend=backend)


def compiled_layer(layer: Layer, inputs: Inputs) -> Forward:
    from torch._functorch import config

    # Lets the whole traced graph be found in the cache on disk, and not just its kernels.
    config.autograd_cache_allow_custom_autograd_functions = True
    traceable = layer.dtype == torch.bfloat16  # F.grouped_mm's fake kernel refuses every other type.
    function = compile_for(inputs.x.device, compiled.moe_experts, fullgraph=traceable)
    grouped_mm = F.grouped_mm if traceable else torch.compiler.disable(F.grouped_mm)
    activation = compiled.gpt_oss_swiglu if layer.gpt_oss else compiled.swiglu
    return partial(function, grouped_mm, activation, **inputs.tensors())


def transformers_layer(layer: Layer, inputs: Inputs) -> Forward:
    @peer(TRANSFORMERS_MODULE).use_experts_implementation
    class Experts(torch.nn.Module):
        def __init__(self, config: SimpleNamespace) -> None:
            super().__init__()
            self.num_experts, self.act_fn = layer.experts, F.silu
            self.gate_up_proj, self.down_proj = inputs.gate_up, inputs.down

    experts = Experts(SimpleNamespace(_experts_implementation="grouped_mm"))
    ids = inputs.expert_ids.long()
    # Its models narrow the routing weights; in fp32 they would widen every row that they scale.
    return lambda: experts(inputs.x, ids, inputs.expert_weights.to(layer.dtype))


def liger_layer(layer: Layer, inputs: Inputs) -> Forward:
    if not inputs.x.is_cuda:
        raise Unavailable("needs a GPU")
    os.environ.setdefault(LIGER_AUTOTUNE, "0")
    function = peer("liger_kernel.ops").LigerFusedMoEFunction
    return lambda: function.apply(
        inputs.x, inputs.gate_up, inputs.down, inputs.expert_ids, inputs.expert_weights.to(layer.dtype)
    )


def sonic_layer(layer: Layer, inputs: Inputs) -> Forward:
    """What its top-k layer does after the router. Its public call for given routes allows any k, and is slower."""
    if not inputs.x.is_cuda:
        raise Unavailable("needs a GPU")
    sonic, swiglu = peer("sonicmoe.functional"), peer("sonicmoe.enums").ActivationType.SWIGLU
    ids, k = inputs.expert_ids, layer.top_k

    def forward() -> torch.Tensor:
        counts, starts = ids.new_empty(layer.experts), ids.new_empty(layer.experts + 1)
        maps = [ids.new_empty(layer.slots) for _ in range(3)]  # between rows, tokens and slots
        sonic.TC_topk_router_metadata_triton(ids, layer.experts, counts, starts, *maps)
        shared = (k, *maps, None, False, swiglu)
        gate_up, down = inputs.gate_up.permute(1, 2, 0), inputs.down.permute(1, 2, 0)
        a, h = sonic._UpProjection.apply(
            inputs.x, gate_up, None, starts, layer.slots, *shared, False, not layer.interleaved
        )
        return sonic._DownProjection.apply(a, h, down, None, inputs.expert_weights, starts, layer.tokens, *shared)

    return forward


LAYERS: dict[str, Callable[[Layer, Inputs], Forward]] = {
    "moefuse": moefuse_layer,
    "compiled": compiled_layer,
    "transformers": transformers_layer,
    "liger": liger_layer,
    "sonic": sonic_layer,
}


def caveat(name: str, layer: Layer) -> str | None:
    """What a reader must know before comparing this contender's time."""
    if name == "liger" and os.environ.get(LIGER_AUTOTUNE) == "0":
        return f"its autotuning is off ({LIGER_AUTOTUNE}=0)"
    if name == "compiled" and layer.dtype != torch.bfloat16:
        return "F.grouped_mm has a grouped kernel for bf16 only, and otherwise loops over the experts on the host"
    return None
