"""`max_rows`, with which skipped slots take no memory."""

from functools import partial

import pytest
import torch

import moefuse
from support import FLOAT_TYPES, experts_case, on_packed, with_up_apart
from support_compare import assert_identical, raises_naming
from support_fp8 import in_fp8
from support_packed import DECODERS, FORMATS

RANKS = {"gate_up": 8, "down": 40}
# Each has the kernels to force, and what it does to a case.
FORMS = {
    "plain": ({}, lambda case: case),
    "up_apart": ({}, with_up_apart),
    "scaled_inputs": ({}, lambda case: case.but(scale_inputs=True)),
    "portable": ({"portable": True}, lambda case: case),
    "torch_products": ({"torch_products": 1}, lambda case: case),
    "fp8": ({"fp8_wgrad": 1}, in_fp8),
    **{
        f"mxfp4_{name}": ({"decoder": number}, partial(on_packed, quantize=FORMATS["mxfp4"]))
        for name, number in DECODERS.items()
    },
}


def mostly_skipped(device, dtype=torch.bfloat16, **options):
    """A case, and the number of its slots that are not skipped."""
    case = experts_case(device, dtype, k=5, hidden=64, inner=32, **options)
    ids = case["expert_ids"]
    ids[torch.rand(ids.shape) < 0.75] = -1
    return case, int((ids >= 0).sum())


@pytest.mark.memcheck
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"extras": True, "ranks": RANKS}], ids=["bare", "extras"])
def test_a_bound_changes_no_bit(device, choose, form, options):
    kernels, vary = FORMS[form]
    choose(**kernels)
    case, used = mostly_skipped(device, **options)
    case = vary(case)
    want = case.run()
    for bound in used, used + 131, 2**40:
        assert_identical(case.but(max_rows=bound).run(), want)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_type(device, dtype):
    case, used = mostly_skipped(device, dtype, extras=True)
    case.check(partial(case.operator, max_rows=used))
    case["expert_ids"].fill_(-1)
    case.check(partial(case.operator, max_rows=0))


@pytest.mark.memcheck
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bound", [0, 100])
def test_too_many_slots_never_pass_unseen(device, choose, form, bound):
    kernels, vary = FORMS[form]
    choose(**kernels)
    case = vary(mostly_skipped(device)[0]).but(max_rows=bound)
    if device == "cpu":
        with raises_naming("max_rows"):
            case.run()
        return
    outcome, routed = case.run(), (case["expert_ids"] >= 0).any(1)
    assert outcome["result"][routed].isnan().all() and outcome["x"][routed].isnan().all()


def test_a_negative_bound_is_refused(device):
    with raises_naming("max_rows", "at least 0"):
        experts_case(device, max_rows=-1).forward()


def test_backward_keeps_so_many_rows(device):
    case, used = mostly_skipped(device)
    out = case.but(max_rows=used).training().forward()
    assert out.grad_fn.saved_tensors[0].shape == (used, 64)


def test_one_compiled_graph_serves_every_bound(device):
    torch.compiler.reset()
    case, used = mostly_skipped(device)
    compiled = torch.compile(moefuse.moe_experts, backend="aot_eager", fullgraph=True, dynamic=True)
    want = case.run()
    assert_identical(case.but(max_rows=used).run(compiled), want)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(case.but(max_rows=used + 7).run(compiled), want)
