"""Adapters and the frozen weights under them, on several ranks."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moefuse import formats, lora, nn
from moefuse.distributed import ExpertParallel
from ranks import on_every_rank, two_ranks
from support_compare import assert_identical, raises_naming
from support_distributed import EXPERTS, HIDDEN, INNER, TOP_K, mesh_of


def layer():
    torch.manual_seed(0)
    return nn.MoE(HIDDEN, INNER, EXPERTS, TOP_K)


@two_ranks
@on_every_rank
def test_adapters_come_before_data_parallelism(device, tmp_path):
    for model in DistributedDataParallel(layer()), fully_shard(layer(), mesh=mesh_of(dist.get_world_size())):
        with raises_naming("would not average"):
            lora.add_adapters(model, 2)

    lora.add_adapters(model := layer(), 2)
    lora.save_adapters(DistributedDataParallel(model), folder := Path(tmp_path, str(dist.get_rank())))
    lora.load_adapters(loaded := layer(), folder)
    assert_identical(loaded.state_dict(), model.state_dict())


@two_ranks
@on_every_rank
def test_adapters_on_sharded_experts_start_equal_whatever_the_seeds(device):
    model = ExpertParallel(layer())
    torch.manual_seed(dist.get_rank())
    lora.add_adapters(model, 2)
    for adapter in model.experts.adapters.values():
        dist.broadcast(first := adapter.a.detach().clone(), 0)
        assert torch.equal(adapter.a, first)


@two_ranks
@on_every_rank
def test_ddp_leaves_packed_weights_alone_at_any_depth(device):
    inner = torch.nn.Linear(3, 3)
    inner.frozen = torch.nn.Parameter(formats.quantize(torch.randn(2, 32, 32), "mxfp4"), requires_grad=False)
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Sequential(inner)))
    model(torch.full((3,), 2.0 * dist.get_rank())).sum().backward()
    assert inner.weight.grad.eq(1).all()
