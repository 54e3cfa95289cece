"""The layer in FP8: its error, its forms, and what it must never hide."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse import reference
from moefuse.formats import quantize
from support import (
    GATED,
    HALF_TYPES,
    LAYOUTS,
    experts_case,
    on_packed,
    on_sorted_rows,
    reordered,
    saved_bytes,
    with_up_apart,
)
from support_compare import assert_close
from support_fp8 import TOLERANCE, error_of, in_fp8, require_fp8
from support_packed import FORMATS

RANKS = {"gate_up": 8, "down": 16}
SIZES = [3, 0, 300, 129]
either_wgrad = pytest.mark.parametrize("fp8_wgrad", [0, 1])


def fp8_case(device, dtype=torch.bfloat16, **options):
    return in_fp8(experts_case(device, dtype, **{"sizes": SIZES, "hidden": 272, "inner": 144} | options))


@either_wgrad
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
def test_the_error_is_that_of_e4m3(device, choose, dtype, fp8_wgrad):
    choose(fp8_wgrad=fp8_wgrad)
    case = fp8_case(device, dtype)
    got, want = case.check(), case.exact()
    assert all(0.03 < error_of(got[name], want[name]) < 0.075 for name in got)
    assert all(got[name].dtype == case[name].dtype for name in case.differentiable) and got["result"].dtype == dtype


@either_wgrad
@pytest.mark.parametrize("slabs", [2, 4])
def test_scales_that_change_from_block_to_block(device, choose, fp8_wgrad, slabs):
    choose(fp8_wgrad=fp8_wgrad, slabs=slabs, window=3)
    case = fp8_case(device, hidden=640, inner=384, ranks=RANKS, extras=True)
    for name in "gate_up", "down":
        experts, rows, columns = case[name].shape
        factors = (2.0 ** torch.randint(-2, 2, (experts, rows // 128, 1, columns // 128, 1))).to(case[name])
        factors[2, 1, :, 1] = 0
        case[name].view(experts, -1, 128, columns // 128, 128).mul_(factors)
    case["x"][::7] *= 4
    case.but(case.grad * 1e-8 * 8.0 ** torch.randint(3, (len(case.grad), 1)).to(case.grad)).check()


def test_a_scale_that_lasts_costs_a_quiet_neighbour_no_precision(device, choose):
    choose(fp8_wgrad=1)
    powers = torch.tensor([0, -3, -6, -12, -2, 3, 9, 6], device=device)
    case = fp8_case(device, sizes=[100] * len(powers), k=1, hidden=128, inner=512)
    case["down"].view(len(powers), 128, 4, 128).mul_(2.0 ** powers[:4, None])
    case = case.but(case.grad * (2.0 ** powers[case["expert_ids"]]).to(case.grad))
    got, want = (each["gate_up"].reshape(-1, 128, 128) for each in (case.run(), case.exact()))
    assert max(map(error_of, got, want)) < TOLERANCE


@given(data=st.data())
def test_random_combinations(device, choose, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    choose(
        fp8_wgrad=data.draw(st.integers(0, 1)),
        window=data.draw(st.integers(0, 2)),
        slabs=data.draw(st.sampled_from([0, 4])),
    )
    is_sorted, width = data.draw(st.booleans()), st.integers(3, 20).map(lambda n: 16 * n)
    activation = data.draw(st.sampled_from(["swiglu", "swiglu_oai", "geglu", "gelu_tanh", "silu"]))
    case = experts_case(
        device,
        data.draw(st.sampled_from(HALF_TYPES)),
        sizes=[140, *data.draw(st.lists(st.integers(0, 3) | st.integers(0, 270), max_size=3))],
        hidden=data.draw(width),
        inner=data.draw(width),
        k=1 if is_sorted else 2,
        extras=data.draw(st.booleans()),
        ranks=data.draw(st.sampled_from([None, RANKS])),
        scale_inputs=data.draw(st.booleans()),
        activation=activation,
    )
    case = on_sorted_rows(case) if is_sorted else case
    if activation in GATED:
        case = data.draw(st.sampled_from([case, case.but(interleaved=True), with_up_apart(case)]))
    if format := data.draw(st.sampled_from([None, None, "fp8_block", "int8"])):
        case = on_packed(case, FORMATS[format])
    else:
        layout = data.draw(st.sampled_from(["column_major", "padded", "odd_offset", "outer_axes_swapped"]))
        case = case.map(
            LAYOUTS[layout], *data.draw(st.sets(st.sampled_from(["x", "gate_up", "down", "grad"]), min_size=1))
        )
    in_fp8(case).check()


@pytest.mark.parametrize(("inner", "parts"), [(144, 2), (192, 1)])
def test_weights_stored_in_blocks_are_not_rounded_again(device, inner, parts):
    case = experts_case(device, sizes=SIZES, hidden=272, inner=inner)
    stored = in_fp8(on_packed(case, lambda weights, most: quantize(weights, "fp8_block", parts=min(parts, most))))
    got, want = stored.check(), stored.exact()
    assert error_of(got["result"], want["result"]) < 0.052 and error_of(got["x"], want["x"]) < 0.052  # 0.065 otherwise


@either_wgrad
def test_main_grad(device, choose, fp8_wgrad):
    choose(fp8_wgrad=fp8_wgrad)
    case = fp8_case(device).map(reordered, "down")
    want, training = case.exact(), case.but(accumulate_into_main_grad=True).training()
    for name in "gate_up", "down":
        training[name].main_grad = torch.ones_like(case[name], dtype=torch.float32)
    training.forward().backward(case.grad)
    for name in "gate_up", "down":
        assert_close(training[name].main_grad - 1, want[name], TOLERANCE, name)


@either_wgrad
@pytest.mark.parametrize("name", ["x", "grad", "gate_up", "down"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_shows(device, choose, fp8_wgrad, name, value):
    choose(fp8_wgrad=fp8_wgrad)
    case = fp8_case(device, sizes=[300], k=1)
    token = (case["expert_ids"] == 0).nonzero()[0, 0]
    case[name][(0, 5, 130) if name in ("gate_up", "down") else (token, 130)] = value
    got = case.run()
    assert name == "grad" or not got["result"][token].isfinite().all()
    assert not got["x"][token].isfinite().all() and not got["gate_up"].isfinite().all()


def test_a_token_does_not_depend_on_the_others(device):
    case = fp8_case(device)
    first = case.run()
    for name in "x", "grad":
        case[name][1::2] *= 300
    second = case.run()
    assert all(torch.equal(first[name][::2], second[name][::2]) for name in ("result", "x", "expert_weights"))


def test_it_keeps_what_bf16_keeps(device):
    case = experts_case(device, hidden=64, inner=32)
    assert saved_bytes(in_fp8(case)) == saved_bytes(case)


def test_the_modules_pass_it_on(device):
    require_fp8(device)
    moe = moefuse.nn.MoE(64, 32, 4, 2, precision="fp8", device=device, dtype=torch.bfloat16)
    x = torch.randn(50, 64, device=device, dtype=torch.bfloat16)
    ids, weights = torch.randint(4, (50, 2), device=device), torch.rand(50, 2, device=device)
    stacks = moe.experts.gate_up_proj, moe.experts.down_proj
    want = reference.moe_experts(x.double(), ids, weights.double(), *(each.double() for each in stacks))
    assert 0.03 < error_of(moe.experts(x, ids, weights), want) < 0.08


def test_other_widths_are_refused(device):
    with pytest.raises(ValueError, match="multiples of 16, but they are 72 and 40"):
        in_fp8(experts_case(device)).forward()


def test_a_gpu_without_the_kernels_raises(cuda, force):
    force(portable=True)
    with pytest.raises(RuntimeError, match="needs a Hopper GPU"):
        fp8_case(cuda).forward()
