"""Builds the recipe through torch.utils.cpp_extension.

That module compiles the operators and the pybind11 module, links and loads. The steps reach it as object files, since
it has one set of flags for all CUDA files, refuses them under a PyTorch without CUDA, and names objects by their stems.
"""

import os
import platform
import shlex
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from moefuse._build import BuildError, Recipe, ninja, toolchain
from moefuse._build.recipe import Target, select
from moefuse.jit import _cache
from moefuse.jit._activation import Activation

_PACKAGE = Path(__file__).resolve().parents[1]
_BINDINGS = ("ops/", "python/")  # the folders of csrc that cpp_extension compiles
_SOURCE_SUFFIXES = (".cpp", ".h", ".cu", ".cuh")


class Builder:
    """For the sources, the environment and the machine as they are now."""

    def __init__(self, verbose: bool) -> None:
        self.recipe = Recipe.with_cuda(_find_sources(), _find_cuda())
        self.verbose = verbose
        self.key = self._digest()
        self.folder = _cache.root() / self.key

    @contextmanager
    def loading(self, namespace: str, activation: Activation | None = None) -> Iterator[Path]:
        """Loads the whole library, or the layer with an activation. The path that it gives may not last."""
        cached = self.folder / f"{namespace}.so"
        if not cached.exists():
            with _cache.workshop(self.folder) as workshop:
                if not cached.exists():
                    built = self._build_and_load(namespace, activation, workshop)
                    yield built
                    if self._digest() != self.key:
                        raise BuildError(f"the sources in {self.recipe.csrc} changed during the build: try again")
                    _cache.keep(built, cached)
                    return
        try:
            torch.ops.load_library(str(cached))
        except OSError as error:
            raise BuildError(f"{cached} does not load ({error.__cause__ or error}): delete it to build again") from None
        yield cached

    def _digest(self) -> str:
        recipe = self.recipe
        files = {recipe.relative(file): file for file in recipe.csrc.rglob("[!.]*") if file.suffix in _SOURCE_SUFFIXES}
        files |= {f"{part}/{file.name}": file for part in ("_build", "jit") for file in _PACKAGE.glob(f"{part}/*.py")}
        contents = sorted((name, file.read_bytes()) for name, file in files.items())
        system = torch.__version__, sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver(), os.environ.get("CXX")
        return _cache.digest(contents, recipe.cuda, recipe.debug, recipe.strict, system)

    def _build_and_load(self, namespace: str, activation: Activation | None, workshop: Path) -> Path:
        recipe = self.recipe
        if activation:
            activation.prepare(recipe.csrc, workshop)
        target = recipe.layer(namespace) if activation else recipe.extension(namespace)
        what = "the layer with an activation" if activation else "the library"
        where = f"the CPU and CUDA {' '.join(map(str, recipe.cuda.architectures))}" if recipe.cuda else "the CPU only"
        toolchain.say(f"building {what} for {where}, in {self.folder}")
        return self._bind_and_load(target, self._compile_steps(target, activation, workshop), workshop)

    def _compile_steps(self, target: Target, activation: Activation | None, workshop: Path) -> list[Path]:
        """Returns the object files."""
        groups = select(target.groups, lambda file: not self._is_binding(file))
        try:
            messages = ninja.compile_objects(self.recipe, groups, workshop, self.verbose)
        except BuildError as error:
            raise BuildError((activation and activation.explain(str(error))) or str(error)) from None
        if activation and (kernels := self.recipe.slow_kernels(messages)):
            toolchain.say(f"the activation is too much for the registers of {kernels}, which slows them")
        return [workshop / ninja.object_name(self.recipe, file) for group in groups for file in group.files]

    def _bind_and_load(self, target: Target, objects: list[Path], workshop: Path) -> Path:
        from torch.utils import cpp_extension

        (bindings,) = select(target.groups, self._is_binding)
        with _environment(_tools(workshop)):
            try:
                cpp_extension.load(
                    target.name,
                    [str(file) for file in bindings.files],
                    extra_cflags=[ninja.words([*bindings.flags, f"-DMOEFUSE_NAMESPACE={target.name}"])],
                    extra_ldflags=[ninja.words([*map(str, objects), *target.link_flags])],
                    build_directory=str(workshop),
                    verbose=self.verbose,
                    with_cuda=False,
                    is_python_module=False,
                )
            except (OSError, RuntimeError) as error:
                raise BuildError(str(error)) from error
        (library,) = workshop.glob(f"{target.name}*.so")  # A second attempt gets a suffix.
        return library

    def _is_binding(self, file: Path) -> bool:
        return self.recipe.relative(file).startswith(_BINDINGS)


def _find_sources() -> Path:
    for csrc in _PACKAGE / "csrc", _PACKAGE.parents[1] / "csrc":  # as installed, and in a checkout
        if (csrc / "ops").is_dir():
            return csrc
    raise BuildError(f"the C++ sources are missing from {_PACKAGE / 'csrc'}: install moefuse again")


def _find_cuda() -> toolchain.Cuda | None:
    """Unlike a wheel, this library is for the machine at hand: no GPU, no kernels, unless they are asked for."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.is_available()
    return toolchain.require_cuda() if wanted and not toolchain.is_set("MOEFUSE_CPU_ONLY") else None


def _tools(workshop: Path) -> dict[str, str]:
    """cpp_extension looks for ninja on PATH alone, and takes CXX for a single word, which `ccache g++` is not."""
    variables = {
        "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(ninja.find_ninja()).parent)]),
        "MAX_JOBS": str(ninja.job_count()),
        "TORCH_NO_COMPILER_WRAPPER": "1",  # As on the other routes, CXX alone names the compiler.
    }
    if len(compiler := toolchain.host_compiler()) > 1:
        script = workshop / "g++"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n')
        script.chmod(0o755)
        variables["CXX"] = str(script)
    return variables


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
