"""What `moe_experts` computes, forward and backward, against the reference in fp64."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import FLOAT_TYPES, GATED, HALF_TYPES, LAYOUTS, UNGATED, experts_case, floor_for, random_cases, reordered
from support_compare import assert_close, assert_identical, assert_zero

PER_TOKEN = ["x", "expert_ids", "expert_weights", "shared", "grad"]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("activation", GATED + UNGATED)
def test_activations(device, activation, dtype):
    outcome = experts_case(device, dtype, activation=activation).check()
    assert outcome["result"].dtype == dtype


@pytest.mark.parametrize("activation", GATED)
def test_interleaved_gates(device, activation):
    experts_case(device, activation=activation, interleaved=True, extras=True).check()


def test_interleaved_means_nothing_without_a_gate(device):
    case = experts_case(device, activation="gelu", extras=True)
    assert_identical(case.but(interleaved=True).run(), case.run())


@pytest.mark.parametrize("alpha", [0.0, 0.6, -3.0])
def test_alpha_sets_the_slope_of_swiglu_oai_alone(device, alpha):
    experts_case(device, activation="swiglu_oai", alpha=alpha).check()
    case = experts_case(device, activation="swiglu")
    assert_identical(case.but(alpha=alpha).run(), case.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("limit", [0.7, 1.0], ids=["between_values", "met_exactly"])
@pytest.mark.parametrize("activation", GATED)
def test_limit(device, activation, limit, dtype):
    # The gradient jumps at the limit, so h is made of sixteenths, which no rounding moves across it.
    case = experts_case(device, dtype, activation=activation, limit=limit, extras=True)
    case = case.map(lambda t: (2 * t).round() / 2, "x").map(lambda t: (8 * t).round() / 8, "gate_up", "gate_up_bias")
    case.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh", "swiglu_oai"])
def test_saturated_activations_stay_finite(device, activation, dtype):
    experts_case(device, dtype, activation=activation).map(lambda x: 4096 * x, "x").check()


@pytest.mark.parametrize("gate", [{}, {"interleaved": True}, {"activation": "silu"}], ids=["halves", "pairs", "none"])
@pytest.mark.parametrize("swapped", [("gate_up",), ("down",), ("gate_up", "down")], ids="+".join)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_keep_the_storage_order_of_weights(device, dtype, swapped, gate):
    case = experts_case(device, dtype, hidden=144, inner=72, extras=True, **gate).map(reordered, *swapped)
    outcome = case.check()
    for name in ("gate_up", "down"):
        assert outcome[name].stride() == case[name].stride(), name


@pytest.mark.parametrize("kept", ["gate_up_bias", "down_bias", "shared"])
def test_each_optional_tensor_alone(device, kept):
    absent = {"gate_up_bias", "down_bias", "shared"} - {kept}
    experts_case(device, extras=True).but(**dict.fromkeys(absent)).check()


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_shared_weight(device, weight):
    experts_case(device, extras=True, shared_weight=weight).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("weight_type", [*FLOAT_TYPES, torch.float64], ids=str)
def test_routing_weights_of_any_float_type(device, weight_type, dtype):
    case = experts_case(device, dtype).map(lambda weights: weights.to(weight_type), "expert_weights")
    outcome = case.check(tolerance=1e-2 if weight_type in HALF_TYPES else None)
    assert outcome["result"].dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["plain", "autocast"])
def test_routing_weights_are_not_narrowed(device, dtype):
    # Rounding to bf16 would shrink each of these weights by 0.18 %: lost in one element's noise, plain in a mean.
    case = experts_case(device, dtype, tokens=400, activation="relu")
    case = case.map(lambda weights: weights.bfloat16().float() * 1.0018, "expert_weights")
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
        got = case.forward().cpu().double()
    want = case.exact()["result"]
    assert (got * want).sum() / want.square().sum() == pytest.approx(1, abs=6e-4)


def test_a_zero_routing_weight_has_a_gradient(device):
    experts_case(device, extras=True).map(torch.relu, "expert_weights").check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("axis", ["tokens", "hidden", "inner", "experts", "k"])
@pytest.mark.parametrize("size", [0, 1])
def test_empty_and_single_axes(device, size, axis, dtype):
    case = experts_case(device, dtype, extras=True, **{axis: size})
    case.check(floor=floor_for(case["x"], case["expert_ids"]))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(3, 5), (67, 40), (72, 33), (68, 36), (131, 129)])
def test_odd_widths(device, hidden, inner, dtype):
    experts_case(device, dtype, hidden=hidden, inner=inner, extras=True, interleaved=hidden > 100).check()


def test_most_slots_per_token(device):
    experts_case(device, tokens=21, experts=9, k=64, extras=True).check()


def test_most_experts(device):
    # The layer is held to itself on the few experts in use, since the reference takes seconds over thousands.
    few = experts_case(device, hidden=16, inner=8, experts=6, extras=True)
    places = torch.tensor([0, 31, 32, 1024, 4064, 4095], device=device)
    per_expert = ["gate_up", "down", "gate_up_bias", "down_bias"]

    def spread(tensor):
        return tensor.new_zeros(4096, *tensor.shape[1:]).index_copy(0, places, tensor)

    got = few.map(spread, *per_expert).but(expert_ids=places[few["expert_ids"]]).run()
    for name, want in few.check().items():
        assert_close(got[name], spread(want) if name in per_expert else want, few.tolerance, name)


@pytest.mark.parametrize("leading", [(), (1,), (3, 7), (2, 1, 5), (3, 0)], ids=str)
def test_leading_axes(device, leading):
    case = experts_case(device, tokens=torch.Size(leading).numel(), k=4, extras=True)
    case.map(lambda tensor: tensor.view(*leading, tensor.shape[-1]), *PER_TOKEN).check()


def test_leading_axes_that_no_view_can_merge(device):
    case = experts_case(device, tokens=42, extras=True)
    case.map(lambda tensor: tensor.view(6, 7, -1).transpose(0, 1), *PER_TOKEN).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "names", [PER_TOKEN, ["gate_up", "down", "gate_up_bias", "down_bias"]], ids=["rows", "weights"]
)
def test_any_strides(device, names, layout, dtype):
    experts_case(device, dtype, tokens=152, extras=True).map(LAYOUTS[layout], *names).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("id_type", "outside"),
    [
        (torch.int32, [-1, 5, 6, 4096, -(2**31), 2**31 - 1]),
        (torch.int64, [-1, 5, 2**31, 2**32, 2**32 + 1, -(2**32), -(2**63), 2**63 - 1]),  # Some wrap to a valid id.
    ],
    ids=["int32", "int64"],
)
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_skipped_slots_may_hold_nan(device, share, id_type, outside, dtype):
    case = experts_case(device, dtype, extras=True).but(shared=None)
    ids = case["expert_ids"].cpu()
    skipped = torch.rand(ids.shape) < share
    ids[skipped] = torch.tensor(outside)[torch.randint(len(outside), ids.shape)][skipped]
    case = case.but(expert_ids=ids.to(device, id_type))
    case["expert_weights"][skipped] = torch.nan
    case["x"][skipped.all(1)] = case.grad[skipped.all(1)] = torch.nan
    assert_zero(case.check()["expert_weights"], skipped, "gradient of expert_weights")


def test_a_token_without_experts_still_gets_its_shared_input(device):
    case = experts_case(device, extras=True)
    case["expert_ids"][::3] = -1
    case.check()


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, reordered], ids=["row_major", "column_major"])
def test_idle_experts_may_hold_nan(device, layout):
    case = experts_case(device, sizes=[0, 37, 0, 0, 140, 0], extras=True).map(layout, "gate_up", "down")
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        case[name][[0, 2, 3, 5]] = torch.nan
    case.check()


@pytest.mark.parametrize("token", [0, 149])
@pytest.mark.parametrize("source", ["x", "grad"])
def test_nan_reaches_only_its_own_token_and_experts(device, source, token):
    case = experts_case(device, extras=True)
    clean = case.run()
    case[source][token] = torch.nan
    spoiled = case.run()
    assert spoiled["x"][token].isnan().all()
    for name in clean:
        reached = token if name in ("result", *PER_TOKEN) else case["expert_ids"][token]
        clean[name], spoiled[name] = clean[name].clone(), spoiled[name].clone()
        clean[name][reached] = spoiled[name][reached] = 0
    assert_identical(spoiled, clean)


@pytest.mark.parametrize("activation", GATED + UNGATED)
def test_activations_and_limits_do_not_hide_nan(device, activation):
    case = experts_case(device, activation=activation, limit=1.0 if activation in GATED else None)
    case["x"][7, 3] = torch.nan
    assert case.forward()[7].isnan().all()


def test_one_expert_named_in_every_slot(device):
    experts_case(device, k=3, extras=True).map(lambda ids: torch.full_like(ids, 4), "expert_ids").check()


@given(data=st.data())
def test_random_calls(device, data):
    cases = random_cases(
        partial(experts_case, device),
        ["hidden", "inner"],
        k=st.integers(1, 9),
        activation=st.sampled_from(GATED + UNGATED),
        interleaved=st.booleans(),
        extras=st.booleans(),
    )
    case = data.draw(cases)
    train = data.draw(st.lists(st.sampled_from(case.differentiable), unique=True), "train")
    case.check(train=train, floor=floor_for(case["x"], case["expert_ids"]))
