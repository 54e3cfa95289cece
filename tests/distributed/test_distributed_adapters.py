"""Adapters are added before the ranks' gradients are tied together, and are saved without that wrapper's name."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moefuse import lora, nn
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
