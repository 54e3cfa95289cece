"""FP8 on several ranks."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from moefuse import fp8, nn
from moefuse.distributed import ExpertParallel, _copies, _exchange, _layer
from ranks import on_every_rank, two_ranks
from support_compare import assert_identical, raises_naming
from support_distributed import EXPERTS, TOP_K, assert_same, mesh_of
from support_fp8 import error_of, require_fp8


def layer(device, **options):
    torch.manual_seed(0)
    return nn.MoE(48, 32, EXPERTS, TOP_K, precision="fp8", device=device, **options)


@two_ranks
@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("by_hand", [False, True])
@on_every_rank
def test_cached_weights_follow_updates_under_fsdp(device, reshard, dtype, by_hand):
    def train(casts):
        model = torch.nn.Sequential(layer(device))
        for module in model[0], model:
            fully_shard(module, mesh=mesh_of(2), reshard_after_forward=reshard, mp_policy=MixedPrecisionPolicy(dtype))
        optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(dist.get_rank())
        x = torch.randn(2, 40, 48)
        with casts():
            for _ in range(3):
                for micro_batch in x:
                    outputs.append(model(micro_batch))
                    (outputs[-1] * micro_batch).sum().backward()
                if by_hand:
                    with torch.no_grad():
                        for parameter in model.parameters():
                            parameter -= 0.1 * parameter.grad
                else:
                    optimizer.step()
                optimizer.zero_grad()
        assert not torch.allclose(outputs[0], outputs[2], atol=0.01)
        return dict(enumerate(outputs))

    assert_identical(train(fp8.cached_weights), train(contextlib.nullcontext))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_layer_finds_the_same_codes_in_rows_that_have_travelled(device, dtype):
    require_fp8(device)
    experts = layer(device, dtype=dtype).experts
    x = (torch.randn(50, 48) * 4.0 ** torch.randint(-6, 3, (50, 1))).to(device, dtype)
    x[0], x[1, 5], x[2, 7] = 0, torch.inf, torch.nan
    weights, ids = torch.rand(50, EXPERTS, device=device).topk(TOP_K)
    plan, _ = _exchange.WHOLE.plan(ids, EXPERTS, 0, 1)
    message = _copies.write_message(plan, x, 0, 50, ids, weights, EXPERTS, 1, True)
    arrived, *_ = _copies.read_message(message, 48, TOP_K, dtype, weights.dtype, True)
    got, want = experts(arrived, ids, weights), experts(x, ids, weights)
    assert 0.01 < error_of(arrived[3:], x[3:].float()) < 0.04 and error_of(got[3:], want[3:].float()) < 0.005
    assert not got[0].any() and not got[1:3].isfinite().all(1).any()


@pytest.mark.parametrize("parts", [1, 2])
@two_ranks
@on_every_rank
def test_x_travels_in_a_byte_for_each_value(device, parts):
    sharded = ExpertParallel(nn.MoE(96, 32, EXPERTS, TOP_K, precision="fp8", device=device, dtype=torch.bfloat16))
    x = torch.randn(1 + dist.get_rank() * 40, 96).bfloat16()
    with (
        mock.patch.object(_exchange.Link, "start", autospec=True, side_effect=_exchange.Link.start) as start,
        mock.patch.object(_layer, "WORK_FOR_PARTS", 0 if parts > 1 else 10**11),
    ):
        sharded(x.requires_grad_()).sum().backward()
    widths = [call.args[1].shape[1] * call.args[1].itemsize for call in start.call_args_list]
    assert sorted(widths) == sorted(parts * [128, *3 * [2 * 96], 4 * TOP_K])
    with raises_naming("multiples of 16"):
        ExpertParallel(nn.MoE(22, 32, EXPERTS, TOP_K, precision="fp8"))(torch.randn(5, 22))


@two_ranks
@on_every_rank
def test_the_exchange_in_fp8_compiles_whole(device):
    torch.compiler.reset()
    sharded, x = ExpertParallel(layer(device)), torch.randn(20 + dist.get_rank(), 48, requires_grad=True)
    leaves = [x, *sharded.experts.parameters()]
    got, want = (
        torch.autograd.grad(call(x).square().sum(), leaves)
        for call in (torch.compile(sharded, fullgraph=True, backend="aot_eager"), sharded)
    )
    assert_same(got[0], want[0], 1e-5, "x")
    assert all(torch.equal(a.to_local(), b.to_local()) for a, b in zip(got[1:], want[1:], strict=True))


@pytest.mark.parametrize("casts", [contextlib.nullcontext, fp8.cached_weights])
@on_every_rank
def test_expert_parallelism_gives_what_one_process_gives(device, casts):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        return
    whole, ranks, rank = layer(device, dtype=torch.bfloat16), dist.get_world_size(), dist.get_rank()
    sharded = ExpertParallel(copy.deepcopy(whole))
    x, grad = torch.randn(2, ranks, 60, 48, dtype=torch.bfloat16).to(device)
    own = x[rank].clone().requires_grad_()
    with casts():
        for _ in range(2):
            (want := whole(x.requires_grad_())).backward(grad / ranks)
            (got := sharded(own)).backward(grad[rank])
            assert_same(got, want[rank], 0.01, "result")
            assert_same(own.grad, ranks * x.grad[rank], 0.02, "x")
            for name, parameter in sharded.experts.named_parameters():
                theirs = whole.experts.get_parameter(name)
                assert_same(parameter.grad, theirs.grad, 0.04, name)
                with torch.no_grad():
                    parameter.neg_(), theirs.neg_()
                parameter.grad = theirs.grad = None
            own.grad = x.grad = None
