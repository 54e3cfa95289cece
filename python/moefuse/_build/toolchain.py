"""Finds the compilers, the headers and the GPU architectures to build for."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

OLDEST_TORCH = (2, 10)
OLDEST_TOOLKIT = (12, 4)
OLDEST_GPU = (8, 0)
HOPPER = (9, 0)
# Code for 8.0 also runs on 8.6 and 8.9, and the driver compiles its PTX for anything newer than Hopper.
DEFAULT_ARCHITECTURES = "8.0+PTX 9.0"
# The names that PyTorch takes. Code for x.0 runs on every x.y, so Blackwell needs no toolkit that knows 10.3 and 12.1.
_FAMILIES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}


class BuildError(RuntimeError):
    """The build cannot go on. The message says what to do about it."""


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int]
    with_ptx: bool = False

    @property
    def number(self) -> str:
        """As nvcc writes it: the 86 of sm_86."""
        return "{}{}".format(*self.capability)

    def __str__(self) -> str:
        return "{}.{}".format(*self.capability) + ("a" if self.capability == HOPPER else "")


@dataclass(frozen=True)
class Cuda:
    """A CUDA toolkit, and the architectures that it is to compile for."""

    nvcc: Path
    library_dirs: list[Path]
    architectures: list[Architecture]

    @property
    def has_hopper(self) -> bool:
        return any(architecture.capability == HOPPER for architecture in self.architectures)


def say(message: str) -> None:
    print(f"moefuse: {message}", file=sys.stderr, flush=True)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def find_cuda() -> Cuda | None:
    """None means that only the CPU operators are to be built."""
    if is_set("MOEFUSE_CPU_ONLY"):
        say("MOEFUSE_CPU_ONLY is set: building the CPU operators only")
        return None
    if _find_nvcc() is None:
        say(
            "nvcc was not found: building the CPU operators only. "
            "For the GPU kernels, install the CUDA Toolkit, put nvcc on PATH or set CUDA_HOME, and build again"
        )
        return None
    cuda = require_cuda()
    say(f"building for CUDA architectures {' '.join(map(str, cuda.architectures))} with {cuda.nvcc}")
    return cuda


def require_cuda() -> Cuda:
    nvcc = _find_nvcc()
    if nvcc is None:
        raise BuildError(
            "the GPU kernels need nvcc, which was not found: install the CUDA Toolkit, and put nvcc on PATH or set "
            "CUDA_HOME; or set MOEFUSE_CPU_ONLY=1 to do without them"
        )
    release = re.search(r"release (\d+)\.(\d+)", _output_of(nvcc, "--version"))
    if release and (int(release[1]), int(release[2])) < OLDEST_TOOLKIT:
        raise BuildError(
            "the GPU kernels need CUDA {}.{} or newer, but {} is of {}: ".format(*OLDEST_TOOLKIT, nvcc, release[0])
            + "install a newer CUDA Toolkit and set CUDA_HOME to it, or set MOEFUSE_CPU_ONLY=1 to do without them"
        )

    architectures = parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST") or "native")
    known = _output_of(nvcc, "--list-gpu-code").split()
    for architecture in architectures:
        if f"sm_{architecture.number}" not in known:
            raise BuildError(
                f"{nvcc} cannot compile for architecture {architecture} (it knows {', '.join(known)}): "
                "use a newer CUDA Toolkit, or name other architectures in TORCH_CUDA_ARCH_LIST"
            )
    return Cuda(nvcc, _library_dirs(nvcc), architectures)


def parse_architectures(text: str) -> list[Architecture]:
    """Reads a list such as "8.0;9.0+PTX", "Ada Hopper" or "native" into ascending order."""
    with_ptx: dict[tuple[int, int], bool] = {}
    words = [word for entry in re.findall(r"[^\s;,]+", text) for word in _in_numbers(entry).split()]
    for word in words:
        # A suffix asks for one chip's own instructions. Only the Hopper kernels use any, and they always get theirs.
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word)
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}; expected entries such as 8.0, 12.0+PTX, Hopper or native"
            )
        capability = (int(match[1]), int(match[2]))
        if capability < OLDEST_GPU:
            # No error, since containers preset the variable to everything that their PyTorch supports.
            say(f"leaving out architecture {word}, which is older than {Architecture(OLDEST_GPU)}")
        else:
            with_ptx[capability] = with_ptx.get(capability, False) or bool(match[3])
    if not with_ptx:
        raise BuildError(
            f"the kernels need architecture {Architecture(OLDEST_GPU)} or newer, but got {' '.join(words)!r}: "
            "name one in TORCH_CUDA_ARCH_LIST, or set MOEFUSE_CPU_ONLY=1"
        )
    if with_ptx.get(HOPPER):
        # PTX is for later GPUs, and that of 9.0 holds cluster copies, which the driver emulates on GeForce cards.
        with_ptx |= {OLDEST_GPU: True, HOPPER: False}
    return [Architecture(*entry) for entry in sorted(with_ptx.items())]


def _in_numbers(entry: str) -> str:
    if entry == "native":
        return _installed_gpus() or DEFAULT_ARCHITECTURES
    return _FAMILIES.get(entry, entry)


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not command or shutil.which(command[0]) is None:
        raise BuildError(f"the C++ compiler {shlex.join(command)} was not found: install g++, or name one in CXX")
    return command


def python_include_dir() -> Path:
    directory = Path(sysconfig.get_path("include"))
    if not (directory / "Python.h").exists():
        raise BuildError(f"the build needs Python's headers, but {directory} has none: install python3-dev or the like")
    return directory


def torch_dir() -> Path:
    directory = package_dir("torch")
    version = importlib.metadata.version("torch")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise BuildError("the build needs torch {}.{} or newer, but found {}".format(*OLDEST_TORCH, version))
    return directory


def cutlass_include_dir() -> Path:
    if given := os.environ.get("CUTLASS_PATH"):
        root = Path(given).resolve()
    else:
        root = package_dir("cutlass_library", "`pip install --no-deps nvidia-cutlass`, or set CUTLASS_PATH") / "source"
    for directory in (root / "include", root):
        if (directory / "cute").is_dir():
            return directory
    raise BuildError(f"{root} has no CUTLASS headers: set CUTLASS_PATH to the folder that holds include/cute")


def package_dir(name: str, remedy: str | None = None) -> Path:
    """Where a package lies. It is not imported: that is slow, and its own dependencies may be absent."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise BuildError(f"the build needs the package {name}: run {remedy or f'`pip install {name}`'}")
    return Path(next(iter(spec.submodule_search_locations)))


def _find_nvcc() -> Path | None:
    homes = [Path(home) for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable))]
    search_path = [*(str(home / "bin") for home in homes), *os.get_exec_path()]
    found = shutil.which("nvcc", path=os.pathsep.join(search_path)) or shutil.which("/usr/local/cuda/bin/nvcc")
    return Path(found).absolute() if found else None


def _library_dirs(nvcc: Path) -> list[Path]:
    """Asks nvcc, because what is on PATH may be a wrapper far from the toolkit."""
    settings = _output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    directories = [Path(directory) for directory in re.findall(r'"-L([^"]+)"', settings)]
    # The toolkit's Python packages keep their libraries in lib/, where their own nvcc does not look.
    directories += [Path(top) / "lib" for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE)]
    return [directory.resolve() for directory in directories if (directory / "libcudart_static.a").exists()]


def _installed_gpus() -> str:
    """Asks the driver, because the torch of an isolated build may be one without CUDA."""
    try:
        return " ".join(re.findall(r"\d+\.\d", _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv")))
    except BuildError:
        return ""


def _output_of(program: Path | str, *arguments: str) -> str:
    try:
        return subprocess.check_output([program, *arguments], stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{program} does not run: {getattr(error, 'output', None) or error}") from error
