"""The NZ layout: where each element goes, and the way back."""

import pytest
import torch

from moefuse.layouts import from_nz, to_nz
from support import LAYOUTS
from support_compare import raises_naming

BAND_WIDTHS = {torch.bfloat16: 16, torch.float32: 16, torch.int8: 32, torch.int32: 8}


@pytest.mark.parametrize("dtype", BAND_WIDTHS, ids=str)
@pytest.mark.parametrize("shape", [(35, 70), (2, 3, 16, 64), (1, 1), (0, 5), (5, 0), (0, 4, 4)], ids=str)
def test_every_element_has_its_place(device, dtype, shape):
    t, band = torch.randint(1, 128, shape, device=device).to(dtype), BAND_WIDTHS[dtype]
    *batch, rows, columns = shape
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    want = t.new_zeros(*batch, -(-columns // band), -(-rows // 16), 16, band)
    want[..., c // band, r // 16, r % 16, c % band] = t

    nz = to_nz(t)
    assert nz.is_contiguous() and torch.equal(nz, want)
    assert torch.equal(from_nz(nz, (rows, columns)), t)
    assert torch.equal(from_nz(nz, shape), t)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout):
    t = LAYOUTS[layout](torch.randn(2, 32, 48))
    assert torch.equal(to_nz(t), to_nz(t.contiguous()))


def test_results_are_copies_even_where_the_orders_agree():
    t = torch.ones(16, 16)
    nz = to_nz(t)
    assert len({tensor.data_ptr() for tensor in (t, nz, from_nz(nz, t.shape))}) == 3


def test_wrong_arguments_are_named():
    nz = to_nz(torch.ones(2, 20, 20))
    with raises_naming("t", "int64"):
        to_nz(torch.ones(4, 4).long())
    with raises_naming("t", "7"):
        to_nz(torch.ones(7))
    with raises_naming("t", "32", "int8"):
        from_nz(nz.to(torch.int8), (20, 20))
    for shape in [(33, 20), (20, -1), (3, 20, 20), (20,)]:
        with raises_naming("shape"):
            from_nz(nz, shape)
