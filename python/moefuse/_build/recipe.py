"""The one list of sources and flags. It runs nothing, so that any build system can read it."""

import re
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import toolchain
from .toolchain import Architecture, Cuda

LIBRARY = "libmoefuse.so"
ACTIVATION_HEADER = "users_activation.h"

# GCC's maybe-uninitialized misfires on std::optional. Clang has no such warning, and the last flag keeps it quiet.
_HOST_WARNINGS = ["-Wall", "-Wextra", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
_HOST_CODE = ["-fPIC", "-fvisibility=hidden"]
_HOPPER_ONLY = "-gencode=arch=compute_90a,code=sm_90a"
# ptxas reports serialised wgmma instructions, which cost much of a kernel's speed, as notes that no flag makes fatal.
_SERIALISED_WGMMA = r"\(C751[0-9]\)|wgmma.* are serialized"

# What a library around a user's activation needs. It holds the experts layer alone.
_FOR_THE_LAYER = (
    "common/overrides.cpp",
    "ops/*.cpp",
    "ops/layer/*.cpp",
    *(f"cpu/{name}.cpp" for name in ("decode", "finish", "fp8", "product", "routing")),
    *(f"cuda/{name}.cu" for name in ("combine", "context", "decode", "fp8", "group_sum", "packed", "product")),
    *(f"cuda/{name}.cu" for name in ("finish", "routing_weights", "sort", "sort_rows")),
    "cuda/few_tokens/*.cu",
    "cuda/low_rank/*.cu",
    "cuda/portable/*.cu",
    "cuda/portable/instances/*float*.cu",
    "cuda/sm90/*.cu",
    "cuda/sm90/half/*.cu",
    "cuda/sm90/fp8/*.cu",
)
# nvcc merely warns of a call to a host function. An exact quotient or root is a subroutine, for the last bit or two.
_ACTIVATION_ON_GPU = ["-Werror=cross-execution-space-call", "--prec-div=false", "--prec-sqrt=false"]


@dataclass(frozen=True)
class SourceGroup:
    """Files that share their flags. Those ending in .cu are for nvcc, the rest for the host compiler."""

    files: list[Path]
    flags: list[str]

    @property
    def is_cuda(self) -> bool:
        return self.files[0].suffix == ".cu"


def select(groups: Iterable[SourceGroup], test: Callable[[Path], bool]) -> list[SourceGroup]:
    return [SourceGroup(files, group.flags) for group in groups if (files := list(filter(test, group.files)))]


@dataclass(frozen=True)
class Target:
    """A shared object. The link flags follow its object files."""

    name: str
    groups: list[SourceGroup]
    link_flags: list[str]


@dataclass(frozen=True)
class Recipe:
    csrc: Path
    cuda: Cuda | None
    debug: bool = False
    strict: bool = False

    @classmethod
    def from_environment(cls, csrc: Path) -> Self:
        return cls.with_cuda(csrc, toolchain.find_cuda())

    @classmethod
    def with_cuda(cls, csrc: Path, cuda: Cuda | None) -> Self:
        return cls(csrc, cuda, toolchain.is_set("MOEFUSE_DEBUG"), toolchain.is_set("MOEFUSE_STRICT"))

    @property
    def forbidden_nvcc_output(self) -> str | None:
        """An extended regular expression. A compilation that prints a match has failed."""
        return _SERIALISED_WGMMA if self.strict else None

    @staticmethod
    def slow_kernels(nvcc_output: str) -> str | None:
        """Which kernels ran out of registers, in words. FP8's have the fewest to spare."""
        lines = [line for line in nvcc_output.splitlines() if re.search(f"{_SERIALISED_WGMMA}|are spilled", line)]
        if not lines:
            return None
        return "the FP8 kernels" if all("Fp8Loop" in line for line in lines) else "the kernels"

    def library(self) -> Target:
        """The operators, with no Python in them. One file serves every torch from the targeted version on."""
        # -z defs turns a missing symbol into an error now instead of at import.
        return Target(LIBRARY, self._groups(), [f"-Wl,-soname,{LIBRARY}", "-Wl,-z,defs", *self._libraries()])

    def python_module(self) -> Target:
        """moefuse._native. It is linked in the library's folder, and finds the library beside itself when loaded."""
        flags = self._host_flags(toolchain.package_dir("pybind11") / "include", toolchain.python_include_dir())
        name = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
        return Target(name, [SourceGroup(self._find("python/*.cpp"), flags)], [LIBRARY, "-Wl,-rpath,$ORIGIN"])

    def extension(self, name: str) -> Target:
        """For moefuse.jit: the library and the Python module in one file. PyTorch's headers include pybind11's."""
        *kernels, host = self._groups()
        flags = [*host.flags, "-isystem", str(toolchain.python_include_dir())]
        host = SourceGroup([*host.files, *self._find("python/*.cpp")], flags)
        return Target(name, [*kernels, host], self._libraries())

    def layer(self, name: str) -> Target:
        """For moefuse.jit: the experts layer alone, around the `ACTIVATION_HEADER` in the folder where it is built."""
        flags = ["-I.", f'-DMOEFUSE_ACTIVATION="{ACTIVATION_HEADER}"']
        for_host, for_nvcc = ["-ffunction-sections"], ["-Xcompiler=-ffunction-sections", *_ACTIVATION_ON_GPU]
        groups = [
            SourceGroup(group.files, group.flags + flags + (for_nvcc if group.is_cuda else for_host))
            for group in select(self._groups(), self._find(*_FOR_THE_LAYER).__contains__)
        ]
        # Some of these files also serve other operators. The linker drops those functions, and their calls with them.
        return Target(name, groups, ["-Wl,--gc-sections", "-Wl,-z,defs", *self._libraries()])

    def relative(self, file: Path) -> str:
        return str(file.relative_to(self.csrc))

    def _groups(self) -> list[SourceGroup]:
        target_version = "-DTORCH_TARGET_VERSION=0x{:02x}{:02x}000000000000".format(*toolchain.OLDEST_TORCH)
        host_files = self._find("common/**/*.cpp", "cpu/**/*.cpp", "ops/**/*.cpp")
        host = SourceGroup(host_files, [*self._host_flags(toolchain.torch_dir() / "include"), target_version])
        return [*self._kernel_groups(self.cuda), host] if self.cuda else [host]

    def _libraries(self) -> list[str]:
        flags = [f"-L{toolchain.torch_dir() / 'lib'}", "-ltorch_cpu"]
        if self.cuda:
            # Our copy of the runtime stays private, so that it and PyTorch's, of any version, never meet.
            flags += [f"-L{directory}" for directory in self.cuda.library_dirs]
            flags += ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-lrt"]
        return [*flags, "-ldl", "-pthread"]

    def _kernel_groups(self, cuda: Cuda) -> list[SourceGroup]:
        flags = [
            *self._common_flags(),
            "--expt-relaxed-constexpr",
            "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage",
        ]
        flags += [f"-Xcompiler={flag}" for flag in _HOST_CODE]
        if self.strict:
            flags += ["-Werror=all-warnings", "-Xcompiler=-Werror"]

        hopper_files = self._find("cuda/sm90/**/*.cu")
        other_files = [file for file in self._find("cuda/**/*.cu") if file not in hopper_files]
        others = SourceGroup(other_files, [*flags, *map(_gencode, cuda.architectures)])
        if not cuda.has_hopper:
            return [others]
        # The slowest files come first, so that a parallel build does not end waiting for one of them.
        hopper_flags = [*flags, _HOPPER_ONLY, "-isystem", str(toolchain.cutlass_include_dir())]
        return [SourceGroup(hopper_files, hopper_flags), others]

    def _host_flags(self, *system_includes: Path) -> list[str]:
        flags = [*self._common_flags(), *_HOST_CODE, *_HOST_WARNINGS, *(["-Werror"] if self.strict else [])]
        return flags + [word for directory in system_includes for word in ("-isystem", str(directory))]

    def _common_flags(self) -> list[str]:
        architectures = self.cuda.architectures if self.cuda else []
        switches = {
            "MOEFUSE_WITH_CUDA": self.cuda is not None,
            "MOEFUSE_WITH_SM90": self.cuda is not None and self.cuda.has_hopper,
            "MOEFUSE_DEBUG": self.debug,
        }
        return [
            "-std=c++17",
            "-O3",
            f"-I{self.csrc}",
            f'-DMOEFUSE_CUDA_ARCHS="{" ".join(map(str, architectures))}"',
            *(f"-D{macro}" for macro, is_on in switches.items() if is_on),
        ]

    def _find(self, *patterns: str) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.csrc.glob(pattern))]


def _gencode(architecture: Architecture) -> str:
    virtual, real = f"compute_{architecture.number}", f"sm_{architecture.number}"
    return f"-gencode=arch={virtual},code={f'[{real},{virtual}]' if architecture.with_ptx else real}"
