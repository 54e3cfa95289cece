"""Quantised experts under `ExpertParallel`, against a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

from moefuse import lora, nn
from moefuse.distributed import ExpertParallel, data_parallel
from ranks import cpu_worlds, on_every_rank, two_ranks
from support_compare import assert_identical, raises_naming
from support_distributed import EXPERTS, TOP_K, assert_same, is_last, mesh_of

WIDTH = 64
FORMATS = {
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "int4": {"bits": 4, "group_size": 32},
    "w8a8": {"bits": 8, "activation_bits": 8},
}


def quantized(device, format="nvfp4", seed=0):
    torch.manual_seed(seed)
    moe = nn.MoE(WIDTH, WIDTH, EXPERTS, TOP_K, bias=True, device=device)
    nn.quantize_experts(moe, **FORMATS[format])
    return moe


def adapted(moe):
    lora.add_adapters(moe, 4)
    for adapter in moe.experts.adapters.values():
        torch.nn.init.normal_(adapter.b, std=0.2)
    moe.router.requires_grad_()
    return moe


def check_gradients(call, model, single):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    x, grad = torch.randn(2, ranks, 30, WIDTH)
    own = x[rank].clone().requires_grad_()
    (got := call(own)).backward(grad[rank])
    (want := single(x.requires_grad_())).backward(grad / ranks)
    assert_same(got, want[rank], 1e-4, "result")
    assert_same(own.grad, ranks * x.grad[rank], 1e-4, "x")
    for name, parameter in single.named_parameters():
        assert_same(model.get_parameter(name).grad, parameter.grad, 1e-4, name)


@pytest.mark.parametrize("format", FORMATS)
@cpu_worlds
@on_every_rank
def test_each_rank_runs_its_share_of_the_first_ranks_codes(device, format):
    single, moe = quantized(device, format), quantized(device, format, seed=dist.get_rank())
    moe.router = single.router
    layer, x = ExpertParallel(moe), torch.randn(dist.get_rank() * 9 + 1, WIDTH)
    for name, whole in single.experts.named_buffers():
        assert layer.experts.get_buffer(name).to_local().untyped_storage().nbytes() <= whole.nbytes / 2
    with torch.no_grad():
        assert_same(layer(x), single(x), 1e-5, "result")
    assert_same(layer.experts.dequantize().down_proj, single.experts.dequantize().down_proj, 0, "down_proj")


def with_fsdp(moe):
    layer = ExpertParallel(moe)
    return fully_shard(layer, mesh=layer.mesh, ignored_params=set(layer.experts.parameters()))


LAYOUTS = {
    "ddp": lambda moe: data_parallel(ExpertParallel(moe)),
    "replicas": lambda moe: data_parallel(ExpertParallel(moe, mesh_of(dist.get_world_size() // 2, 2))),
    "copies": lambda moe: data_parallel(ExpertParallel(moe, mesh_of(2, dist.get_world_size() // 2)["ep"])),
    "fsdp": with_fsdp,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@cpu_worlds
@on_every_rank
def test_adapters_train_over_them(device, layout):
    single = adapted(quantized(device))
    call = LAYOUTS[layout](copy.deepcopy(single))
    check_gradients(call, getattr(call, "module", call), single)


@two_ranks
@on_every_rank
def test_adapters_may_come_after_sharding(device):
    single, layer = adapted(quantized(device)), adapted(ExpertParallel(quantized(device)))
    layer.experts.adapters.load_state_dict(single.experts.adapters.state_dict())
    check_gradients(data_parallel(layer), layer, single)


@two_ranks
@on_every_rank
def test_they_compile_whole(device):
    torch.compiler.reset()
    single = adapted(quantized(device))
    layer = ExpertParallel(copy.deepcopy(single))
    x = torch.randn(20, WIDTH, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got, want = (torch.autograd.grad(call(x).square().sum(), x)[0] for call in (compiled, single))
    assert_same(got, want, 1e-4, "x")


@pytest.mark.parametrize("format", ["nvfp4", "w8a8"])
@cpu_worlds
@on_every_rank
def test_a_checkpoint_moves_between_layouts(device, format, tmp_path):
    single, x = quantized(device, format), torch.randn(20, WIDTH)
    dcp.save(ExpertParallel(copy.deepcopy(single)).state_dict(), checkpoint_id=tmp_path)
    plain = quantized(device, format, seed=1)
    for layer in plain, ExpertParallel(copy.deepcopy(plain), mesh_of(dist.get_world_size() // 2, 2)):
        dcp.load(state := get_model_state_dict(layer), checkpoint_id=tmp_path)
        set_model_state_dict(layer, state)
        with torch.no_grad():
            assert_same(layer(x), single(x), 1e-5, "result")
    assert_identical(plain.state_dict(), single.state_dict())


@two_ranks
@on_every_rank
def test_the_ranks_must_agree_on_the_format_and_quantise_first(device):
    with raises_naming("disagree"):
        ExpertParallel(quantized(device, "mxfp4" if is_last() else "nvfp4"))
    with raises_naming("sharded", "quantise it first"):
        nn.quantize_experts(ExpertParallel(nn.MoE(WIDTH, WIDTH, EXPERTS, TOP_K)), format="mxfp4")
