"""The kernels for GPUs other than Hopper, and the switch that makes a Hopper GPU take them."""

import os
import subprocess
import sys

import pytest


def run_python(program, portable):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MOEFUSE_PORTABLE": portable}
    done = subprocess.run([sys.executable, "-Walways", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("value", "forced"), [("1", True), ("0", False)])
def test_the_environment_sets_what_force_restores(value, forced):
    program = """
from moefuse._library import native
print(native().portable_is_forced())
for arguments in {"portable": True}, {}, {"portable": False}, {"slabs": 2}:
    native().force(**arguments)
    print(native().portable_is_forced())
"""
    assert run_python(program, value).stdout.split() == [str(each) for each in (forced, True, forced, False, forced)]
