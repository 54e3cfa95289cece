"""Proves each way of building moefuse, on the last commit of this checkout.

Every route gets a fresh clone and a fresh environment in a temporary folder, and there runs the layer forward and
backward, on every device, against the reference. An installed package also runs the README's three starts.
The build options of docs/install.md apply.
"""

import argparse
import functools
import os
import shlex
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RANKS = 3
EXTRAS = "transformers,lora"  # As the README installs it.

# Its arguments are the folder that the package must come from, and the one that its operators must come from.
CHECK = """
import functools, pathlib, sys, torch
{before_import}
import moefuse
from moefuse.__main__ import TOLERANCE, outcome
layer, reference = moefuse.moe_experts, moefuse.reference.moe_experts
{after_import}
want = outcome(reference, "cpu", torch.float64)
for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
    pairs = zip(outcome(layer, device, torch.bfloat16), want, strict=True)
    error = torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]).max().item()
    assert error < TOLERANCE, f"relative error {{error}} on {{device}}"
    print(f"torch {{torch.__version__}}, {{device}}: relative error {{error:.1e}}")
assert moefuse.__file__.startswith(sys.argv[1]), moefuse.__file__
assert any(path.startswith(sys.argv[2]) for path in torch.ops.loaded_libraries), torch.ops.loaded_libraries
"""
OWN_ACTIVATION = """
layer = moefuse.jit.load(activation='''
    const Real below = 0.5 + 0.5 * erf(x * 0.70710678);
    value = x * below;
    derivative = below + x * 0.39894228 * exp(-0.5 * x * x);
''')
reference = functools.partial(reference, activation="geglu")
"""
# examples/experts.cpp's problem. The argument is that program.
CHECK_PROGRAM = """
import subprocess, sys, torch, moefuse
from moefuse.__main__ import TOLERANCE
shapes = map(torch.Size, [(6, 8), (6, 2), (3, 16, 8), (3, 8, 8)])
noise = [(torch.arange(shape.numel()).double() ** 2 + 1).sin().view(shape) for shape in shapes]
leaves = [each.bfloat16().double().requires_grad_() for each in noise]
out = moefuse.reference.moe_experts(leaves[0], torch.arange(12).view(6, 2) % 3, *leaves[1:])
want = [tensor.detach().flatten() for tensor in (out, *torch.autograd.grad(out, leaves, leaves[0].detach()))]
for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
    lines = subprocess.check_output([sys.argv[1], device], text=True).splitlines()
    pairs = zip((torch.tensor([float(word) for word in line.split()[1:]]) for line in lines), want, strict=True)
    error = torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]).max().item()
    assert error < TOLERANCE, f"relative error {error} on {device}"
    print(f"C++ program, {device}: relative error {error:.1e}")
"""


class Failure(Exception):
    pass


