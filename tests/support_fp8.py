"""Calls of the layer in FP8."""

import dataclasses

TOLERANCE = 0.1  # Each E4M3 operand is off by 0.027, and a gradient passes through five or six.


def in_fp8(case):
    def exact(precision, **arguments):
        return case.reference(**arguments)

    return dataclasses.replace(case.but(precision="fp8"), reference=exact, tolerance=TOLERANCE)
