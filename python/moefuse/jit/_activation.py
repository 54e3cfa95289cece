"""From a user's lines of C++ to the header that csrc/common/custom_activation.h includes.

The lines are first compiled and tried alone, so that a slip shows at once, and in the user's own terms.
"""

import ctypes
import math
import random
import re
import subprocess
import textwrap
from collections.abc import Callable
from pathlib import Path

from moefuse._build import BuildError, toolchain
from moefuse._build.recipe import ACTIVATION_HEADER
from moefuse.jit._cache import digest

_BODY = """
// Mixed types are allowed, as in max(x, 0).
template <class A, class B>
MOEFUSE_INLINE auto max(A a, B b) {{ return a > b || a != a ? a : b; }}
template <class A, class B>
MOEFUSE_INLINE auto min(A a, B b) {{ return a < b || a != a ? a : b; }}

constexpr bool kGated = {gated};

template <class Real>
MOEFUSE_INLINE void lines({parameters}, [[maybe_unused]] const Real alpha) {{
#line 1 "activation"
{text}
}}
#line 1 "after the activation"

template <class R>
MOEFUSE_INLINE Unit<R> evaluate(R gate, [[maybe_unused]] R up, R alpha) {{
  Unit<R> unit = {{NAN, NAN, NAN}};
  {call}
}}
"""
_OF_X = "const Real x, Real& value, Real& derivative"
_OF_BOTH = "const Real gate, const Real up, Real& value, Real& d_gate, Real& d_up"
_UNGATED = "lines(gate, unit.value, unit.by_gate, alpha);\n  return {unit.value, unit.by_gate, 0};"
_GATED = "lines(gate, unit.value, unit.by_gate, alpha);\n  return {unit.value * up, unit.by_gate * up, unit.value};"
_BOTH = "lines(gate, up, unit.value, unit.by_gate, unit.by_up, alpha);\n  return unit;"

_TRIAL = """
#include "common/custom_activation.h"
template moefuse::Unit<float> moefuse::custom::evaluate(float, float, float);
extern "C" __attribute__((visibility("default")))
void evaluate(double gate, double up, double alpha, moefuse::Unit<double>* unit) {
  *unit = moefuse::custom::evaluate(gate, up, alpha);
}
"""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DOUBLE_LITERAL = re.compile(r"(?<![\w.'])((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.'])")


class Activation:
    """Its `name` is a digest, and so the same in every process."""

    def __init__(self, text: str, gated: bool, check: bool) -> None:
        if not isinstance(text, str):
            raise TypeError(f"activation must be a string of C++ statements, but is {type(text).__name__}")
        self.text, self.gated, self.check = textwrap.dedent(text).strip("\n").rstrip(), bool(gated), check
        words = set(re.findall(r"\w+", _COMMENT.sub(" ", text)))
        self.of_both = words >= {"value", "d_gate", "d_up"}
        if not (self.of_both or words >= {"value", "derivative"}):
            raise ValueError(
                "activation must be C++ statements that set `value` and `derivative` from `x`, "
                f"or `value`, `d_gate` and `d_up` from `gate` and `up`, but is {text!r}"
            )
        if self.of_both and not gated:
            raise ValueError("an activation of `gate` and `up` is gated, but gated is False")
        self._body = _BODY.format(
            gated=str(self.gated).lower(),
            parameters=_OF_BOTH if self.of_both else _OF_X,
            # One bare 0.5 would turn the kernel's arithmetic into float64.
            text=_DOUBLE_LITERAL.sub(r"Real(\1)", self.text),
            call=_BOTH if self.of_both else _GATED if gated else _UNGATED,
        )
        self.name = f"custom_{digest(self._body, bool(check))}"

    def prepare(self, csrc: Path, folder: Path) -> None:
        """Writes the header into `folder`, and raises unless the lines compile and pass the check."""
        (folder / ACTIVATION_HEADER).write_text(
            "#include <math.h>\n\n#include <algorithm>\n\nnamespace moefuse::custom {\n\n"
            f'constexpr const char* kName = "{self.name}";\n{self._body}\n}}\n',
            encoding="utf-8",
        )
        trial = folder / f"{self.name}.so"
        command = [*toolchain.host_compiler(), "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += [f"-I{csrc}", f"-I{folder}", f'-DMOEFUSE_ACTIVATION="{ACTIVATION_HEADER}"']
        command += ["-xc++", "-", "-o", str(trial)]
        done = subprocess.run(command, input=_TRIAL, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise BuildError(self.explain(done.stderr) or done.stderr)
        if self.check:
            self._check(_as_function(trial))

    def explain(self, messages: str) -> str | None:
        """The errors that g++, clang or nvcc found in the user's lines, each with its line; None if there are none."""
        lines, report = self.text.split("\n"), []
        errors = re.findall(r"^activation[:(](\d+)(?:\)|:\d+)?: error: (.*)$", messages, re.MULTILINE)
        # Each line's first error: the others mostly repeat it, once for each type.
        for number, error in sorted({int(number): error for number, error in reversed(errors)}.items()):
            number = min(number, len(lines))  # A missing semicolon may be noticed at the closing brace.
            report += [f"line {number}: {error}", f"    {lines[number - 1].strip()}"]
        return "\n".join(["the activation does not compile:", *report]) if report else None

    def _check(self, evaluate: Callable[[float, float], list[float]]) -> None:
        """At random points, which miss the kinks that people put at round numbers."""
        step, generator = 1e-6, random.Random(0)
        for _ in range(200):
            gate, up = generator.gauss(0, 3), generator.gauss(0, 3) if self.of_both else 1.0
            where = f"gate = {gate:.6g}, up = {up:.6g}" if self.of_both else f"x = {gate:.6g}"
            value, by_gate, by_up = evaluate(gate, up)
            if not math.isfinite(value):
                raise ValueError(f"the activation's `value` is {value}, or is not set, at {where}")
            slopes = [("d_gate" if self.of_both else "derivative", by_gate, step, 0.0)]
            for name, given, dg, du in slopes + [("d_up", by_up, 0.0, step)] * self.of_both:
                slope = (evaluate(gate + dg, up + du)[0] - evaluate(gate - dg, up - du)[0]) / (2 * step)
                if not abs(given - slope) <= 1e-3 * abs(slope) + 1e-6 * (1 + abs(value)):
                    raise ValueError(
                        f"the activation's `{name}` is {given:.6g} at {where}, but the slope of its `value` there is "
                        f"{slope:.6g}. If they are meant to differ, pass check=False"
                    )


def _as_function(trial: Path) -> Callable[[float, float], list[float]]:
    compiled = ctypes.CDLL(str(trial)).evaluate

    def evaluate(gate: float, up: float) -> list[float]:
        unit = (ctypes.c_double * 3)()
        compiled(*map(ctypes.c_double, (gate, up, 1.702)), unit)  # alpha is the layer's default
        return list(unit)

    return evaluate
