"""Runs clang-tidy on every host C++ file, with the flags that build it. The checks are listed in .clang-tidy."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moefuse._build import Recipe

ROOT = Path(__file__).resolve().parents[1]


def is_tidy(file: Path, flags: list[str]) -> bool:
    done = subprocess.run(["clang-tidy", "--quiet", file, "--", *flags], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return not done.returncode


if __name__ == "__main__":
    recipe = Recipe.from_environment(ROOT / "csrc")
    groups = [*recipe.library().groups, *recipe.python_module().groups]
    jobs = [(file, group.flags) for group in groups for file in group.files if file.suffix == ".cpp"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(lambda job: is_tidy(*job), jobs))))
