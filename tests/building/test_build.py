"""The build, tried on miniature source trees that compile in a moment."""

import ctypes
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from moefuse._build import LIBRARY, BuildError, Recipe, build, toolchain

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not on PATH")

EXPORT = 'extern "C" __attribute__((visibility("default")))'
SOURCES = {
    "common/answer.h": "constexpr int kAnswer = 42;",
    "ops/answer.cpp": f'#include "common/answer.h"\n{EXPORT} int answer() {{ return kAnswer; }}',
    "cpu/archs.cpp": f"{EXPORT} const char* archs() {{ return MOEFUSE_CUDA_ARCHS; }}",
    "python/module.cpp": f'extern "C" int answer();\n{EXPORT} int twice() {{ return 2 * answer(); }}',
}
KERNEL = "__global__ void NAME(float* x) { *x = 1; }\nvoid launch_NAME(float* x) { NAME<<<1, 1>>>(x); }"
SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) spill(volatile float* x) {
  float values[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) values[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = values[63 - i];
}"""
SERIALISED_KERNEL = r"""
#include <cstdio>
__global__ void serialised(float* d, unsigned long long descriptor) {
  float a = d[0], b = d[1], c = d[2], e = d[3];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(e) : "l"(descriptor));
    printf("a call in the pipeline\n");
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  d[0] = a + b + c + e;
}"""


class Tree:
    def __init__(self, root):
        self.csrc, self.out = root / "csrc", root / "out"
        self.write(SOURCES)

    def write(self, files):
        for name, text in files.items():
            (self.csrc / name).parent.mkdir(parents=True, exist_ok=True)
            (self.csrc / name).write_text(text + "\n")

    def build(self):
        """Returns the object files that were compiled."""
        before = {file: file.stat().st_mtime_ns for file in self.out.rglob("*.o")}
        build(Recipe.from_environment(self.csrc), self.out)
        return {file.name for file in self.out.rglob("*.o") if file.stat().st_mtime_ns != before.get(file)}

    def archs(self):
        function = ctypes.CDLL(self.out / LIBRARY).archs
        function.restype = ctypes.c_char_p
        return function().decode()


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for variable in ("MOEFUSE_CPU_ONLY", "MOEFUSE_DEBUG", "MOEFUSE_STRICT", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "cutlass/include/cute").mkdir(parents=True)
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path / "cutlass"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    return Tree(tmp_path / "a path: with spaces")


@pytest.fixture
def cpu_tree(tree, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CPU_ONLY", "1")
    return tree


def binutils(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0", [("9.0a", False)]),
        ("9.0a;8.0, 9.0+PTX", [("8.0", True), ("9.0a", False)]),
        ("Hopper", [("8.0", True), ("9.0a", False)]),
        ("Turing;Ampere+Tegra Ada", [("8.7", False), ("8.9", True)]),
        ("Ampere Blackwell", [("8.0", False), ("8.6", True), ("10.0", False), ("12.0", True)]),
        ("7.5 8.6 12.0+PTX 10.0f", [("8.6", False), ("10.0", False), ("12.0", True)]),
    ],
)
def test_architecture_lists(text, expected):
    assert [(str(each), each.with_ptx) for each in toolchain.parse_architectures(text)] == expected


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "sm_90", "TORCH_CUDA_ARCH_LIST holds 'sm_90'"),
        ("TORCH_CUDA_ARCH_LIST", "7.0 7.5", "need architecture 8.0 or newer"),
        ("TORCH_CUDA_ARCH_LIST", "99.0", "cannot compile for architecture 99.0"),
        ("CUTLASS_PATH", "/no/such/folder", "no CUTLASS headers"),
        ("MAX_JOBS", "many", "MAX_JOBS must be a positive number"),
    ],
)
@needs_nvcc
def test_bad_settings_are_named(tree, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(BuildError, match=message):
        tree.build()


def test_without_nvcc_the_cpu_operators_are_built(tree, monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "_find_nvcc", lambda: None)
    tree.write({"cuda/kernel.cu": "#error not to be compiled"})
    assert tree.build() == {"answer.cpp.o", "archs.cpp.o", "module.cpp.o"}
    assert "nvcc was not found: building the CPU operators only" in capsys.readouterr().err
    assert tree.archs() == ""


def test_the_module_finds_the_library_beside_itself(cpu_tree):
    cpu_tree.build()
    dynamic_section = binutils("readelf", "-d", cpu_tree.out / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}")
    assert f"[{LIBRARY}]" in dynamic_section and "[$ORIGIN]" in dynamic_section


def test_the_jit_module_takes_a_pybind11_that_refuses_the_stable_abi(tmp_path):
    """As the copy among torch 2.11's headers does."""
    (tmp_path / "pybind11").mkdir()
    for header in (toolchain.package_dir("pybind11") / "include" / "pybind11").glob("*.h"):
        (tmp_path / "pybind11" / header.name).write_text("#ifdef TORCH_TARGET_VERSION\n#error refused\n#endif\n")
    (host,) = Recipe.with_cuda(Path(__file__).parents[2] / "csrc", None).extension("moefuse").groups
    files = [file for file in host.files if file.parent.name == "python"]
    assert files
    subprocess.run(["c++", "-E", f"-I{tmp_path}", *host.flags, *files], check=True, stdout=subprocess.DEVNULL)


