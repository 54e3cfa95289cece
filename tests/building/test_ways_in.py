"""The self-check, and the CMake build with its C++ examples."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest

import moefuse
from moefuse.__main__ import main
from support_build import ROOT, needs_sources, quick_compiler


def test_the_self_check_passes(capsys):
    assert main() == 0
    assert "cpu: ok, relative error" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [0.0, 1.05, float("nan")])
def test_the_self_check_notices_a_wrong_layer(factor, monkeypatch, capsys):
    layer = moefuse.moe_experts
    monkeypatch.setattr(moefuse, "moe_experts", lambda *arguments: factor * layer(*arguments))
    assert main() == 1
    assert "cpu: FAILED" in capsys.readouterr().out


@needs_sources
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_builds_a_library_for_cpp_and_for_torch(tmp_path):
    environment = os.environ | {"MOEFUSE_CPU_ONLY": "1", "CUDA_VISIBLE_DEVICES": "", "CXX": quick_compiler(tmp_path)}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("cmake", "-S", ROOT, "-B", ".", f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--build", ".", "-j", str(len(os.sched_getaffinity(0))))
    assert run("./grouped_mm_example") == "2 4\n4 3\n6 5\n0 0\n"
    check_program = runpy.run_path(ROOT / "scripts/routes.py")["CHECK_PROGRAM"]
    assert "cpu: relative error" in run(sys.executable, "-c", check_program, "./experts_example")
    program = """
import torch
torch.ops.load_library("libmoefuse.so")
print(torch.ops.moefuse._grouped_mm(torch.ones(1, 1, 3), torch.ones(1, 3, 1), None, None, None).item())
"""
    assert run(sys.executable, "-c", program) == "3.0\n"
