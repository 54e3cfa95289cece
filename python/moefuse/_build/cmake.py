"""Writes the library's recipe as a CMake script. CMakeLists.txt runs this as `python -m _build.cmake CSRC SCRIPT`."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import toolchain
from .ninja import job_count
from .recipe import Recipe


def script(recipe: Recipe) -> Iterator[str]:
    yield _command("set", "MOEFUSE_TORCH_DIR", str(toolchain.torch_dir()))
    if recipe.cuda:
        yield _command("set", "CMAKE_CUDA_COMPILER", str(recipe.cuda.nvcc))
        yield _command("set", "CMAKE_CUDA_ARCHITECTURES", "OFF")  # They are among the flags,
        yield _command("set", "CMAKE_CUDA_RUNTIME_LIBRARY", "None")  # and so is the runtime.
        yield _command("enable_language", "CUDA")
    library = recipe.library()
    files = [str(file) for group in library.groups for file in group.files]
    yield _command("add_library", "moefuse", "SHARED", *files)
    yield _command("set_property", "GLOBAL", "APPEND", "PROPERTY", "JOB_POOLS", f"moefuse={job_count()}")
    yield _command("set_target_properties", "moefuse", "PROPERTIES", "JOB_POOL_COMPILE", "moefuse")
    for group in library.groups:
        properties = ["PROPERTIES", "COMPILE_FLAGS", shlex.join(group.flags)]
        yield _command("set_source_files_properties", *map(str, group.files), *properties)
    yield _command("target_link_libraries", "moefuse", "PRIVATE", *_kept_whole(library.link_flags))


def _kept_whole(flags: Iterable[str]) -> Iterator[str]:
    """CMake hands link flags to the shell as they are."""
    return (flag[:2] + shlex.quote(flag[2:]) if flag.startswith("-L") else flag for flag in flags)


def _command(name: str, *arguments: str) -> str:
    return f"{name}({' '.join(f'[==[{argument}]==]' for argument in arguments)})"


if __name__ == "__main__":
    csrc, destination = map(Path, sys.argv[1:])
    try:
        destination.write_text("\n".join(script(Recipe.from_environment(csrc))) + "\n")
    except toolchain.BuildError as error:
        raise SystemExit(f"moefuse: error: {error}") from None
