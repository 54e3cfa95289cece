"""What `grouped_mm` computes in each of its forms, forward and backward, against the reference in fp64."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from support import (
    FLOAT_TYPES,
    FORMS,
    HALF_TYPES,
    LAYOUTS,
    Recorder,
    grouped_case,
    random_cases,
    reordered,
    saved_bytes,
)
from support_compare import TOLERANCE, assert_close, assert_identical

RAGGED_AXES = {
    "ragged_m": {"mat_a": 0, "grad": 0, "result": 0},
    "ragged_k": {"mat_a": 1, "mat_b": 0},
    "ragged_n": {"mat_b": 1, "grad": 1, "result": 1},
}
every_form = pytest.mark.parametrize("form", FORMS)
ragged_forms = pytest.mark.parametrize("form", RAGGED_AXES)
both_kernels = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@every_form
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("swapped", [["grad"], ["mat_a"], ["mat_b"], ["mat_a", "mat_b"]], ids="+".join)
def test_storage_orders(device, swapped, dtype, form):
    case = grouped_case(device, form, dtype).map(reordered, *swapped)
    outcome = case.check()
    assert outcome["result"].dtype == dtype
    for name in ("mat_a", "mat_b"):
        assert outcome[name].stride() == case[name].stride(), f"gradient of {name}"


@every_form
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout, form):
    grouped_case(device, form, bias=True).map(LAYOUTS[layout]).check()


@every_form
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_fp32_result_is_never_rounded_to_the_operands_type(device, dtype, form):
    case = grouped_case(device, form, dtype, bias=True).but(out_dtype=torch.float32)
    result = case.check()["result"]
    assert result.dtype == torch.float32
    assert_close(result, case.exact()["result"], TOLERANCE[torch.float32])


@every_form
def test_the_reference_agrees_with_pytorchs_grouped_mm(form):
    torch.manual_seed(0)
    case = grouped_case("cpu", form, torch.float32, sizes=[8, 16, 40], spare=0)
    assert_close(case.forward(case.reference), case.forward(F.grouped_mm), case.tolerance)


@ragged_forms
def test_int64_offsets(device, form):
    case = grouped_case(device, form, bias=True)
    assert_identical(case.map(torch.Tensor.long, "offs").run(), case.run())


@every_form
@both_kernels
@pytest.mark.parametrize(
    "empty",
    [
        {"m": 0},
        {"k": 0},
        {"n": 0},
        {"sizes": [], "spare": 8},
        {"sizes": [0, 0], "spare": 0},
        {"sizes": [0, 0], "spare": 200},
    ],
    ids=["m", "k", "n", "groups", "ragged_axis", "every_group"],
)
def test_empty_axes(device, empty, dtype, form):
    grouped_case(device, form, dtype, bias=True, **empty).check()


@every_form
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 72, 8), (5, 3, 16), (40, 72, 1), (67, 131, 129), (36, 68, 132)]
)
def test_odd_widths(device, m, k, n, form):
    grouped_case(device, form, spare=2, m=m, k=k, n=n, bias=True).check()


@ragged_forms
def test_most_groups(device, form):
    sizes = (torch.randint(4, (4096,)) * (torch.arange(4096) % 200 < 100)).tolist()
    case = grouped_case(device, form, sizes=sizes, m=8, k=8, n=8)
    assert_close(
        case.forward(), case.map(torch.Tensor.cpu).but(out_dtype=torch.float64).forward(case.reference), case.tolerance
    )


@ragged_forms
@both_kernels
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, reordered], ids=["row_major", "column_major"])
def test_what_no_group_uses_may_hold_nan(device, layout, dtype, form):
    case = grouped_case(device, form, dtype, sizes=[0, 13, 0, 150, 0], spare=141, bias=True).map(layout)
    for name in ("mat_a", "mat_b", "grad"):
        if name in RAGGED_AXES[form]:
            case[name].narrow(RAGGED_AXES[form][name], 163, 141).fill_(torch.nan)
        elif form != "ragged_k":  # There, an empty group's gradient still reaches its bias.
            case[name][::2] = torch.nan
    case.check()


@ragged_forms
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, reordered], ids=["row_major", "column_major"])
def test_nan_stays_in_its_group(device, layout, form):
    case = grouped_case(device, form, sizes=[13, 70, 29], spare=0).map(layout)

    def second_group(tensor, name):
        return tensor.narrow(RAGGED_AXES[form][name], 13, 70) if name in RAGGED_AXES[form] else tensor[1]

    clean = case.run()
    for name in ("mat_a", "mat_b", "grad"):
        second_group(case[name], name).fill_(torch.nan)
    spoiled = case.run()
    for name in clean:
        assert second_group(spoiled[name], name).isnan().all(), name
        second_group(spoiled[name], name).copy_(second_group(clean[name], name))
    assert_identical(spoiled, clean)


@every_form
@pytest.mark.parametrize("train", ["mat_a", "mat_b"])
def test_only_the_gradient_asked_for_is_computed(device, train, form):
    case = grouped_case(device, form, m=48)  # So that the operands differ in size.
    case.check(train=[train])
    result = case.training(train).forward()
    with Recorder() as recorder:
        result.backward(case.grad)
    assert {name for name in ("mat_a", "mat_b") if case[name].numel() in recorder.sizes} == {train}


@pytest.mark.parametrize("form", ["ragged_m", "ragged_k", "batched"])
def test_gradient_of_the_bias_alone(device, form):
    grouped_case(device, form, bias=True).check(train=["bias"])


@every_form
def test_gradcheck_to_second_order(form):
    torch.manual_seed(0)
    case = grouped_case("cpu", form, torch.float64, sizes=[2, 0, 3], spare=1, m=2, k=3, n=2, bias=True).training()
    names = case.differentiable

    def product(*tensors):
        return case.but(**dict(zip(names, tensors, strict=True))).forward()

    assert torch.autograd.gradcheck(product, [case[name] for name in names])
    assert torch.autograd.gradgradcheck(product, [case[name] for name in names])


@every_form
def test_second_derivatives(device, form):
    def gradient_of_half_the_square(operator):
        def gradient(**arguments):
            result = operator(**arguments)
            return torch.autograd.grad(result, arguments["mat_a"], result, create_graph=True)[0]

        return gradient

    case = grouped_case(device, form, bias=True)
    case = case.but(grad=torch.randn(case["mat_a"].shape).to(case["mat_a"]))
    case = dataclasses.replace(case, reference=gradient_of_half_the_square(case.reference))
    case.check(gradient_of_half_the_square(case.operator), tolerance=TOLERANCE[torch.bfloat16])


@every_form
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_autocast(device, dtype, form):
    case = grouped_case(device, form, torch.float32, bias=True).map(lambda tensor: tensor.to(dtype), "mat_a", "grad")
    product = torch.autocast(device, dtype)(case.operator)
    assert case.check(product, tolerance=TOLERANCE[dtype])["result"].dtype == dtype
    assert case.but(out_dtype=torch.float32).forward(product).dtype == torch.float32


@every_form
def test_backward_keeps_nothing_but_the_operands(device, form):
    assert saved_bytes(grouped_case(device, form, bias=True).map(LAYOUTS["odd_offset"], "mat_a", "mat_b")) == 0


@given(data=st.data())
def test_random_calls(device, data):
    options = {"form": st.sampled_from(FORMS), "spare": st.integers(0, 140), "bias": st.booleans()}
    data.draw(random_cases(partial(grouped_case, device), ["m", "k", "n"], **options)).check(floor=1.0)
