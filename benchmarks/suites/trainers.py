"""torchtitan's and Megatron-Core's whole MoE layers, router included, with only the experts changed."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import moefuse

from ..contest import Entry, add_speed, check, contest
from ..layers import peer
from ..suite import ERROR, TIME, Column, Options, Record, Suite
from ..workload import SHAPES, TOY, Layer, make_inputs, reference_forward

PRECISIONS = {"moefuse": None, "moefuse-fp8": "fp8"}


@dataclass(frozen=True)
class Case:
    layer: Layer
    trainer: Literal["torchtitan", "megatron"]
    compiled: bool = False


class Layers:
    """One case's weights and inputs, which all contenders share."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.inputs = case, device, make_inputs(case.layer, device)
        self.grad_out, x = torch.randn_like(self.inputs.x), self.inputs.x
        self.router = torch.randn(case.layer.experts, case.layer.hidden).to(x) * case.layer.hidden**-0.5

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        """The weights' gradients have each trainer's own layout, and are left to the tests."""
        wide = self.inputs.widened()
        scores, ids = (wide.x @ self.router.float().T).topk(self.case.layer.top_k)
        out = reference_forward(self.case.layer, replace(wide, expert_ids=ids, expert_weights=scores.softmax(-1)))
        return {"out": out.detach(), "d_x": torch.autograd.grad(out, wide.x, self.grad_out.float())[0]}

    def enter(self, name: str) -> Entry:
        moe, call = getattr(self, self.case.trainer)(name)

        def step() -> dict[str, Tensor]:
            moe.zero_grad()
            out = call(x := self.inputs.x.detach().requires_grad_())
            out.backward(self.grad_out)
            return {"out": out, "d_x": x.grad}

        figures = check(step(), self.expected, torch.float8_e4m3fn if PRECISIONS.get(name) else self.case.layer.dtype)
        if name not in PRECISIONS:
            figures["note"] = type(moe.get_submodule(moefuse.report(moe)[0].name)).__name__
        return Entry(step, figures)

    def torchtitan(self, name: str) -> tuple[torch.nn.Module, Callable[[Tensor], Tensor]]:
        """As its Qwen3 configures the layer."""
        layer, common = self.case.layer, peer("torchtitan.models.common")
        make, sizes = peer("torchtitan.models.common.config_utils"), {"dim": layer.hidden, "top_k": layer.top_k}
        router = make.make_router_config(
            **sizes, num_experts=layer.experts, gate_param_init={}, score_func=common.Softmax.Config(), route_norm=True
        )
        router.gate.inplace_wgrad_accum = False  # It cannot be compiled.
        experts = make.make_routed_experts_config(
            **sizes, hidden_dim=layer.intermediate, num_experts=layer.experts, param_init={}, enable_ep=False
        )
        if name in PRECISIONS:
            experts = moefuse.integrations.torchtitan.fuse_experts(experts, precision=PRECISIONS[name])
        with self.device:
            moe = make.make_moe_config(
                num_experts=layer.experts, router=router, routed_experts=experts, enable_sp=False
            ).build()
        moe.router.gate.weight = torch.nn.Parameter(self.router)
        moe.routed_experts.w13.weight = torch.nn.Parameter(self.inputs.gate_up.detach().unflatten(1, (2, -1)))
        moe.routed_experts.w2.weight = torch.nn.Parameter(self.inputs.down.detach())
        backend = "inductor" if self.device.type == "cuda" else "aot_eager"
        return moe, torch.compile(moe, dynamic=False, backend=backend) if self.case.compiled else moe

    def megatron(self, name: str) -> tuple[torch.nn.Module, Callable[[Tensor], Tensor]]:
        """Under its DDP, so that the gradients end in fp32 buffers. Transformer Engine's experts are its fastest."""
        layer, has_te = self.case.layer, importlib.util.find_spec("transformer_engine") is not None
        transformer, distributed = peer("megatron.core.transformer"), peer("megatron.core.distributed")
        config = transformer.TransformerConfig(
            num_layers=1,
            num_attention_heads=1,
            hidden_size=layer.hidden,
            moe_ffn_hidden_size=layer.intermediate,
            num_moe_experts=layer.experts,
            moe_router_topk=layer.top_k,
            moe_router_dtype="fp32",
            moe_router_load_balancing_type="none",
            moe_token_dispatcher_type="alltoall",
            moe_grouped_gemm=has_te,
            moe_permute_fusion=has_te,
            gradient_accumulation_fusion=has_te,
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            bias_activation_fusion=True,
            params_dtype=layer.dtype,
            use_cpu_initialization=self.device.type == "cpu",
            perform_initialization=False,
        )
        spec = peer("megatron.core.models.gpt.moe_module_specs").get_moe_module_spec(has_te, layer.experts, has_te)
        if name in PRECISIONS:
            spec = moefuse.integrations.megatron.fuse_experts(spec, precision=PRECISIONS[name])
        moe = (spec if callable(spec) else partial(transformer.build_module, spec))(config=config).to(self.device)
        moe.set_layer_number(1)
        with torch.no_grad():
            moe.router.weight.copy_(self.router)
            for key, stack in ("linear_fc1", self.inputs.gate_up), ("linear_fc2", self.inputs.down):
                parameters = [each for path, each in moe.experts.named_parameters() if key in path]
                for parameter, part in zip(parameters, stack.chunk(len(parameters)), strict=True):
                    parameter.copy_(part.view_as(parameter))
        options = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        model = distributed.DistributedDataParallel(config, options, moe)
        return moe, lambda x: model(x[:, None])[0].squeeze(1)


@contextmanager
def megatron_on_one_rank(device: torch.device) -> Iterator[None]:
    state, utilities = peer("megatron.core.parallel_state"), peer("megatron.core.transformer.moe.moe_utils")
    vars(utilities).setdefault("te_general_gemm", None)  # Without Transformer Engine, 0.16 leaves it undefined.
    with ExitStack() as stack:
        if device.type == "cpu":  # A CPU only tries the suite out.
            streams = {name: mock.MagicMock() for name in ("Stream", "current_stream", "stream")}
            stack.enter_context(mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        state.initialize_model_parallel()
        stack.callback(state.destroy_model_parallel)
        yield


def measure(case: Case, options: Options) -> dict[str, Record]:
    torch.compiler.reset()
    with megatron_on_one_rank(options.device) if case.trainer == "megatron" else nullcontext():
        records = contest(Layers(case, options.device).enter, options)
    add_speed(records, "stock")
    return records


def cases(layer: Layer) -> dict[str, Case]:
    return {
        "torchtitan/eager": Case(layer, "torchtitan"),
        "torchtitan/compiled": Case(layer, "torchtitan", compiled=True),
        "megatron": Case(layer, "megatron"),
    }


SUITE = Suite(
    summary="Trainers' own MoE layers at Qwen3-30B's sizes, forward plus backward",
    cases=cases(SHAPES["qwen3-30b"]),
    toy_cases=cases(TOY),
    contenders=(*PRECISIONS, "stock"),
    columns=(TIME, Column("speed", "speed over stock", ".2f"), ERROR),
    measure=measure,
    window_ms=150,
)
