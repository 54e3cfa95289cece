"""Runs a command against this checkout of moefuse, after doing whatever set-up is still to do.

    python3 scripts/run.py EXTRA[,EXTRA ...] COMMAND [ARGUMENT ...]

EXTRA names the optional dependencies in pyproject.toml that the command needs. The Python that runs this script is used
if it has them all, and is never changed; otherwise what is missing goes into .venv. The native code is built in place.
"""

import importlib.metadata
import os
import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 (this script is the first thing that an older Python meets)
    sys.exit(f"moefuse needs Python 3.11 or newer, but {sys.executable} is {sys.version.split()[0]}")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
# Where there is no torch yet, install the release that CI tests.
TESTED_TORCH = "torch==2.13.0"
CUTLASS = "nvidia-cutlass"
# Only the headers of one and the MoE layer of the other are used, so their own dependencies can stay away.
ALONE = (CUTLASS, "torchtitan")


def requirements(names: str) -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    wanted = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    for extra in names.split(","):
        if extra not in extras:
            sys.exit(f"unknown extra {extra!r}: expected one of {', '.join(extras)}")
        wanted += extras[extra]
    if os.environ.get("CUTLASS_PATH"):
        wanted = [requirement for requirement in wanted if name_of(requirement) != CUTLASS]
    return list(dict.fromkeys(wanted))


def name_of(requirement: str) -> str:
    return re.split("[>=]=", requirement)[0]


def is_installed(requirement: str) -> bool:
    """Understands `name`, `name>=version` and `name==version`. A fresh Python has no library for the rest."""

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])]

    name = name_of(requirement)
    try:
        installed = numbers(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
    wanted = numbers(requirement.removeprefix(name))
    return installed[: len(wanted)] == wanted if "==" in requirement else installed >= wanted


def create_venv(share_packages: bool) -> None:
    print(f"moefuse: creating {VENV}", file=sys.stderr)
    if subprocess.run([sys.executable, "-m", "venv", VENV], stdout=sys.stderr).returncode:
        VENV_PYTHON.unlink(missing_ok=True)  # or the half-made environment would pass for a whole one next time
        sys.exit(f"moefuse: could not create {VENV}")
    if share_packages:
        # --system-site-packages would skip over this Python's packages if it is a virtual environment itself.
        shared = [path for path in [site.getusersitepackages(), *site.getsitepackages()] if path in sys.path]
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
        (packages / "shared-packages.pth").write_text("\n".join(shared) + "\n")


def install(missing: list[str]) -> None:
    print(f"moefuse: installing {', '.join(missing)} into {VENV}", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install"]
    alone = [each for each in missing if name_of(each) in ALONE]
    if packages := [TESTED_TORCH if name_of(each) == "torch" else each for each in missing if each not in alone]:
        call(*pip, *packages)
    if alone:
        call(*pip, "--no-deps", *alone)


def call(*command: str | Path) -> None:
    # Set-up talks on stderr, which leaves stdout to the command.
    if status := subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(status)


def prepend(variable: str, directory: str | Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))


def main(extras: str, program: str, *arguments: str) -> None:
    prepend("PATH", sysconfig.get_path("scripts"))
    if missing := [requirement for requirement in requirements(extras) if not is_installed(requirement)]:
        if Path(sys.prefix).resolve() != VENV.resolve():
            if not VENV_PYTHON.exists():
                create_venv(share_packages="torch" not in map(name_of, missing))
            os.execv(VENV_PYTHON, [str(VENV_PYTHON), *sys.argv])
        install(missing)

    call(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace")
    prepend("PYTHONPATH", ROOT / "python")
    program = sys.executable if program == "python" else program
    os.execvp(program, [program, *arguments])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
