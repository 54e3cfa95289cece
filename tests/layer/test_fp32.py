"""fp32 on the tensor cores: as accurate as fp32, unless PyTorch is told that TF32 will do."""

import pytest
import torch

import moefuse
from support import experts_case
from support_compare import assert_close


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def error_of(case, operator=None):
    got, want = case.run(operator), case.exact()
    return max(((got[name] - want[name]).norm() / want[name].norm()).item() for name in got)


def deep_case(device):
    return experts_case(device, torch.float32, sizes=[3000, 0, 70], hidden=4096, inner=136)


def test_long_sums_keep_fp32s_accuracy(cuda):
    assert error_of(deep_case(cuda)) < 3e-6


@pytest.mark.parametrize("compiled", [False, True])
def test_tf32_follows_pytorchs_setting(cuda, tf32, compiled):
    operator = torch.compile(moefuse.moe_experts, fullgraph=True, backend="aot_eager") if compiled else None
    assert 1e-4 < error_of(deep_case(cuda), operator) < 2e-3


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_values_that_are_not_finite_come_through_as_they_would_in_fp32(device, value):
    a, b = torch.randn(40, 64, device=device), torch.randn(1, 64, 32, device=device)
    a[3, 5] = b[0, 9, 7] = value
    got, want = moefuse.grouped_mm(a, b, offs=torch.tensor([40], device=device, dtype=torch.int32)), a @ b[0]
    for kind in torch.isnan, torch.isposinf, torch.isneginf:
        assert torch.equal(kind(got), kind(want))
    assert_close(got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0).double(), 1e-5)
