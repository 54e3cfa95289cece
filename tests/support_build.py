"""What the tests of the real sources' builds share."""

import os
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

needs_sources = pytest.mark.skipif(not (ROOT / "csrc").is_dir(), reason="needs the C++ sources")


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def quick_compiler(folder):
    """A value for CXX that does not optimise, which saves two thirds of the time."""
    compiler = shlex.join(shlex.split(os.environ.get("CXX") or "c++"))
    return str(write_script(folder / "g++", f'exec {compiler} "$@" -O0'))
