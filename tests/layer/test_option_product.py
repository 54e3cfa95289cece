"""Any option of the layer with any other: form, weight format, precision, adapters, activation and memory layout."""

from random import Random

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from support import (
    FLOAT_TYPES,
    GATED,
    LAYOUTS,
    UNGATED,
    experts_case,
    has_hopper_kernels,
    on_packed,
    on_sorted_rows,
    with_up_apart,
)
from support_compare import assert_close, assert_identical
from support_fp8 import in_fp8
from support_packed import FORMATS

ADAPTERS = [None, {"gate_up": 8, "down": 16}, {"gate_up": 3}, {"down": 72}]
# Equal values have equal rounding errors, which add up instead of averaging out.
DISTINCT_LAYOUTS = [name for name in LAYOUTS if "expanded" not in name]


def draw_options(random, format, precision):
    """Each option on its own and evenly, so that few calls cover most pairs of them."""
    activation = random.choice(GATED + UNGATED)
    multiple = 32 if format else 16 if precision else random.choice([8, 1])
    return {
        "rows": random.choice(["routed", "routed", "sorted", "sorted and unweighted"]),
        "halves": random.choice(["joined", "interleaved", "apart"]) if activation in GATED else "joined",
        "dtype": random.choice(FLOAT_TYPES),
        "hidden": multiple * random.randint(64 // multiple, 192 // multiple),
        "inner": multiple * random.randint(32 // multiple, 160 // multiple),
        "sizes": random.sample([140, 0, random.randint(1, 3), random.randint(4, 130)], 4),
        "extras": random.random() < 0.5,
        "ranks": random.choice(ADAPTERS),
        "scale_inputs": random.random() < 0.3,
        "activation": activation,
        "limit": random.choice([None, None, 2.5]) if activation in GATED else None,
    }


def build(device, format, precision, *, rows, halves, **options):
    case = experts_case(device, k=2 if rows == "routed" else 1, interleaved=halves == "interleaved", **options)
    case = case if rows == "routed" else on_sorted_rows(case, weighted=rows == "sorted")
    case = with_up_apart(case) if halves == "apart" else case
    case = on_packed(case, FORMATS[format]) if format else case
    return in_fp8(case) if precision else case


def check(case, train, precision, options):
    """Where h is rounded across a ReLU's 0 or the limit, zeros move, and but for relu2 the slope jumps."""
    tolerance = case.tolerance * (1.2 if precision else 1.5)
    has_kink = options["activation"] in ("relu", "reglu") or options["limit"] is not None
    if not has_kink and options["activation"] != "relu2":
        return case.check(train=train, tolerance=tolerance)
    got, want = case.run(train=train), case.exact()
    jumps = has_kink and (precision or options["dtype"] != torch.float32)
    for name, tensor in got.items():
        assert_close(tensor, want[name], max(3 * tolerance, 0.2) if jumps and name != "result" else tolerance, name)
    return got


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("weights", ["float", "packed"])
@given(seed=st.integers(0, 2**32))
def test_results_and_gradients_are_right_and_repeat(device, weights, precision, seed):
    if precision and device == "cuda" and not has_hopper_kernels():
        pytest.skip("FP8 needs a Hopper GPU")
    torch.manual_seed(seed)
    random = Random(seed)
    format = random.choice(list(FORMATS)) if weights == "packed" else None
    options = draw_options(random, format, precision)
    case = build(device, format, precision, **options)
    layouts = {name: random.choice(DISTINCT_LAYOUTS) for name in random.sample([*case.tensors, "grad"], 2)}
    train = random.choice([case.differentiable, [name for name in case.differentiable if random.random() < 0.5]])
    note(f"{format=}, {options=}, {layouts=}, {train=}")
    for name, layout in layouts.items():
        case = case.map(LAYOUTS[layout], name)

    got = check(case, train, precision, options)
    assert_identical(case.run(train=train), got)
