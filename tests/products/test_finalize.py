"""`grouped_matmul_finalize_routing`: the routing, in any mode, and float weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefuse import layouts
from support import FLOAT_TYPES, random_cases, reordered
from support_compare import assert_identical, raises_naming
from support_finalize import check, finalize_case, quantized_case


@pytest.fixture(params=["float", "w8a8", "w4a16"])
def build(request):
    def build(device, **sizes):
        if request.param == "float":
            return finalize_case(device, **{"out_rows": 50} | sizes)
        return quantized_case(device, *((torch.int8, 8) if request.param == "w8a8" else (torch.bfloat16, 4)), **sizes)

    return build


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_float_weights_in_either_storage_order(device, dtype):
    case = finalize_case(device, dtype, out_rows=50, n=264)
    case.check()
    assert case.map(reordered, "w").check()["w"].mT.is_contiguous()


@given(data=st.data())
def test_random_shapes_and_layouts(device, data):
    case = data.draw(random_cases(lambda **options: finalize_case(device, out_rows=40, **options), "kn"))
    by_row = ["pertoken_scale", "logit"]  # Each of their gradients is a sum of n terms, which may cancel.
    case.check(train=[name for name in case.differentiable if name not in by_row], floor=1.0)
    case.check(train=by_row, floor=case["w"].shape[-1] ** 0.5)


def test_gradcheck():
    case = finalize_case("cpu", torch.float64, sizes=(2, 0, 3), spare=1, k=3, n=2, out_rows=4).training()
    names = case.differentiable
    assert torch.autograd.gradcheck(
        lambda *leaves: case.but(**dict(zip(names, leaves, strict=True))).forward(), [case[name] for name in names]
    )


@pytest.mark.parametrize("name", ["x", "w", "bias", "pertoken_scale", "shared_input", "logit"])
def test_each_gradient_alone_and_each_argument_absent(device, name):
    case = finalize_case(device, out_rows=50)
    case.check(train=[name])
    if name not in ("x", "w"):
        case.but(**{name: None}).check()


def test_float_weights_in_the_nz_layout(device):
    case = finalize_case(device)
    case.check(lambda w, **arguments: case.operator(w=layouts.to_nz(w), **arguments))


def test_autocast_casts_the_operands_and_not_the_result(device):
    case = finalize_case(device, torch.float32)
    got = case.check(torch.autocast(device, torch.bfloat16)(case.operator), tolerance=1e-2)
    assert all(tensor.dtype == torch.float32 for tensor in got.values())
    assert not torch.equal(got["result"], case.forward())


def test_the_shared_input_covers_some_rows(device, build):
    case = build(device)
    check(case.but(shared_input=case["shared_input"][:18].half(), shared_input_offset=30))


def test_without_an_index_rows_keep_their_places(device, build):
    check(build(device, out_rows=None).but(row_index=None))


def test_running_totals_narrow_indices_and_hints(device, build):
    case = build(device)
    totals = case.but(group_list=case["group_list"].cumsum(0).int(), group_list_type=0)
    check(totals.but(row_index=case["row_index"].int(), tuning_config=[1]))
    check(totals.but(tuning_config=[4096, 7]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_narrow_result_is_rounded_once(device, build, dtype):
    case = build(device, out_rows=None)
    assert torch.equal(case.but(dtype=dtype).forward(), case.forward().to(dtype))


def test_skipped_rows_may_hold_anything(device):
    case = finalize_case(device)
    case["row_index"][[0, 80, 81, 82]] = torch.tensor([-1, len(case["x"]), 2**32, -(2**40)], device=device)
    spoiled = case.map(torch.clone)
    for name in "x", "logit", "pertoken_scale":
        spoiled[name][[0, 80, 81, 82, -1]] = torch.nan
    assert_identical(spoiled.run(), case.check())


@pytest.mark.parametrize(
    "sizes", [{"k": 0}, {"n": 0}, {"sizes": (0, 0)}, {"sizes": (0,), "spare": 0}, {"sizes": ()}], ids=str
)
def test_empty_axes(device, build, sizes):
    check(build(device, **sizes))


def test_the_reproducible_mode(device, build, deterministic):
    case = build(device, sizes=(300, 0, 500, 200) if device == "cuda" else (30, 0, 50), out_rows=7)
    first = check(case)
    assert all(torch.equal(case.forward(), first) for _ in range(5))


@pytest.mark.parametrize(
    ("values", "kind"),
    [([5, -1, 3], 1), ([200, 200, 0], 1), ([2**32, 0, 0], 1), ([2**62] * 3, 1), ([9, 8, 20], 0), ([1, 2, 999], 0)],
)
def test_a_malformed_group_list(device, build, values, kind):
    case = build(device, sizes=(100, 100, 30))
    wrong = case.but(group_list=torch.tensor(values, device=device), group_list_type=kind)
    if device == "cpu":
        with raises_naming("group_list"):
            wrong.forward()
    else:
        assert wrong.forward().isnan().all()
    check(case)


def test_many_groups(device, build):
    check(build(device, sizes=[1, 0, 2] * 25, k=32, n=16))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x[0]),
        ("w", lambda w: w[0]),
        ("w", lambda w: w[:, 1:]),
        ("w", lambda w: w.float()),
        ("group_list", lambda counts: counts[1:]),
        ("group_list", lambda counts: counts.float()),
        ("bias", lambda bias: bias[:, 1:]),
        ("pertoken_scale", lambda scale: scale[1:]),
        ("logit", lambda logit: logit[:, None]),
        ("row_index", lambda index: index.short()),
        ("shared_input", lambda shared: shared[:, 1:]),
        *[("shared_input_offset", lambda _, value=value: value) for value in (-1, 1)],
        ("output_bs", lambda _: -1),
        ("group_list_type", lambda _: 2),
        ("dtype", lambda _: torch.int32),
        ("tuning_config", lambda _: [-1]),
    ],
)
def test_a_wrong_argument_is_named(device, name, change):
    case = finalize_case(device)
    with raises_naming(name):
        case.but(**{name: change(case.arguments.get(name))}).forward()
