"""The layer with its large products from PyTorch's grouped GEMM, as on a B200."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import GATED, UNGATED, check_forward, experts_case, on_sorted_rows, reordered, saved_bytes
from support_compare import TOLERANCE, assert_close
from support_forms import ALIGNED_WIDTHS, draw_form

SIZES = [3, 0, 150, 71]


@pytest.fixture(autouse=True)
def by_torch(device, choose):
    if device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch has no grouped GEMM for this GPU")
    choose(torch_products=1)


def test_all_six_products_are_pytorchs_and_only_h_is_kept(device, choose):
    case = experts_case(device, sizes=SIZES)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case.run()
    assert sum(event.name == "aten::_grouped_mm" for event in profile.events()) == 6
    kept = saved_bytes(case)
    choose()
    assert kept == saved_bytes(case)


@given(data=st.data())
def test_random_combinations(device, data):
    smooth = [name for name in GATED + UNGATED if name not in ("relu", "reglu")]
    case = draw_form(data, device, [torch.bfloat16], smooth, ALIGNED_WIDTHS)
    case = case.map(reordered, *data.draw(st.sets(st.sampled_from(["gate_up", "down"]), min_size=1)))
    case.check(tolerance=2 * case.tolerance)
    check_forward(case)


@pytest.mark.parametrize("extras", [False, True])
def test_empty_experts_and_rows_past_the_last_group_give_zeros(device, extras):
    case = on_sorted_rows(experts_case(device, sizes=SIZES, k=1, extras=extras), weighted=extras)
    case = case.but(offs=case["offs"].clamp(max=200))
    case["x"][200:] = case["grad"][200:] = torch.nan
    got = case.run()
    assert not any(got[name][200:].any() for name in ("result", "x"))
    assert not any(got[name][1].any() for name in ("gate_up", "down"))
    assert all(each.isfinite().all() for each in got.values())


def test_ends_that_fall_never_reach_pytorch(device):
    case = on_sorted_rows(experts_case(device, sizes=SIZES, k=1))
    case["offs"][1] = 1 << 30
    if device == "cpu":
        with pytest.raises(ValueError, match="offs must rise"):
            case.run()
    else:
        got = case.run()
        assert all(got[name].isnan().all() for name in ("result", "x", "gate_up", "down"))


def test_fp32_weights_under_autocast(device):
    case = experts_case(device, torch.float32, sizes=SIZES)
    case.check(torch.autocast(device, torch.bfloat16)(case.operator), tolerance=2 * TOLERANCE[torch.bfloat16])


def test_main_grad(device):
    case = experts_case(device, sizes=SIZES)
    down = torch.nn.Parameter(case["down"].clone())
    down.main_grad = torch.ones_like(down, dtype=torch.float32)
    case.but(down=down, accumulate_into_main_grad=True).forward().backward(case.grad)
    assert_close(down.main_grad - 1, case.exact()["down"], case.tolerance)


@pytest.mark.memcheck  # initcheck objects to PyTorch's own kernel, and racecheck aborts.
@pytest.mark.parametrize("extras", [False, True])
def test_every_kernel_around_the_products(device, extras):
    experts_case(device, sizes=[3, 0, 21], hidden=24, inner=16, extras=extras).check(floor=1.0)
