"""Fixtures that give each test a device with seeded generators and dirty memory."""

import ctypes
import os
import platform
from contextlib import contextmanager

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

from moefuse import _native
from ranks import world, worlds  # noqa: F401 (fixtures)

# Hypothesis would also draw constants from whichever of our modules happen to be imported, which no seed pins down.
providers._get_local_constants = providers.Constants
hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    # After a kernel's fault every example fails, so shrinking would only mislead, and at length.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate] if torch.cuda.is_available() else hypothesis.Phase,
    report_multiple_bugs=False,
    # Examples share one `device` fixture, which does no harm; and a busy machine is not a failure.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("quick"), max_examples=200)
hypothesis.settings.load_profile("quick")

MARKERS = [
    "sanitize: tiny CUDA cases that between them launch every kernel, for each tool of compute-sanitizer",
    "memcheck: larger ragged cases and wild index values, for that tool alone",
    "alone: cases that time the GPU or load it fully",
]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        # With one thread, no test would see how the CPU operators divide their work.
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


@contextmanager
def dirty_host_memory():
    """Has glibc fill what it allocates with 0xFF, which is NaN in every float type and -1 in every integer."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt, m_perturb = ctypes.CDLL(None).mallopt, -6
    mallopt(m_perturb, 0x100)  # Any value but 0 turns it on; the fill is the complement of the low byte.
    try:
        yield
    finally:
        mallopt(m_perturb, 0)


def allocator_state():
    return torch.cuda.memory_reserved(), torch.cuda.memory_allocated()


allocator_when_dirtied = None


@contextmanager
def dirty_gpu_memory():
    """Leaves 0xFF in both pools of the caching allocator: the one for blocks up to 1 MiB, and the one above."""
    global allocator_when_dirtied
    # While the cache is as it was, the same blocks come back, and the driver need not be asked to free them.
    if allocator_state() != allocator_when_dirtied:
        torch.cuda.empty_cache()
    sizes = [] if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else [1] * 8 + [192]
    blocks = [torch.empty(mib << 20, dtype=torch.uint8, device="cuda").fill_(0xFF) for mib in sizes]
    blocks.clear()
    allocator_when_dirtied = allocator_state()
    yield
    torch.cuda.synchronize()  # So that a kernel's fault is blamed on the test that launched it.


def prepared(device):
    torch.manual_seed(0)
    with dirty_gpu_memory() if device == "cuda" else dirty_host_memory():
        yield device


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each device of this machine in turn."""
    yield from prepared(request.param)


@pytest.fixture(params=["cuda"])  # The parameter puts "cuda" into the test's name, for `pytest -k cuda`.
def cuda(request):
    """The GPU, for tests that mean nothing without one."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield from prepared(request.param)


@pytest.fixture
def force(cuda):
    """Overrides the choice of kernel, until the test ends."""
    yield _native.force
    _native.force()


@pytest.fixture
def choose(device):
    """The same, for the choices that the CPU has too."""
    yield _native.force
    _native.force()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
