"""Builds a recipe with ninja: in parallel, and only what a changed source, header or flag has made stale."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from .recipe import Recipe, SourceGroup, Target
from .toolchain import BuildError, host_compiler


def build(recipe: Recipe, directory: Path) -> None:
    """Leaves the library and the Python module in `directory`."""
    library = recipe.library()
    lines = [*_rules(recipe), *_steps(recipe, library), *_steps(recipe, recipe.python_module(), needs=library.name)]

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two ninjas in one folder would overwrite each other's files
        _run(lines, directory, verbose=True)


def compile_objects(recipe: Recipe, groups: list[SourceGroup], directory: Path, verbose: bool) -> str:
    """Leaves each file's `object_name` in `directory`. Returns the compilers' messages, unless they were shown."""
    return _run([*_rules(recipe), *_compilations(recipe, groups)], directory, verbose)


def object_name(recipe: Recipe, file: Path) -> str:
    return f"{recipe.relative(file)}.o"


def _run(lines: list[str], directory: Path, verbose: bool) -> str:
    command = [find_ninja(), "-j", str(job_count())]
    (directory / "build.ninja").write_text("\n".join(lines) + "\n")
    done = subprocess.run(command, cwd=directory, capture_output=not verbose, text=True, errors="replace")
    messages = "" if verbose else done.stdout + done.stderr
    if done.returncode != 0:
        raise BuildError(f"the build failed:\n{messages}" if messages else "the build failed; see the messages above")
    return messages


def _rules(recipe: Recipe) -> Iterator[str]:
    cxx = words(host_compiler())
    arguments = "$flags -MD -MF $out.d -c $in -o $out"
    commands = {"cpp": f"{cxx} {arguments}"}
    if recipe.cuda:
        commands["cu"] = f"{words([str(recipe.cuda.nvcc)])} {arguments}"
        if pattern := recipe.forbidden_nvcc_output:
            commands["cu"] += f" > $out.log 2>&1 && ! grep -Eq {words([pattern])} $out.log || ! cat $out.log"
    for suffix, command in commands.items():
        yield f"rule {suffix}\n  command = {command}\n  description = $out\n  depfile = $out.d\n  deps = gcc"
    yield f"rule link\n  command = {cxx} -shared $in $flags -o $out\n  description = $out"


def _compilations(recipe: Recipe, groups: list[SourceGroup]) -> Iterator[str]:
    for group in groups:
        for file in group.files:
            step = f"{_path(object_name(recipe, file))}: {file.suffix[1:]} {_path(str(file))}"
            yield f"build {step}\n  flags = {words(group.flags)}"


def _steps(recipe: Recipe, target: Target, needs: str = "") -> Iterator[str]:
    yield from _compilations(recipe, target.groups)
    objects = [_path(object_name(recipe, file)) for group in target.groups for file in group.files]
    yield f"build {target.name}: link {' '.join(objects)} | {needs}\n  flags = {words(target.link_flags)}"


def words(command: Iterable[str]) -> str:
    """Quotes for the shell, then for ninja."""
    return shlex.join(command).replace("$", "$$")


def _path(path: str) -> str:
    return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def find_ninja() -> str:
    # An environment's programs are not on PATH unless it has been activated.
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if found is None:
        raise BuildError("the build needs ninja: run `pip install ninja`")
    return found


def job_count() -> int:
    given = os.environ.get("MAX_JOBS")
    if not given:
        return len(os.sched_getaffinity(0))
    if not given.isdecimal() or int(given) < 1:
        raise BuildError(f"MAX_JOBS must be a positive number, but is {given!r}")
    return int(given)