class Routes:
    """Each route returns its report. What several need is made once."""

    NAMES = ("wheel", "sdist", "git", "jit-clone", "jit-installed", "jit-activation", "cmake")

    def __init__(self, folder: Path, torch: str, offline: bool) -> None:
        self.folder, self.torch, self.offline = folder, torch, offline
        self.path = os.pathsep.join([*os.get_exec_path(), *([sysconfig.get_path("scripts")] if offline else [])])

    def wheel(self) -> str:
        return self.check_installed(self.with_wheel)

    def sdist(self) -> str:
        program = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
        self.run(self.with_tools, "-c", program, self.folder / "sdists", cwd=self.clone("sdist"))
        (sdist,) = (self.folder / "sdists").iterdir()
        return self.check_installed(self.environment("sdist", f"{sdist}[{EXTRAS}]"))

    def git(self) -> str:
        url = self.clone("git").as_uri().replace("://", "://localhost")  # Older pips want a host after a name.
        return self.check_installed(self.environment("git", f"moefuse[{EXTRAS}] @ git+{url}"))

    def jit_clone(self) -> str:
        return self.check_jit("clone", self.with_tools, "moefuse.jit.load()", self.clone("jit") / "python")

    def jit_installed(self) -> str:
        return self.check_jit("installed", self.with_wheel, "moefuse.jit.load()")

    def jit_activation(self) -> str:
        return self.check_jit("activation", self.with_tools, OWN_ACTIVATION, self.clone("activation") / "python")

    def cmake(self) -> str:
        source, build, python = self.clone("cmake"), self.folder / "cmake", self.with_tools
        path = os.pathsep.join([str(python.parent), self.path])  # for ninja
        self.run("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DPython_EXECUTABLE={python}", PATH=path)
        self.run("cmake", "--build", build, PATH=path)
        # The clone has nothing built, and lends the library its autograd.
        package = str(source / "python")
        program = CHECK.format(before_import=f"torch.ops.load_library({f'{build}/libmoefuse.so'!r})", after_import="")
        report = self.run(python, "-c", program, package, build, PYTHONPATH=package)
        return report + self.run(python, "-c", CHECK_PROGRAM, build / "experts_example", PYTHONPATH=package)

    def check_installed(self, python: Path) -> str:
        program, home = CHECK.format(before_import="", after_import=""), python.parents[1]
        checks = ["-c", program, home, home], ["-m", "moefuse"], [ROOT / "tests" / "starts.py"]
        return "".join(self.run(python, *arguments) for arguments in checks)

    def check_jit(self, name: str, python: Path, loading: str, package: Path | None = None) -> str:
        """Several ranks start at once, and one more when they have ended. Only one of them all may build."""
        cache, program = self.folder / f"cache-{name}", CHECK.format(before_import="", after_import=loading)

        def rank(_index: int) -> str:
            variables = {"TORCH_EXTENSIONS_DIR": str(cache), "PYTHONPATH": str(package or "")}
            return self.run(python, "-c", program, package or python.parents[1], cache, **variables)

        with ThreadPoolExecutor(RANKS) as pool:
            reports = list(pool.map(rank, range(RANKS)))
        reports.append(rank(RANKS))
        if (builds := sum("moefuse: building" in report for report in reports)) != 1:
            raise Failure(f"{builds} of {len(reports)} processes built the library")
        return reports[-1]

    @functools.cached_property
    def with_wheel(self) -> Path:
        wheels, start = self.folder / "wheels", time.perf_counter()
        self.pip(Path(sys.executable), "wheel", "--no-deps", "--wheel-dir", wheels, self.clone("wheel"))
        (wheel,) = wheels.iterdir()
        print(f"built {wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB, in {time.perf_counter() - start:.0f} s")
        return self.environment("wheel", f"{wheel}[jit,{EXTRAS}]")

    @functools.cached_property
    def with_tools(self) -> Path:
        """An environment with what a build needs, and without moefuse."""
        tools = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["jit"]]
        return self.environment("tools", *([] if self.offline else tools))

    def environment(self, name: str, *requirements: str | Path) -> Path:
        """Returns its Python."""
        home = self.folder / f"environment-{name}"
        venv.create(home, symlinks=True)
        python = home / "bin" / "python"
        if self.offline:
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
            (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")
        if requirements:
            others = ["--no-deps", "--ignore-installed"] if self.offline else [self.torch]
            self.pip(python, "install", "--no-compile", *requirements, *others)
        return python

    def pip(self, python: Path, *arguments: str | Path) -> None:
        options = ["--no-index", "--no-build-isolation"] if self.offline else []
        self.run(sys.executable, "-m", "pip", "--python", python, *arguments, *options)

    def clone(self, name: str) -> Path:
        self.run("git", "clone", "--quiet", ROOT, clone := self.folder / f"clone-{name}")
        return clone

    def run(self, *command: str | Path, cwd: Path | None = None, **variables: str) -> str:
        environment = os.environ | {"PYTHONPATH": "", "PATH": self.path} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            done = subprocess.run(command, cwd=cwd or self.folder, env=environment, text=True, **pipes)
        except FileNotFoundError:
            raise Failure(f"{command[0]} is not installed") from None
        if done.returncode != 0:
            raise Failure(f"{shlex.join(map(str, command))}\n{done.stdout}")
        return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=f"of {', '.join(Routes.NAMES)} (default: all)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--torch", default="torch", help="to run on, such as torch==2.11.0 (default: the newest)")
    source.add_argument("--offline", action="store_true", help="borrow this Python's packages instead of fetching any")
    options = parser.parse_args()
    if unknown := set(options.routes) - set(Routes.NAMES):
        parser.error(f"unknown route {unknown.pop()!r}: expected some of {', '.join(Routes.NAMES)}")

    failures = 0
    with tempfile.TemporaryDirectory(prefix="moefuse-routes-") as folder:
        routes = Routes(Path(folder).resolve(), options.torch, options.offline)
        for name in dict.fromkeys(options.routes or Routes.NAMES):
            start = time.perf_counter()
            try:
                verdict, report = "ok", getattr(routes, name.replace("-", "_"))()
            except Failure as failure:
                verdict, report, failures = "FAILED", str(failure), failures + 1
            print(f"{name}: {verdict}, {time.perf_counter() - start:.0f} s", *report.splitlines(), sep="\n    ")
            sys.stdout.flush()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
