"""Worlds of processes that stay up from test to test, since starting one costs more than any check in it."""

import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# Ranks are forked from one process, which pays for these imports once and skips any that is not installed.
# Not where there is a GPU: an import may initialise CUDA, which does not survive a fork.
multiprocessing.set_forkserver_preload(
    [
        "hypothesis",
        "pytest",
        "moefuse.distributed",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
PATIENCE = timedelta(seconds=120)


class World:
    """Ranks that talk through gloo on the loopback interface. Those on "cuda" share one GPU."""

    def __init__(self, size, device="cpu"):
        self.size, self.device, self._ranks = size, device, {}

    def run(self, function, *arguments):
        """Has every rank call `function(device, *arguments)`, and fails the test if one raises or hangs."""
        if not self._ranks:
            self._start()
        for pipe in self._ranks:
            pipe.send((function, (self.device, *arguments)))
        try:
            self._await_all()
        except BaseException:
            self.stop()  # The other ranks may be stuck in a collective.
            raise

    def stop(self):
        for process in self._ranks.values():
            process.kill()
            process.join()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = {}

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, self._folder.name, rank, self.size), daemon=True)
            process.start()
            self._ranks[ours] = process

    def _await_all(self):
        busy = {pipe: rank for rank, pipe in enumerate(self._ranks)}
        while busy:
            ready = multiprocessing.connection.wait(busy, 2 * PATIENCE.total_seconds())
            assert ready, f"ranks {list(busy.values())} hang"
            rank = busy.pop(ready[0])
            if fault := ready[0].recv():
                pytest.fail(f"rank {rank} of {self.size}:\n{fault}", pytrace=False)


WORLDS = {"2_cpu": World(2), "4_cpu": World(4), "2_cuda": World(2, "cuda")}
# Meshes ask for NCCL, which refuses ranks that share a GPU.
cpu_worlds = pytest.mark.parametrize("world", ["2_cpu", "4_cpu"], indirect=True)
two_ranks = pytest.mark.parametrize("world", ["2_cpu"], indirect=True)


@pytest.fixture(scope="session")
def worlds():
    yield WORLDS
    for each in WORLDS.values():
        each.stop()


@pytest.fixture(params=WORLDS)
def world(request, worlds):
    if worlds[request.param].device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return worlds[request.param]


def _serve(pipe, folder, rank, size):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", PATIENCE, size, rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            function(*arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


def on_every_rank(check):
    """Makes a test of `check(device, ...)`, for the ranks of the `world` fixture. Other arguments are pytest's."""

    def test(world, **arguments):
        world.run(_call, check.__module__, check.__name__, arguments)

    test.check = check
    device, *others = inspect.signature(check).parameters.values()
    test.__signature__ = inspect.Signature([device.replace(name="world"), *others])
    return test


def _call(device, module, name, arguments):
    getattr(importlib.import_module(module), name).check(device, **arguments)
