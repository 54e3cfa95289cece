"""Builds a recipe with ninja: in parallel, and only what a changed source, header or flag has made stale."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from .recipe import Recipe, Target
from .toolchain import BuildError


def build(recipe: Recipe, directory: Path) -> None:
    """Leaves the library and the Python module in `directory`."""
    command = [_find_ninja(), "-j", str(_job_count())]
    library = recipe.library()
    lines = [*_rules(recipe), *_steps(recipe, library), *_steps(recipe, recipe.python_module(), needs=library.name)]

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two ninjas in one folder would overwrite each other's files
        (directory / "build.ninja").write_text("\n".join(lines) + "\n")
        if subprocess.run(command, cwd=directory).returncode != 0:
            raise BuildError("the build failed; the compiler's messages are above")


def _rules(recipe: Recipe) -> Iterator[str]:
    cxx = _words(shlex.split(os.environ.get("CXX") or "c++"))
    arguments = "$flags -MD -MF $out.d -c $in -o $out"
    commands = {"cpp": f"{cxx} {arguments}"}
    if recipe.cuda:
        commands["cu"] = f"{_words([str(recipe.cuda.nvcc)])} {arguments}"
        if pattern := recipe.forbidden_nvcc_output:
            commands["cu"] += f" > $out.log 2>&1 && ! grep -Eq {_words([pattern])} $out.log || ! cat $out.log"
    for suffix, command in commands.items():
        yield f"rule {suffix}\n  command = {command}\n  description = $out\n  depfile = $out.d\n  deps = gcc"
    yield f"rule link\n  command = {cxx} -shared $in $flags -o $out\n  description = $out"


def _steps(recipe: Recipe, target: Target, needs: str = "") -> Iterator[str]:
    objects = []
    for group in target.groups:
        for file in group.files:
            objects.append(_path(f"{file.relative_to(recipe.csrc)}.o"))
            yield f"build {objects[-1]}: {file.suffix[1:]} {_path(str(file))}\n  flags = {_words(group.flags)}"
    yield f"build {target.name}: link {' '.join(objects)} | {needs}\n  flags = {_words(target.link_flags)}"


def _words(words: Iterable[str]) -> str:
    """Quotes for the shell, then for ninja."""
    return shlex.join(words).replace("$", "$$")


def _path(path: str) -> str:
    return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _find_ninja() -> str:
    # An environment's programs are not on PATH unless it has been activated.
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if found is None:
        raise BuildError("the build needs ninja: run `pip install ninja`")
    return found


def _job_count() -> int:
    given = os.environ.get("MAX_JOBS")
    if not given:
        return len(os.sched_getaffinity(0))
    if not given.isdecimal() or int(given) < 1:
        raise BuildError(f"MAX_JOBS must be a positive number, but is {given!r}")
    return int(given)
