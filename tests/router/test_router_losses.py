"""`balance_loss` and `z_loss`."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from support import FLOAT_TYPES, LAYOUTS, random_calls
from support_compare import assert_identical, raises_naming
from support_router import loss_case

both = pytest.mark.parametrize("name", ["balance_loss", "z_loss"])


@pytest.mark.memcheck
@both
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("tokens", "experts"), [(3000, 8), (70, 60), (300, 128), (33, 513), (9, 4096)])
def test_loss_and_gradient(device, name, dtype, tokens, experts):
    for masked in False, True:
        assert loss_case(device, name, dtype, tokens, experts, masked=masked).check()["result"].dtype == torch.float32


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_balance_of_sigmoid_scores(device, dtype):
    case = loss_case(device, "balance_loss", dtype).but(score="sigmoid")
    want = case.check()
    case["logits"][~case["mask"]] = torch.nan
    assert_identical(case.run(), want)


def test_the_losses_of_an_indifferent_router(device):
    logits, ids = torch.zeros(2, 6, 8, device=device), torch.arange(24, device=device).view(2, 6, 2) % 8
    assert moefuse.balance_loss(logits, ids).item() == pytest.approx(1)
    assert moefuse.z_loss(logits).item() == pytest.approx(math.log(8) ** 2)


@both
def test_masked_tokens_may_hold_anything(device, name):
    case = loss_case(device, name)
    want = case.run()
    case["logits"][~case["mask"]] = torch.nan
    assert_identical(case.run(), want)
    assert_identical(case.map(torch.Tensor.long, "mask").run(), want)


@both
def test_without_tokens_the_loss_is_zero(device, name):
    for case in loss_case(device, name, tokens=0), loss_case(device, name).map(torch.zeros_like, "mask"):
        assert not any(tensor.any() for tensor in case.run().values())


@both
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "expanded" not in name])
def test_any_strides(device, name, layout):
    case = loss_case(device, name)
    assert_identical(case.map(LAYOUTS[layout], *case.tensors).run(), case.run())


@both
@given(data=st.data())
def test_random_calls(device, name, data):
    options = {"tokens": st.integers(8, 600), "experts": st.integers(4, 700), "k": st.integers(1, 9)}
    data.draw(random_calls(partial(loss_case, device, name), masked=st.booleans(), **options)).check()


@both
def test_gradcheck(name):
    case = loss_case("cpu", name, torch.float64, tokens=6, experts=5).training()
    assert torch.autograd.gradcheck(lambda logits: case.but(logits=logits).forward(), case["logits"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"logits": torch.ones(5, 8).int()}, ["logits", "int32"]),
        ({"ids": torch.ones(5, 2)}, ["ids", "float32"]),
        ({"ids": torch.ones(4, 2).int()}, ["ids", "5", "4"]),
        ({"ids": torch.tensor(1)}, ["ids"]),
        ({"mask": torch.ones(5)}, ["mask", "float32"]),
        ({"mask": torch.ones(5, 1).bool()}, ["mask", "5", "1"]),
    ],
)
def test_wrong_arguments_are_named(arguments, words):
    with raises_naming(*words):
        moefuse.balance_loss(**{"logits": torch.ones(5, 8), "ids": torch.ones(5, 2).int()} | arguments)
