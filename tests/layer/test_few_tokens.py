"""The layer's two kernels for up to 8 tokens and 64 slots, which a call without gradients takes on a GPU.

A warp walks the depth in blocks of 128 through a ring of 3 to 8 stages, which runs on from one expert to the next.
With packed weights it takes segments of 512 bytes instead.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from support import GATED, HALF_TYPES, LAYOUTS, UNGATED, Recorder, check_forward, experts_case, on_packed
from support_compare import assert_close, assert_identical
from support_packed import FORMATS


def check(case):
    """Right, and the same to the bit as the result that training gets from the general kernels."""
    got = case.forward()
    assert_close(got, case.exact()["result"], case.tolerance)
    assert_identical({"result": got}, {"result": case.training().forward().detach()})


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "hidden", "inner"),
    [(1, 1, 1, 16, 16), (1, 8, 64, 1424, 272), (3, 5, 4, 144, 1168), (8, 8, 100, 272, 400), (2, 32, 3, 128, 256)],
)
def test_edge_sizes(cuda, dtype, tokens, k, experts, hidden, inner):
    check(experts_case(cuda, dtype, tokens=tokens, k=k, experts=experts, hidden=hidden, inner=inner, extras=True))


@pytest.mark.parametrize("activation", GATED + UNGATED)
@pytest.mark.parametrize("interleaved", [False, True])
def test_activations(cuda, activation, interleaved):
    options = {"activation": activation, "interleaved": interleaved, "limit": 1.5 if activation in GATED else None}
    check(experts_case(cuda, tokens=5, k=3, hidden=80, inner=48, extras=True, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_skipped_slots_may_have_any_weight(cuda, dtype):
    case = experts_case(cuda, dtype, tokens=4, k=3, hidden=64, inner=32, extras=True)
    ids = torch.tensor([[0, -1, 5], [2**40, -(2**40), 7], [4, 4, 4], [1, 2**32, 0]], device=cuda)
    case = case.but(expert_ids=ids)
    check(case)
    poisoned = case.but(expert_weights=case["expert_weights"].masked_fill((ids < 0) | (ids > 4), torch.nan))
    assert torch.equal(poisoned.forward(), case.forward())
    assert not case.but(expert_ids=torch.full_like(ids, -1), shared=None).forward().any()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "expanded" not in name])
def test_layouts(cuda, layout):
    check(experts_case(cuda, tokens=6, hidden=96, inner=160, extras=True).map(LAYOUTS[layout]))


def test_the_plan_is_that_of_the_sort(cuda):
    case = experts_case(cuda, tokens=7, k=9, experts=300, hidden=32, inner=16)
    ids = case["expert_ids"] % 40 * 9 - 18
    plans = []
    for each in case, case.training():
        with Recorder() as recorder:
            each.but(expert_ids=ids).forward()
        ((operator, arguments, _),) = recorder.primitives
        with torch.no_grad():
            plans.append(operator(*arguments)[2])
    few, sorted_ = plans
    assert torch.equal(few, sorted_)


@pytest.mark.memcheck
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "hidden", "inner"), [(1, 4, 4, 2368, 320), (4, 2, 16, 64, 1088), (1, 11, 3, 9280, 64)]
)
def test_packed_weights(cuda, format, dtype, tokens, k, experts, hidden, inner):
    case = experts_case(cuda, dtype, tokens=tokens, k=k, experts=experts, hidden=hidden, inner=inner, extras=True)
    for form in case, case.but(interleaved=True):
        check_forward(on_packed(form, FORMATS[format]))


@pytest.mark.parametrize("activation", ["swiglu_oai", "gelu"])
def test_packed_weights_with_skipped_slots(cuda, activation):
    case = experts_case(cuda, tokens=3, k=2, experts=12, hidden=64, inner=32, extras=True, activation=activation)
    ids = torch.tensor([[0, -1], [2**40, 12], [4, 4]], device=cuda)
    case = on_packed(case.but(expert_ids=ids), FORMATS["nf4"])
    check_forward(case)
    poisoned = case.but(expert_weights=case["expert_weights"].masked_fill((ids < 0) | (ids > 11), torch.nan))
    assert torch.equal(poisoned.forward(), case.forward())


@pytest.mark.parametrize("power", [-60, 6, 7, 8, 40])
def test_mxfp4_scales_of_any_size(cuda, power):
    """Those up to 2 have a decoder of their own."""
    case = experts_case(cuda, tokens=1, hidden=64, inner=1056)
    check_forward(on_packed(case.but(down=case["down"] * 2.0**power), FORMATS["mxfp4"]))


def test_a_scale_that_is_nan_stays_in_its_own_line(cuda):
    case = on_packed(experts_case(cuda, tokens=2, k=1, experts=4, hidden=96, inner=96), FORMATS["mxfp4"])
    case = case.but(expert_ids=torch.tensor([[0], [2]], device=cuda))
    clean = case.forward()
    for stack in case.operator.keywords.values():
        stack.scale[1::2].view(torch.uint8).fill_(255)
    assert torch.equal(case.forward(), clean)


@pytest.mark.parametrize("format", [None, "mxfp4", "nvfp4", "nf4", "fp8_block", "int8", "int4_bf16_scales"])
def test_it_takes_two_kernels(cuda, format):
    case = experts_case(cuda, tokens=8, k=8, experts=128, hidden=128, inner=64)
    case = on_packed(case, FORMATS[format]) if format else case
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        case.forward()
        torch.cuda.synchronize()
    assert sum(event.count for event in trace.key_averages() if "moefuse" in event.key) == 2


@given(data=st.data())
def test_random_sizes(cuda, data):
    widths = st.integers(2, 70).map(lambda strips: 16 * strips)
    sizes = {"tokens": st.integers(1, 8), "k": st.integers(1, 8), "experts": st.integers(1, 12)}
    torch.manual_seed(0)
    check(experts_case(cuda, **data.draw(st.fixed_dictionaries(sizes | {"hidden": widths, "inner": widths}))))
