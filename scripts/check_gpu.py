"""Runs everything that needs a GPU, side by side on all cores. docs/testing.md says what each part proves.

    python3 scripts/run.py test python scripts/check_gpu.py [PART ...]

Each part is dealt out to several pytest processes, which are this script again, with `--shard`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "python" / "moefuse" / "libmoefuse.so"

PORTABLE = {"MOEFUSE_PORTABLE": "geforce"}
# The caching allocator would hide the ends of tensors, and which of their bytes have been written.
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
OUR_KERNELS = ["--kernel-name", "kns=moefuse"]


@dataclass
class Part:
    shards: int
    pytest: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    launcher: list[str] = field(default_factory=list)
    alone: bool = False  # whether it waits until it has the GPU to itself


def files_named(*patterns: str) -> list[str]:
    return [str(file) for pattern in patterns for file in sorted(ROOT.glob(f"tests/**/test_{pattern}.py"))]


def marked(*marks: str) -> list[str]:
    """Naming the files spares each process the imports of all the others."""
    files = [file for file in files_named("*") if any(f"mark.{mark}" in Path(file).read_text() for mark in marks)]
    return ["-k", "cuda", "-m", " or ".join(marks), *files]


def sanitizer(shards: int, tool: str, pytest: list[str], *options: str) -> Part:
    # PyTorch provokes API errors on purpose, and may take a while to make its first call.
    launcher = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    return Part(shards, pytest, UNCACHED, [*launcher, "--launch-timeout=0", "--print-limit=20", *options])


def suite(name: str, environment: dict[str, str]) -> dict[str, Part]:
    """The files that start ranks or import other packages share one process, which pays for that once."""
    options = ["-k", "cuda or samples", "-m", "not alone", "--hypothesis-profile=long"]
    programs = files_named("benchmarks", "demo", "distributed*", "lora_peft", "samples", "transformers*")
    builds = files_named("build", "jit*", "ways_in")  # They take minutes, and `./test` runs them.
    operators = [file for file in files_named("*") if file not in [*programs, *builds, *files_named("soak")]]
    return {
        name: Part(5, [*options, *operators], environment),
        f"{name}-programs": Part(1, [*options, *programs], environment),
    }


# The slowest come first.
PARTS = {
    **suite("tuned", {}),
    **suite("portable", PORTABLE),
    "racecheck": sanitizer(4, "racecheck", marked("sanitize"), *OUR_KERNELS),
    "memcheck": sanitizer(3, "memcheck", marked("sanitize", "memcheck"), *OUR_KERNELS),
    "initcheck": sanitizer(2, "initcheck", marked("sanitize")),  # It has to see what PyTorch's kernels write.
    "synccheck": sanitizer(1, "synccheck", marked("sanitize"), *OUR_KERNELS),
    "soak": Part(1, ["-k", "long_run", *files_named("soak")]),
    "coverage": Part(1, marked("sanitize", "memcheck")),
    "alone": Part(1, ["-s", *marked("alone")], alone=True),
}


class Shard:
    """A pytest plugin that keeps every `count`th test."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count

    def pytest_collection_finish(self, session) -> None:
        session.items[:] = session.items[self.index :: self.count]


def kernels_in_library() -> set[str]:
    symbols = subprocess.check_output(["cuobjdump", "--dump-elf-symbols", LIBRARY], text=True)
    mangled = re.findall(r"ENTRY\s+(\S+)", symbols)
    return set(subprocess.check_output(["c++filt"], input="\n".join(mangled), text=True).splitlines())


def run_shard(name: str, index: int, count: int, arguments: list[str]) -> int:
    import pytest
    import torch

    if not torch.cuda.is_available():  # Or every test would be skipped, and the part would pass.
        sys.exit("SUMMARY: PyTorch finds no GPU")

    def run() -> int:
        return pytest.main(
            ["-q", "-p", "no:cacheprovider", "--tb=short", "--durations=5", *arguments], [Shard(index, count)]
        )

    if name != "coverage":
        return run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        status = run()
    kernels = kernels_in_library()
    missed = kernels - {event.name() for event in profile.profiler.kineto_results.events()}
    print(*(f"never launched: {kernel}" for kernel in sorted(missed)), sep="\n")
    print(f"SUMMARY: {len(kernels) - len(missed)} of {len(kernels)} kernels launched")
    return status or bool(missed) or not kernels


def start_shard(name: str, part: Part, index: int, log: Path, deadline: float) -> bool:
    """Waits for the shard, and prints its verdict."""
    shard = json.dumps([name, index, part.shards, part.pytest])
    environment = os.environ | part.environment | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    begin = time.monotonic()
    with log.open("w") as output:
        command = [*part.launcher, sys.executable, __file__, "--shard", shard]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            verdict = "FAILED" if process.wait(max(deadline - begin, 0)) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "OUT OF TIME"
    figures = re.findall(r"\d+ (?:passed|failed|skipped)|(?<=SUMMARY: ).*", log.read_text(errors="replace"))
    print(f"{log.stem:19} {verdict:11} {time.monotonic() - begin:4.0f} s  {', '.join(figures)}", flush=True)
    return verdict == "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--also", metavar="FOLDER", help="another suite, whose CUDA cases run on both paths too")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "check_gpu", help="the folder for the logs")
    parser.add_argument("--limit", type=float, default=1800, help="seconds after which whatever still runs has failed")
    parser.add_argument("--shard", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.shard:
        # Skips the interpreter's teardown, in which PyTorch may abort under compute-sanitizer.
        os._exit(run_shard(*options.shard))
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}: expected some of {', '.join(PARTS)}")

    parts = {name: part for name, part in PARTS.items() if name in (options.parts or PARTS)}
    if options.also:
        arguments = ["-k", "cuda", str(Path(options.also).resolve())]
        # Its tests may count on all of the GPU's memory.
        parts["also-tuned"] = Part(1, arguments, alone=True)
        parts["also-portable"] = Part(1, arguments, PORTABLE, alone=True)
    options.logs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.limit

    def start(name: str, index: int) -> bool:
        return start_shard(name, parts[name], index, options.logs / f"{name}-{index}.log", deadline)

    # More processes than cores, since they often wait for the GPU.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) * 3 // 2) as pool:
        shards = [(name, index) for name, part in parts.items() if not part.alone for index in range(part.shards)]
        passed = list(pool.map(lambda shard: start(*shard), shards))
    passed += [start(name, 0) for name, part in parts.items() if part.alone]
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} processes failed; their logs are in {options.logs}")
    print("all passed")


if __name__ == "__main__":
    main()