def test_only_what_is_stale_is_rebuilt(cpu_tree, monkeypatch):
    everything = cpu_tree.build()
    assert cpu_tree.build() == set()
    cpu_tree.write({"common/answer.h": "constexpr int kAnswer = 43;"})
    assert cpu_tree.build() == {"answer.cpp.o"}
    assert ctypes.CDLL(cpu_tree.out / LIBRARY).answer() == 43
    monkeypatch.setenv("MOEFUSE_DEBUG", "1")
    assert cpu_tree.build() == everything


def test_an_undefined_symbol_fails_the_build(cpu_tree, capfd):
    cpu_tree.write({"ops/broken.cpp": "int absent();\nint broken() { return absent(); }"})
    with pytest.raises(BuildError):
        cpu_tree.build()
    assert "absent" in capfd.readouterr().out


@needs_nvcc
@pytest.mark.parametrize(("wanted", "reported"), [("8.0", "8.0"), ("8.0 9.0+PTX", "8.0 9.0a")])
def test_hopper_files_are_for_hopper_alone(tree, monkeypatch, wanted, reported):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    guard = "#if !MOEFUSE_WITH_SM90 || (__CUDA_ARCH__ && !defined(__CUDA_ARCH_FEAT_SM90_ALL))\n#error\n#endif\n"
    tree.write({"cuda/sm90/deep/tuned.cu": guard + KERNEL.replace("NAME", "tuned")})
    tree.write({"cuda/plain.cu": '#include "common/answer.h"\n' + KERNEL.replace("NAME", "plain")})
    assert ("tuned.cu.o" in tree.build()) == ("9.0" in wanted)
    assert tree.archs() == reported

    library = tree.out / LIBRARY
    assert "cudaLaunchKernel" in binutils("nm", library)
    assert "cudaLaunchKernel" not in binutils("nm", "-D", library)
    assert "libcuda" not in binutils("readelf", "-d", library)

    tree.write({"common/answer.h": "constexpr int kAnswer = 43;"})
    assert tree.build() == {"answer.cpp.o", "plain.cu.o"}


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("cpu/fault.cpp", "int ignore(int argument) { return 0; }", "unused parameter"),
        ("cuda/fault.cu", "__global__ void idle() { int unused; }", "never referenced"),
        ("cuda/fault.cu", SPILLING_KERNEL, "spilled"),
        ("cuda/sm90/fault.cu", SERIALISED_KERNEL, "are serialized"),
    ],
    ids=["host warning", "device warning", "spill", "serialised wgmma"],
)
@needs_nvcc
def test_strict_builds_refuse_what_others_report(tree, monkeypatch, capfd, name, source, complaint):
    tree.write({name: source})
    assert f"{Path(name).name}.o" in tree.build()
    assert complaint in capfd.readouterr().out

    monkeypatch.setenv("MOEFUSE_STRICT", "1")
    for _ in range(2):  # the first failure must leave nothing that passes for up to date
        with pytest.raises(BuildError):
            tree.build()
        assert complaint in capfd.readouterr().out


@needs_nvcc
def test_a_spill_in_fp8_is_not_laid_to_the_other_kernels(tree, capfd):
    def slow_kernels(*names):
        tree.write({"cuda/fault.cu": "".join(SPILLING_KERNEL.replace("spill", name) for name in names)})
        tree.build()
        return Recipe.slow_kernels(capfd.readouterr().out)

    assert slow_kernels() is None
    assert slow_kernels("Fp8Loop") == "the FP8 kernels"
    assert slow_kernels("Fp8Loop", "HalfLoop") == "the kernels"


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("torch", True),
        ("torch>=2.9", True),  # versions compare as numbers, not as text
        ("torch>=99", False),
        (f"pytest=={pytest.__version__}", True),
        ("pytest==1.0", False),
        ("no-such-package", False),
    ],
)
def test_the_set_up_script_knows_what_is_installed(requirement, expected):
    script = runpy.run_path(Path(__file__).parents[2] / "scripts/run.py")
    assert script["is_installed"](requirement) == expected
