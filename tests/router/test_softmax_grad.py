"""`softmax_grad` and `softmax_grad_front`: every length of row, padding, the NZ layout, and wrong arguments."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse.layouts import to_nz
from support import FLOAT_TYPES, LAYOUTS, random_calls
from support_compare import assert_close, assert_identical, raises_naming
from support_router import softmax_case

both = pytest.mark.parametrize("name", ["softmax_grad", "softmax_grad_front"])


@pytest.mark.memcheck
@both
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(300, 2), (131, 8), (2, 65, 64), (37, 100), (9, 520), (5, 1001), (3, 4096), (3, 40_000), (2, 70_001), (77,)],
    ids=str,
)
def test_any_width(device, name, dtype, shape):
    softmax_case(device, name, dtype, shape).check()


@both
@pytest.mark.parametrize("shape", [(1, 3_000_000), (3, 1_000_003), (300, 40_008)], ids=str)
def test_rows_beyond_the_registers_and_beyond_one_cta(cuda, name, shape):
    softmax_case(cuda, name, torch.bfloat16, shape).check()
    softmax_case(cuda, name, torch.float32, shape).check()


@both
@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (2, 0, 3), (0,)], ids=str)
def test_empty_inputs(device, name, shape):
    softmax_case(device, name, shape=shape).check()


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, name, layout):
    case = softmax_case(device, name, shape=(3, 5, 24)).map(LAYOUTS[layout])
    assert_identical(case.run(), case.map(torch.Tensor.contiguous).run())


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_broadcast_fills_32_bytes(device, dtype):
    case = softmax_case(device, "softmax_grad_front", dtype, broadcast=True)
    got, single = case.run(), case.but(case.grad.float().sum(-1, keepdim=True), broadcast=False).run()
    assert torch.equal(got["result"], single["result"].expand(-1, 32 // dtype.itemsize))
    assert_close(got["y"], single["y"], 2 * case.tolerance)


def test_the_front_is_not_rounded_before_it_is_subtracted(device):
    grad, y = torch.tensor([[256.0, 258.0], [0.5, 0.5]], device=device, dtype=torch.bfloat16)
    assert moefuse.softmax_grad(grad, y).tolist() == [-0.5, 0.5]  # bf16 has no 257


@given(st.data(), st.sampled_from(FLOAT_TYPES), st.booleans(), st.integers(1, 3), st.integers(1, 150))
def test_padding_may_hold_anything(device, data, dtype, nz, tiles, bands):
    height, width = 16 * tiles, 16 * bands if nz else bands
    rows, columns = data.draw(st.integers(0, height)), data.draw(st.integers(0, width))
    case = softmax_case(device, "softmax_grad_front", dtype, (2, height, width))
    case["grad_"][:, rows:], case["y"][..., columns:] = torch.nan, torch.inf
    case = case.but(valid_shape=(rows, columns))
    (case.map(to_nz, "grad_", "y").but(layout="nz") if nz else case).check(floor=1.0)


@both
@given(data=st.data())
def test_random_calls(device, name, data):
    shapes = st.tuples(st.integers(1, 3), st.integers(8, 20), st.integers(8, 70) | st.integers(8, 3000))
    data.draw(random_calls(partial(softmax_case, device, name), shape=shapes)).check()


@pytest.mark.memcheck
def test_nz_gives_the_sums_of_the_plain_matrix(device):
    case = softmax_case(device, "softmax_grad_front", torch.float32, (32, 20_000))
    assert_close(case.map(to_nz, "grad_", "y").but(layout="nz").forward(), case.forward(), 1e-5)


@both
def test_first_and_second_derivatives(name):
    inputs = tuple(torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(getattr(moefuse, name), inputs)
    assert torch.autograd.gradgradcheck(getattr(moefuse, name), inputs)


@both
def test_wrong_inputs_are_named(device, name):
    function, ones = getattr(moefuse, name), torch.ones(4, 6, device=device)
    for words, grad, y in [
        (["y", "6", "5"], ones, ones[:, :5]),
        (["y", "float32", "float16"], ones, ones.half()),
        (["grad", "int32"], ones.int(), ones.int()),
        (["grad"], ones.sum(), ones.sum()),
        (["y", "list"], ones, [1.0]),
    ]:
        with raises_naming(*words):
            function(grad, y)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "zn"}, ["layout", "zn"]),
        ({"layout": "nz"}, ["grad", "16"]),
        ({"valid_shape": (5, 6)}, ["valid_shape", "4", "5"]),
        ({"valid_shape": (4, -1)}, ["valid_shape"]),
        ({"valid_shape": (4,)}, ["valid_shape"]),
    ],
    ids=str,
)
def test_wrong_options_are_named(device, options, words):
    with raises_naming(*words):
        moefuse.softmax_grad_front(*torch.ones(2, 4, 6, device=device), **options)
