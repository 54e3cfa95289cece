"""Megatron-Core's own MoELayer, DDP and distributed checkpoints, with its experts and with moefuse's."""

import multiprocessing
import queue
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moefuse
from ranks import on_every_rank, two_ranks
from support_compare import assert_close, assert_identical, raises_naming

pytest.importorskip("megatron.core")
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec, build_module

from moefuse.integrations.megatron import FusedExperts, fuse_experts

E, H, INNER, T = 4, 64, 32, 48
FORMS = {
    "swiglu": {},
    "gelu": {"gated_linear_unit": False, "activation_func": F.gelu, "add_bias_linear": True},
    "relu2": {"gated_linear_unit": False, "activation_func": squared_relu},
    "gpt_oss": {
        "activation_func": quick_gelu,
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": 1.0,
        "add_bias_linear": True,
    },
    "llama4": {"moe_router_topk": 1, "moe_router_score_function": "sigmoid", "moe_apply_probs_on_input": True},
}
EP, TP = {"expert_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}
both_devices = pytest.mark.parametrize("world", ["2_cpu", "2_cuda"], indirect=True)


def all_to_all_single(output, rows, stock=dist.all_to_all_single, **options):
    """Megatron turns the sizes into lists only on their way from a GPU."""
    lists = {name: each.tolist() for name, each in options.items() if torch.is_tensor(each)}
    return stock(output, rows, **options | lists)


@contextmanager
def megatron(device, sizes=None):
    """Its process groups. On the CPU, it is told that the current GPU is the host. Its fusions are not compiled."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Without Transformer Engine, 0.16 leaves this name undefined.
        stack.enter_context(mock.patch.object(moe_utils, "te_general_gemm", None, create=True))
        if device == "cpu":
            streams = {name: mock.MagicMock() for name in ("Stream", "current_stream", "stream", "synchronize")}
            stack.enter_context(mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams))
            stack.enter_context(mock.patch.object(dist, "all_to_all_single", all_to_all_single))
        parallel_state.initialize_model_parallel(**(sizes or {}))
        stack.callback(parallel_state.destroy_model_parallel)
        yield


def build(device, fused, precision=None, seed=0, **options):
    def initialize(weight):
        return torch.nn.init.normal_(weight, std=H**-0.5)

    defaults = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False, "moe_router_topk": 2}
    defaults |= {"moe_token_dispatcher_type": "alltoall", "use_cpu_initialization": True}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=H,
        num_attention_heads=2,
        num_moe_experts=E,
        moe_ffn_hidden_size=INNER,
        moe_router_load_balancing_type="none",
        init_method=initialize,
        output_layer_init_method=initialize,
        **defaults | options,
    )
    config.sequence_parallel = config.tensor_model_parallel_size > 1
    spec = get_moe_module_spec(use_te=False, num_experts=E, moe_grouped_gemm=False)
    spec = fuse_experts(spec, precision=precision) if fused else spec
    torch.manual_seed(seed)
    if not config.use_cpu_initialization:
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
    layer = build_module(spec, config=config) if isinstance(spec, ModuleSpec) else spec(config=config)
    layer.set_layer_number(1)
    for expert in getattr(layer.experts, "local_experts", ()):  # It adds the bias in place, which autograd refuses.
        expert.linear_fc2.register_forward_hook(lambda _module, _inputs, results: (results[0].clone(), results[1]))
    return layer.to(device)


def with_random_biases(stock):
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    return stock


def stacked(layer, of=torch.Tensor.detach):
    """Something of each parameter, as moefuse's experts name and stack them."""
    parts = {}
    for name, parameter in layer.named_parameters():
        if ".local_experts." in name:
            parts.setdefault("experts." + name.split(".", 3)[3], []).append(of(parameter)[None])
        else:
            parts[name] = [of(parameter)]
    return {name: torch.cat(each) for name, each in parts.items()}


def step(layer, call=None):
    generator = torch.Generator().manual_seed(dist.get_rank())
    x, grad = torch.randn(2, T, 1, H, generator=generator).to(layer.router.weight)
    out, _bias = (layer if call is None else call)(x.requires_grad_())
    out.backward(grad)
    return {"out": out, "x": x.grad}


def results(layer):
    return step(layer) | stacked(layer, lambda parameter: parameter.grad)


def assert_same(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert want[name].any(), name
        assert_close(got[name], want[name], tolerance, name)


@both_devices
@pytest.mark.parametrize("form", FORMS)
@on_every_rank
def test_outputs_and_gradients_are_the_stock_ones(device, form):
    with megatron(device):
        ours, stock = build(device, True, **FORMS[form]), build(device, False, **FORMS[form])
        assert_identical(stacked(ours), stacked(stock))
        ours.load_state_dict(with_random_biases(stock).state_dict())
        assert_same(results(ours), results(stock))


@pytest.mark.parametrize("world", ["2_cuda"], indirect=True)
@on_every_rank
def test_initialization_on_the_gpu(device):
    with megatron(device):
        assert_identical(*(stacked(build(device, fused, use_cpu_initialization=False)) for fused in (True, False)))


@both_devices
@on_every_rank
def test_fp8(device):
    with megatron(device):
        ours, stock = (build(device, fused, "fp8", params_dtype=torch.bfloat16) for fused in (True, False))
        (row,), (stock_row,) = moefuse.report(ours), moefuse.report(stock)
        assert (row.name, row.precision) == ("experts", "fp8") and "megatron.fuse_experts" in stock_row.reasons[0]
        if row.kernel != "none":
            got, want = results(ours), results(stock)
            assert_same(got, want, 0.12)
            assert (got["out"] - want["out"]).norm() > 0.02 * want["out"].norm(), "it did not run in FP8"


@two_ranks
@pytest.mark.parametrize("sizes", [EP, TP], ids=["ep", "tp"])
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
@on_every_rank
def test_its_own_parallelism(device, sizes, dispatcher):
    with megatron(device, sizes):
        ours, stock = (build(device, fused, moe_token_dispatcher_type=dispatcher, **sizes) for fused in (True, False))
        assert ours.experts.linear_fc2.weight.numel() == E * H * INNER // 2
        assert_same(results(ours), results(stock))


@pytest.mark.parametrize(
    ("world", "sizes"), [("2_cpu", {}), ("2_cpu", EP), ("2_cuda", {})], indirect=["world"], ids=["dp", "ep", "cuda"]
)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@on_every_rank
def test_its_ddp_finds_the_gradients_in_main_grad(device, sizes, compiles):
    def main_grads(fused):
        layer = build(device, fused, **sizes)
        # Gloo's collectives on a GPU are too few for Megatron's reduction.
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=device == "cpu")
        model, gradients = DistributedDataParallel(layer.config, options, layer), []
        if fused:
            layer.experts.linear_fc1.weight.register_hook(gradients.append)
        if fused and compiles:
            torch.compiler.reset()
            compiled = torch.compile(layer.experts.forward, fullgraph=True, backend="aot_eager")
            layer.experts.forward = torch.compiler.set_stance("default")(compiled)
        model.zero_grad_buffer()
        with model.no_sync():
            step(layer, model)
        step(layer, model)
        if device == "cpu":
            model.finish_grad_sync()
        assert not any(each.to_dense().any() for each in gradients), "the gradient went through autograd"
        return stacked(layer, lambda parameter: parameter.main_grad)

    with megatron(device, sizes):
        assert_same(main_grads(True), main_grads(False))


@two_ranks
@pytest.mark.parametrize(("first", "second", "singleton"), [(EP, TP, False), (TP, EP, True)], ids=["axis", "keys"])
@on_every_rank
def test_distributed_checkpoints_open_both_ways(device, first, second, singleton, tmp_path):
    def sharded(layer):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return layer.sharded_state_dict("mlp.", metadata={"singleton_local_shards": singleton, "dp_cp_group": group})

    def save(layer, name):
        (tmp_path / name).mkdir(exist_ok=True)
        # It writes from child processes, which a daemon may not have.
        with (
            mock.patch.dict(multiprocessing.current_process()._config, daemon=False),
            # A plain queue takes their results. A manager's would outlive the rank.
            mock.patch("multiprocessing.context.BaseContext.Manager", return_value=queue),
        ):
            dist_checkpointing.save(sharded(layer), tmp_path / name)

    def load(fused, name, sizes):
        layer = build(device, fused, seed=1, **sizes)
        state = dist_checkpointing.load(sharded(layer), tmp_path / name, strict="raise_all")
        torch.nn.ModuleDict({"mlp": layer}).load_state_dict(state)
        return layer

    with megatron(device):
        save(build(device, False), "stock")
    with megatron(device, first):
        save(ours := load(True, "stock", first), "ours")
        assert_identical(stacked(ours), stacked(load(False, "stock", first)))
    with megatron(device, second):
        assert_identical(stacked(load(False, "ours", second)), stacked(load(False, "stock", second)))


@two_ranks
@on_every_rank
def test_what_it_cannot_compute_is_refused(device):
    with megatron(device), raises_naming("activation_func", "tanh"):
        build(device, True, activation_func=torch.tanh)


def test_a_layers_spec_gets_the_experts():
    spec = fuse_experts(get_gpt_layer_local_spec(num_experts=E, moe_grouped_gemm=False), precision="fp8")
    assert repr(FusedExperts) in repr(spec) and "SequentialMLP" not in repr(spec)
    with raises_naming("num_experts"):
        fuse_experts(get_gpt_layer_local_spec())
