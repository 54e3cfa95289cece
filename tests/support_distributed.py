"""For tests of several ranks against a single process, which each rank plays for itself on the tokens of all."""

import functools

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from support_compare import assert_close

HIDDEN, INNER, EXPERTS, TOP_K = 24, 16, 8, 3


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep")[-len(shape) :])


def assert_same(got, want, tolerance, name):
    """Compares a tensor with `want`, and a DTensor with this rank's share of it."""
    assert want.any(), f"the expected {name} is all zeros, which tests nothing"
    if isinstance(got, DTensor):
        want = distribute_tensor(want.detach().to(got.device), got.device_mesh, got.placements, src_data_rank=None)
        got, want = got.to_local(), want.to_local()
    assert_close(got, want, tolerance, name)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1
