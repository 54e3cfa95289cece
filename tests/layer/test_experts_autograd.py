"""Which gradients `moe_experts` computes, and what it keeps for them."""

import gc

import pytest
import torch

from support import GATED, HALF_TYPES, LAYOUTS, UNGATED, Recorder, experts_case, reordered, saved_bytes
from support_compare import TOLERANCE, assert_close, assert_identical

DIFFERENTIABLE = ["x", "expert_weights", "gate_up", "down", "gate_up_bias", "down_bias", "shared"]


def requested_bytes(statistic="current"):
    gc.collect()  # Or an earlier test's garbage might be freed in the middle of a measurement.
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


@pytest.mark.parametrize("activation", GATED + UNGATED)
def test_gradcheck(activation):
    torch.manual_seed(0)
    limit = 0.9 if activation in GATED else None
    case = experts_case(
        "cpu", torch.float64, sizes=[3, 0, 4], hidden=3, inner=2, extras=True, activation=activation, limit=limit
    )
    case.check()
    leaves = [case[name].requires_grad_() for name in DIFFERENTIABLE]
    assert torch.autograd.gradcheck(lambda *t: case.but(**dict(zip(DIFFERENTIABLE, t, strict=True))).forward(), leaves)


@pytest.mark.parametrize(
    "train",
    [
        *([name] for name in DIFFERENTIABLE),
        ["x", "expert_weights"],
        ["gate_up", "down"],
        ["gate_up_bias", "down_bias"],
        ["expert_weights", "down"],
    ],
    ids="+".join,
)
def test_frozen_inputs(device, train):
    experts_case(device, extras=True).check(train=train)


@pytest.mark.parametrize("frozen", ["x", "gate_up", "down"])
def test_no_gradient_is_computed_for_a_frozen_input(device, frozen):
    case = experts_case(device)

    def sizes_made_by_backward(train):
        result = case.training(*train).forward()
        with Recorder() as recorder:
            result.backward(case.grad)
        return recorder.sizes

    assert case[frozen].numel() in sizes_made_by_backward(case.differentiable)
    assert case[frozen].numel() not in sizes_made_by_backward(set(case.differentiable) - {frozen})


@pytest.mark.parametrize("name", ["x", "expert_weights", "gate_up", "down"])
def test_changing_an_input_before_backward_raises(device, name):
    case = experts_case(device).training()
    result = case.forward()
    case[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(case.grad)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("narrow", [(), ("x", "shared")], ids=["all_fp32", "fp32_parameters"])
def test_autocast_is_the_call_on_cast_operands(device, narrow, dtype):
    def cast(tensor):
        return tensor.to(dtype)

    case = experts_case(device, torch.float32, extras=True).map(reordered, "down").map(cast, "grad", *narrow)
    got = case.run(torch.autocast(device, dtype)(case.operator))
    assert got["result"].dtype == dtype
    assert got["down"].stride() == case["down"].stride()
    for name, want in case.map(cast, *set(DIFFERENTIABLE) - {"expert_weights"}).exact().items():
        assert_close(got[name], want, TOLERANCE[dtype], name)


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize(
    "layout",
    [torch.Tensor.contiguous, reordered, LAYOUTS["odd_offset"]],
    ids=["row_major", "column_major", "misaligned"],
)
def test_backward_keeps_only_h_and_the_indices(device, layout, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    case = experts_case(device, dtype, hidden=128, inner=128, extras=True).map(layout, "x", "gate_up", "down")
    h = case["expert_ids"].numel() * case["gate_up"].shape[1] * 2
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert h <= saved_bytes(case) <= 1.05 * h


def test_what_is_kept_does_not_depend_on_routing(device):
    case = experts_case(device)
    assert saved_bytes(case.map(lambda ids: ids - 3, "expert_ids")) == saved_bytes(case)


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_the_allocator_agrees_on_what_is_kept(cuda, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    case = experts_case(cuda, dtype, tokens=256, hidden=512, inner=256, k=4).training()
    h = case["expert_ids"].numel() * case["gate_up"].shape[1] * 2
    before = requested_bytes()
    with torch.autocast(cuda, torch.bfloat16, enabled=autocast):
        result = case.forward()
    assert h <= requested_bytes() - before - result.nbytes <= 1.05 * h


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, reordered], ids=["row_major", "column_major"])
def test_weights_are_not_copied(cuda, layout):
    case = experts_case(cuda, tokens=16, hidden=256, inner=256, experts=16).map(layout, "gate_up", "down")
    before = requested_bytes()
    torch.cuda.reset_peak_memory_stats()
    case.run(train=["x"])
    assert requested_bytes("peak") - before < case["down"].nbytes / 2


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.enable_grad], ids=["no_grad", "inference_mode", "all_frozen"]
)
def test_h_is_not_stored_without_grad(device, mode):
    case = experts_case(device, extras=True)
    h = case["expert_ids"].numel() * case["gate_up"].shape[1]
    with Recorder() as training:
        want = case.training().forward()
    case = case if mode is torch.enable_grad else case.training()
    with mode(), Recorder() as inference:
        got = case.forward()
    assert h in training.sizes and h not in inference.sizes
    assert not got.requires_grad
    assert_identical({"result": got}, {"result": want})
