"""FP8 on several ranks."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from moefuse import fp8, nn
from moefuse.distributed import ExpertParallel
from ranks import on_every_rank, two_ranks
from support_compare import assert_identical
from support_distributed import EXPERTS, TOP_K, assert_same, mesh_of


def layer(device, **options):
    torch.manual_seed(0)
    return nn.MoE(48, 32, EXPERTS, TOP_K, precision="fp8", device=device, **options)


@two_ranks
@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@on_every_rank
def test_cached_weights_follow_the_optimiser_under_fsdp(device, reshard, dtype):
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
                optimizer.step()
                optimizer.zero_grad()
        assert not torch.allclose(outputs[0], outputs[2], atol=0.01)
        return dict(enumerate(outputs))

    assert_identical(train(fp8.cached_weights), train(contextlib.nullcontext))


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
