"""What `jit.load` makes of its arguments, its sources and its cache, short of building a library."""

import math
import shutil

import pytest

import moefuse
from moefuse.jit import BuildError, _builder, _cache
from moefuse.jit._activation import Activation, _as_function
from support_build import ROOT, needs_sources

pytestmark = needs_sources

SQUARE = "value = x * x; derivative = 2 * x;"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MOEFUSE_CPU_ONLY", "1")
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("text", "gated", "expected"),
    [
        (SQUARE, True, [20, 20, 4]),
        ("value = max(x, 0) * alpha; derivative = x > 0 ? alpha : 0;", False, [3.404, 1.702, 0]),
        ("value = gate * up * up; d_gate = up * up; d_up = 2 * gate * up;  // no derivative", True, [50, 25, 20]),
        (
            "static_assert(sizeof(0.5 * x * 1e0) == sizeof(x)); value = exp(.5 * x); derivative = value / 2.;",
            False,
            [math.e, math.e / 2, 0],
        ),
    ],
    ids=["gated", "ungated", "of both inputs", "literals have the kernel's type"],
)
def test_each_form_gives_a_units_value_and_derivatives(text, gated, expected, tmp_path):
    activation = Activation(text, gated, check=True)
    activation.prepare(ROOT / "csrc", tmp_path)
    assert _as_function(tmp_path / f"{activation.name}.so")(2, 5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"activation": math.tanh}, TypeError, "must be a string of C"),
        ({"activation": "mish"}, ValueError, "set `value` and `derivative`"),
        ({"activation": "value = up; d_gate = 0; d_up = 1;", "gated": False}, ValueError, "gated is False"),
        ({"gated": False}, ValueError, "activation is None"),
        ({"activation": "value = x;\nderivative = one;"}, BuildError, r"line 2: .*one.*\n +derivative = one;"),
        ({"activation": "value = x * x; derivative = x;"}, ValueError, "`derivative` is .* but the slope"),
        ({"activation": "value = gate * up; d_gate = up; d_up = up;"}, ValueError, "`d_up` is .* but the slope"),
        ({"activation": "if (x > 0) value = x; derivative = 1;"}, ValueError, "`value` is nan, or is not set"),
    ],
)
def test_a_faulty_activation_is_explained_and_leaves_nothing(arguments, error, message, cache):
    with pytest.raises(error, match=message):
        moefuse.jit.load(**arguments)
    assert {file.name for file in cache.glob("*/*/*")} <= {"lock"}


def test_a_derivative_may_differ_on_purpose(tmp_path):
    straight_through = Activation("value = round(x); derivative = 1;", gated=False, check=False)
    straight_through.prepare(ROOT / "csrc", tmp_path)
    assert _as_function(tmp_path / f"{straight_through.name}.so")(2.3, 0) == [2, 1, 0]


def test_whatever_changes_a_build_changes_its_name(tmp_path, monkeypatch):
    csrc = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    original = _builder.Builder(verbose=False).key
    monkeypatch.setattr(_builder, "_find_sources", lambda: csrc)
    (csrc / "ops/.layer.cpp.swp").write_text("an editor's")
    keys = [_builder.Builder(verbose=False).key]
    assert keys == [original]

    (csrc / "common/pack.h").write_text("// changed")
    keys.append(_builder.Builder(verbose=False).key)
    for variable in "MOEFUSE_DEBUG", "CXX":
        monkeypatch.setenv(variable, "another")
        keys.append(_builder.Builder(verbose=False).key)
    assert len(set(keys)) == 4

    variants = [(SQUARE, True, True), (SQUARE, False, True), (SQUARE, True, False), (SQUARE + ";", True, True)]
    assert len({Activation(*variant).name for variant in variants}) == 4


def test_a_damaged_file_in_the_cache_is_named(cache):
    builder = _builder.Builder(verbose=False)
    builder.folder.mkdir(parents=True)
    (builder.folder / "damaged.so").write_text("no library")
    with pytest.raises(BuildError, match=r"damaged\.so does not load.*delete it"), builder.loading("damaged"):
        pass


def test_a_cache_that_cannot_be_made_is_named(cache):
    cache.write_text("a file")
    with pytest.raises(BuildError, match="name another in TORCH_EXTENSIONS_DIR"):
        moefuse.jit.load(activation=SQUARE)


def test_without_locks_builds_leave_each_other_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_acquire", lambda lock: False)
    with _cache.workshop(tmp_path) as first, _cache.workshop(tmp_path) as second:
        for workshop, text in (first, "first"), (second, "second"):
            (workshop / "library").write_text(text)
            _cache.keep(workshop / "library", tmp_path / "library")
    assert (tmp_path / "library").read_text() == "first"
