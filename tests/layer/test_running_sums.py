"""Several calls on the same weights, whose wgrads add to one gradient."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moefuse
from moefuse._layer import running_sums
from support import FLOAT_TYPES, HALF_TYPES, experts_case, in_parts, reordered, with_up_apart
from support_compare import assert_identical
from support_fp8 import in_fp8

FORMS = {
    "plain": lambda case: case,
    "by_columns": lambda case: case.map(reordered, "gate_up", "down"),
    "up_apart": with_up_apart,
}


def ragged(device, dtype=torch.bfloat16, **options):
    return experts_case(device, dtype, **{"sizes": [1, 0, 300, 71], "hidden": 272, "inner": 144} | options)


def check_bits(case):
    assert_identical(case.run(in_parts), case.run(partial(in_parts, summing=False)))


@pytest.mark.parametrize("portable", [False, True], ids=["tuned", "portable"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_sum_has_the_bits_of_autograds(device, choose, dtype, form, portable):
    choose(portable=portable)
    check_bits(FORMS[form](ragged(device, dtype)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_in_fp8(device, choose, dtype, form):
    choose(fp8_wgrad=1)
    check_bits(in_fp8(FORMS[form](ragged(device, dtype))))


def test_with_pytorchs_products(device, choose):
    if device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch has no grouped GEMM for this GPU")
    choose(torch_products=1)
    case = ragged(device)
    check_bits(case)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case.run(in_parts)
    assert sum(event.name == "aten::_grouped_mm" for event in profile.events()) == 3 * 6


def test_with_widths_that_are_padded(device):
    check_bits(ragged(device, hidden=9, inner=5))


def test_with_weights_that_are_wider_than_the_products(device):
    case = ragged(device).map(torch.Tensor.float, "gate_up", "down")
    case.check(torch.autocast(device, torch.bfloat16)(in_parts))


def test_nothing_is_left_for_autograd_to_add(device):
    def additions(summing):
        case = ragged(device).training("gate_up", "down")
        out = case.forward(partial(in_parts, summing=summing))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out.backward(case.grad)
        return sum(event.name in ("aten::add", "aten::add_") for event in profile.events())

    assert (additions(summing=True), additions(summing=False)) == (0, 4)


def test_another_use_of_the_weights_counts_too(device):
    def with_penalty(summing, gate_up, down, **arguments):
        stacks = {"gate_up": gate_up, "down": down}
        stacks = running_sums.for_several_calls(stacks) if summing else stacks
        return moefuse.moe_experts(**arguments, **stacks) + stacks["down"].mean()

    case = ragged(device)
    assert_identical(case.run(partial(with_penalty, True)), case.run(partial(with_penalty, False)))


def test_a_failed_backward_leaves_nothing_in_the_next(device):
    case, failures = ragged(device).training(), [RuntimeError("halfway")]

    def fail_once(*_gradients):
        if failures:
            raise failures.pop()

    out = case.forward(in_parts)
    out.grad_fn.next_functions[1][0].register_hook(fail_once)
    with pytest.raises(RuntimeError, match="halfway"):
        out.backward(case.grad, retain_graph=True)
    want = case.run(in_parts)["down"]
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(out, case["down"], case.grad, retain_graph=True)[0], want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(device, reentrant):
    case = ragged(device).training()
    arguments = case.keywords
    x = arguments.pop("x")
    checkpoint(partial(in_parts, **arguments), x, use_reentrant=reentrant).backward(case.grad)
    got = {name: case[name].grad for name in case.differentiable}
    assert_identical(got, {name: each for name, each in case.run(in_parts).items() if name in got})


def test_in_a_backward_pass_that_is_split_in_two(device):
    case = ragged(device).training()
    out, got = case.forward(in_parts), {}
    for names in ["x", "expert_weights"], ["down"], ["gate_up"]:
        gradients = torch.autograd.grad(out, [case[name] for name in names], case.grad, retain_graph=True)
        got |= dict(zip(names, gradients, strict=True))
    assert_identical(got | {"result": out.detach()}, case.run(in_parts))


def test_a_second_derivative_is_still_refused(device):
    case = ragged(device).training("down")
    (gradient,) = torch.autograd.grad(case.forward(in_parts), case["down"], case.grad, create_graph=True)
    assert torch.equal(gradient, case.run(in_parts)["down"])
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()


def test_cached_casts_follow_an_update(device):
    case = in_fp8(ragged(device)).training("down")
    with moefuse.fp8.cached_weights():
        case.forward(in_parts)
        with torch.no_grad():
            case["down"].neg_()
        got = case.forward(in_parts)
    assert torch.equal(got, case.forward(in_parts))
