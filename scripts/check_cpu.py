"""Builds the CPU operators with AddressSanitizer and UndefinedBehaviorSanitizer, and runs their tests. It needs GCC.

    python3 scripts/run.py test python scripts/check_cpu.py [ARGUMENT FOR PYTEST ...]

The build and a copy of the package stay in build/sanitized.
"""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from moefuse._build import Recipe, build
from moefuse._build.recipe import Target

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "sanitized"
FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]
# These start compilers or other processes, or spend their time in other packages.
LEFT_OUT = (
    "benchmarks build compil demo distributed host_arithmetic inductor jit opcheck peft prune_blocks samples "
    "transformers ways_in"
)


def instrumented(target: Target) -> Target:
    groups = [replace(group, flags=[*group.flags, *FLAGS]) for group in target.groups]
    return replace(target, groups=groups, link_flags=[*target.link_flags, *FLAGS])


class SanitizedRecipe(Recipe):
    def library(self) -> Target:
        return instrumented(super().library())

    def python_module(self) -> Target:
        return instrumented(super().python_module())


def main(arguments: list[str]) -> None:
    build(SanitizedRecipe(ROOT / "csrc", cuda=None), FOLDER / "objects")
    package = FOLDER / "moefuse"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "python" / "moefuse", package, ignore=shutil.ignore_patterns("*.so"))
    for library in (FOLDER / "objects").glob("*.so"):
        shutil.copy(library, package)

    # Python is not instrumented, so the runtime must be loaded first. It intercepts exceptions in the C++ library.
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    os.environ |= {
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONPATH": str(FOLDER),
        "CUDA_VISIBLE_DEVICES": "",
        # Python frees little at exit. New memory is as dirty as conftest.py makes it with glibc's allocator.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_fill_byte=255:max_malloc_fill_size=16777216",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    os.chdir(ROOT)
    selection = " and ".join(f"not {word}" for word in LEFT_OUT.split())
    # Capturing the file descriptors would swallow the report of a process that dies.
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "--capture=sys", "-k", selection, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
