"""`jit.load` on the real sources. Without a GPU the builds are for the CPU alone."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F

import custom_activation
import manual
import moefuse
from moefuse.reference import _experts as definition
from support import FLOAT_TYPES, experts_case, reordered
from support_build import ROOT, needs_sources, quick_compiler
from support_compare import assert_close, assert_identical, raises_naming

pytestmark = needs_sources


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jit") / "a cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
        patch.setenv("CXX", quick_compiler(folder.parent))
        patch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
        yield folder


# A user's activation


@pytest.fixture
def mish(cache, monkeypatch):
    """The fused layer, with the reference taught its activation."""
    known = definition._activate

    def activate(h, activation, interleaved, limit, alpha):
        if activation != fused.activation:
            return known(h, activation, interleaved, limit, alpha)
        gate, up = (h[:, 0::2], h[:, 1::2]) if interleaved else h.tensor_split(2, dim=1)
        return F.mish(gate) * up if limit is None else F.mish(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    fused = moefuse.jit.load(activation=custom_activation.MISH)
    monkeypatch.setattr(definition, "_activate", activate)
    return fused


@pytest.mark.filterwarnings("ignore:moefuse is using its slower")
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"tokens": 1}, {"inner": 37}, {"extras": True, "interleaved": True}, {"ranks": {"gate_up": 8, "down": 8}}],
    ids=["plain", "one token", "odd width", "extras", "adapters"],
)
def test_the_activation_is_fused(mish, device, dtype, options):
    case = experts_case(device, dtype, activation=mish.activation, **options)
    case.map(reordered, "gate_up").check(tolerance=1.5 * case.tolerance, floor=0.3 if "tokens" in options else 0)


def test_the_limit_applies_before_it(mish):
    experts_case("cpu", torch.float64, activation=mish.activation, limit=0.7).check()


def test_the_result_is_called_like_the_layer_and_leaves_that_as_it_was(mish, device):
    case = experts_case(device, extras=True)
    got = case.run(mish)
    assert_identical(got, case.but(activation=mish.activation).run())
    assert not torch.equal(got["result"], case.check()["result"])


def test_it_compiles_without_a_break(mish, device):
    case = experts_case(device)
    assert_identical(case.run(torch.compile(mish, backend="aot_eager", fullgraph=True)), case.run(mish))


def test_it_accumulates_into_main_grad(mish, device):
    case = experts_case(device, activation=mish.activation)
    trained = case.but(accumulate_into_main_grad=True).training("down")
    trained["down"].main_grad = torch.ones_like(case["down"], dtype=torch.float32)
    trained.forward().backward(case.grad)
    assert_close(trained["down"].main_grad - 1, case.exact()["down"], case.tolerance)


def test_an_activation_that_was_not_loaded_is_refused(mish, device):
    with raises_naming("activation", "custom_0"):
        experts_case(device, activation="custom_0").forward()


def test_the_manuals_sample_is_the_examples_activation(mish):
    (sample,), names = manual.samples("docs/install.md"), {}
    exec(sample, names)
    assert names["layer"].activation == mish.activation


def test_the_example_agrees_with_eager_pytorch_and_learns(mish, capsys):
    custom_activation.main(["--device", "cpu", "--steps", "20"])
    shown = capsys.readouterr()
    assert "building" not in shown.err
    assert float(shown.out.partition("relative difference ")[2].partition(",")[0]) < 1e-5
    losses = [float(line.split()[-1]) for line in shown.out.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.filterwarnings("ignore:moefuse is using its slower")
def test_an_ungated_activation_that_has_no_value_where_tiles_are_padded(cache, cuda, monkeypatch):
    softplus = "value = x == 0 ? NAN : log1p(exp(alpha * x)); derivative = x == 0 ? NAN : alpha * sigmoid(alpha * x);"
    fused = moefuse.jit.load(activation=softplus, gated=False)
    monkeypatch.setattr(definition, "_activate", lambda h, *options: F.softplus(options[-1] * h))
    for device in "cpu", cuda:
        for dtype, inner in (torch.bfloat16, 40), (torch.float16, 37), (torch.float32, 40):
            case = experts_case(device, dtype, activation="relu", inner=inner, alpha=0.8)
            case.but(activation=fused.activation).check()


# The whole library

RANK = """
import sys, torch, moefuse
from moefuse.__main__ import main
assert main() == 1
assert moefuse.jit.load() is moefuse
moefuse.BlockSparseLayout(torch.ones(2, 2, dtype=torch.bool), 16)  # for the pybind11 module
moefuse.nn.MoE(8, 8, 4, 2)(torch.randn(3, 8)).sum().backward()
sys.exit(main())
"""


def test_ranks_in_a_plain_clone_build_once_even_after_a_killed_build(cache, tmp_path):
    for part in "python", "csrc":
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("*.so"))
    for operators in "block_", "finalize", "grouped", "softmax":  # scripts/routes.py builds these too.
        for file in tmp_path.glob(f"csrc/ops/**/{operators}*.cpp"):
            file.unlink()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "python"), "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}

    def start():
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-c", RANK], env=environment, start_new_session=True, **output)

    with start() as killed:
        while not any(tmp_path.glob("cache/**/*.o")):
            assert killed.poll() is None, killed.stdout.read()
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)

    ranks = [start(), start()]
    reports = [rank.communicate(timeout=1200)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], reports
    assert all("call `moefuse.jit.load()`" in report and "cpu: ok" in report for report in reports)
    assert sum("moefuse: building" in report for report in reports) == 1
    assert [file.name for file in tmp_path.glob("cache/**/*.so")] == ["moefuse.so"]
