"""`fp8.cached_weights` casts each weight once, and follows every update that PyTorch can see."""

import gc
import weakref

import pytest
import torch

import moefuse
from moefuse._layer import operators
from moefuse._layer.casts import cache
from support import experts_case, with_up_apart
from support_fp8 import in_fp8


@pytest.fixture
def casts(monkeypatch):
    """Grows by one with each cast."""
    made, having = [], operators.cast_weights.having
    monkeypatch.setattr(operators.cast_weights, "having", lambda activation: made.append(1) or having(activation))
    return made


@pytest.fixture
def case(device):
    case = with_up_apart(in_fp8(experts_case(device, hidden=144, inner=48)))
    return case.map(torch.nn.Parameter, "gate_up", "up", "down")


def step(case, operator=None):
    out = case.forward(operator)
    return [out, *torch.autograd.grad(out, [case["gate_up"], case["up"], case["down"]], case.grad)]


@pytest.mark.parametrize("compiled", [False, True])
def test_each_weight_is_cast_once_for_each_pass(case, casts, compiled):
    case = case.training("x")
    operator = torch.compile(moefuse.moe_experts, fullgraph=True, backend="aot_eager") if compiled else None
    want = step(case, operator)
    with moefuse.fp8.cached_weights():
        for _ in range(3):
            assert all(map(torch.equal, step(case, operator), want))
    assert len(casts) == 4 and not cache.casts


@pytest.mark.parametrize("name", ["gate_up", "up", "down"])
@pytest.mark.parametrize("how", ["in_place", "through_a_view", "optimiser"])
def test_updates_are_followed(case, name, how):
    with moefuse.fp8.cached_weights():
        before = step(case)
        if how == "optimiser":
            case[name].data.mul_(2)  # as under FSDP, where the step is on other tensors
            torch.optim.SGD([torch.zeros(1)]).step()
        else:
            with torch.no_grad():
                (case[name] if how == "in_place" else case[name].mT[1]).mul_(2)
        after = step(case)
    assert not torch.equal(after[0], before[0]) and all(map(torch.equal, after, step(case)))


def test_views_of_one_parameter_are_told_apart(case, casts):
    both = torch.nn.Parameter(torch.stack([case["down"], -case["down"]]))
    with moefuse.fp8.cached_weights(), torch.no_grad():
        first, second, again = (case.but(down=both[i]).forward() for i in (0, 1, 0))
    assert torch.equal(first, -second) and torch.equal(first, again) and len(casts) == 3


def test_a_temporary_weight_is_not_held(case):
    with moefuse.fp8.cached_weights(), torch.no_grad():
        down = case["down"] * 2
        case.but(down=down).forward()
        watched = weakref.ref(down)
        del down
        gc.collect()
        assert watched() is None and len(cache.casts) == 1
