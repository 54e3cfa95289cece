"""What every route makes of the toolkit and the build options, tried with scripts that stand in for the tools."""

import re
import runpy
import subprocess
import sys

import pytest

import moefuse
from moefuse._build import BuildError, Recipe, build, cmake, ninja, toolchain
from support_build import ROOT, needs_sources, write_script

pytestmark = needs_sources


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Installs an nvcc of the given release, which knows the architectures up to 9.0."""

    def install(release="12.4"):
        answers = f'--version) echo "Cuda compilation tools, release {release}";; --list-gpu-code) echo sm_80 sm_90;;'
        return write_script(tmp_path / "cuda/bin/nvcc", f"case $1 in {answers} esac")

    monkeypatch.delenv("MOEFUSE_CPU_ONLY", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return install


def by_pip(folder, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["setup.py", "--quiet", "build_ext", "--build-lib", str(folder)])
    runpy.run_path("setup.py")


def by_cmake(folder, monkeypatch):
    command = [sys.executable, "-B", "-m", "_build.cmake", ROOT / "csrc", folder / "recipe.cmake"]
    sys.exit(subprocess.run(command, cwd=ROOT / "python/moefuse", capture_output=True, text=True).stderr)


def by_jit(folder, monkeypatch):
    moefuse.jit.load()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", [by_pip, by_cmake, by_jit])
@pytest.mark.parametrize(
    ("release", "architecture", "message"),
    [
        ("12.1", "8.0", r"need CUDA 12\.4 or newer, but .*nvcc is of release 12\.1: install a newer CUDA Toolkit"),
        ("12.4", "12.0", r"cannot compile for architecture 12\.0 .*: use a newer CUDA Toolkit"),
        ("12.4", "7.5", r"need architecture 8\.0 or newer.*MOEFUSE_CPU_ONLY"),
    ],
    ids=["old toolkit", "new GPU", "old GPU"],
)
def test_what_cannot_be_built_is_explained(route, release, architecture, message, toolkit, tmp_path, monkeypatch):
    toolkit(release)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architecture)
    with pytest.raises((BuildError, SystemExit), match=message):
        route(tmp_path, monkeypatch)


def test_jit_does_not_go_without_the_kernels_unasked(toolkit, monkeypatch):
    monkeypatch.setattr(toolchain, "_find_nvcc", lambda: None)
    with pytest.raises(BuildError, match=r"need nvcc.*install the CUDA Toolkit.*MOEFUSE_CPU_ONLY=1"):
        moefuse.jit.load()


def test_an_nvcc_that_does_not_run_is_named(toolkit):
    write_script(toolkit(), "echo a library is missing; exit 1")
    with pytest.raises(BuildError, match="nvcc does not run: a library is missing"):
        toolchain.find_cuda()


@pytest.mark.parametrize("setting", ["", "native"])
@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        ("echo compute_cap; echo 9.0; echo 8.0; echo 9.0", [("8.0", False), ("9.0a", False)]),
        ("echo No devices were found; exit 6", [("8.0", True), ("9.0a", False)]),
    ],
    ids=["GPUs", "no GPU"],
)
def test_the_installed_gpus_are_the_default(setting, driver, expected, toolkit, tmp_path, monkeypatch):
    toolkit()
    write_script(tmp_path / "bin/nvidia-smi", driver)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    assert [(str(each), each.with_ptx) for each in toolchain.find_cuda().architectures] == expected


def test_every_route_hears_of_the_architectures_and_the_jobs(toolkit, tmp_path, monkeypatch):
    toolkit()
    write_script(tmp_path / "bin/ninja", f'cat build.ninja > {tmp_path}/heard; echo "$@" >> {tmp_path}/heard; exit 1')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("MAX_JOBS", "37")
    recipe, architecture = Recipe.from_environment(ROOT / "csrc"), "-gencode=arch=compute_80,code=sm_80"

    for route in lambda: build(recipe, tmp_path / "out"), moefuse.jit.load:
        with pytest.raises(BuildError, match="the build failed"):
            route()
        heard = (tmp_path / "heard").read_text()
        assert architecture in heard and heard.endswith("-j 37\n")
        (tmp_path / "heard").unlink()
    script = "\n".join(cmake.script(recipe))
    assert architecture in script and "moefuse=37" in script


def test_the_layers_files_need_no_others(toolkit):
    """A JIT build of the kernels is too slow for every run, so the objects of the build in place stand in."""
    built = ROOT / "build/native"
    if not (built / "cuda/sm90").is_dir():
        pytest.skip("needs a build in place, with the Hopper kernels")
    recipe = Recipe(ROOT / "csrc", toolchain.Cuda(toolkit(), [], toolchain.parse_architectures("9.0")))
    objects = [ninja.object_name(recipe, file) for group in recipe.layer("layer").groups for file in group.files]

    def symbols(which):
        listing = subprocess.check_output(["nm", "--demangle", which, *objects], cwd=built, text=True)
        return set(re.findall(r" [A-Za-z] (.*moefuse::.*)", listing))

    missing = symbols("--undefined-only") - symbols("--defined-only")
    assert missing and not {name for name in missing if not re.search("[Qq]uantize|Finalize", name)}
