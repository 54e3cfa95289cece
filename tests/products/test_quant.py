"""`moefuse.quant`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefuse import quant
from support import FLOAT_TYPES, LAYOUTS, normal
from support_compare import raises_naming


def test_int4_has_its_first_column_in_the_lowest_bits(device):
    q = torch.tensor([[1, -1, 7, -8, 0, 2, -3, -4]], dtype=torch.int8, device=device)
    assert quant.pack_int4(q).item() & 0xFFFFFFFF == 0xCD2087F1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_int4_round_trips(device, layout):
    q = LAYOUTS[layout](torch.randint(-8, 8, (3, 5, 24), dtype=torch.int8, device=device))
    w = quant.pack_int4(q)
    assert torch.equal(quant.unpack_int4(w), q)
    assert torch.equal(quant.unpack_int4(w[:, 1:, 1:]), q[:, 1:, 8:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group_size", [None, 32])
def test_weights_are_within_half_a_step(device, bits, group_size):
    w = normal(3, 96, 16, device=device, dtype=torch.bfloat16)
    w[1, :, 2] = 0
    q, scale = quant.quantize_weight(w, bits, group_size)
    assert scale.shape == ((3, 3, 16) if group_size else (3, 16))
    q, step = quant.unpack_int4(q) if bits == 4 else q, scale.view(3, -1, 16).repeat_interleave(group_size or 96, 1)
    assert ((q * step - w).abs() <= 0.5001 * step).all()
    assert (q[0].abs().amax(0) == 2 ** (bits - 1) - 1).all()


def check_rounding(x):
    q, scale = quant.quantize_per_token(x)
    want = x.cpu().float().abs().amax(1) / 127
    assert torch.equal(scale.cpu(), want)
    assert torch.equal(q.cpu(), (x.cpu() / want[:, None]).nan_to_num().round().to(torch.int8))


def check_stats(x):
    size = x.cpu().double().abs()
    shares = [100 * mask.double().mean() for mask in (size >= 2, (size > 0) & (size < 0.125))]
    want = [float(each) for each in (size.mean(), size.std(correction=0), size.max(), *shares)]
    assert [float(each) for each in quant.stats(x, 2.0, 0.125)] == pytest.approx(want, 1e-6)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("width", [1, 37, 2056])
def test_tokens_are_rounded_to_their_own_scales(device, dtype, width):
    x = normal(9, width, device=device, dtype=dtype) * torch.logspace(-2, 2, 9, device=device, dtype=dtype)[:, None]
    x[0] = 0
    check_rounding(x)


@given(st.sampled_from(FLOAT_TYPES), st.integers(4, 40), st.integers(4, 2100), st.sampled_from(list(LAYOUTS)))
def test_random_tensors(device, dtype, rows, width, layout):
    x = LAYOUTS[layout](normal(rows, width, device=device, dtype=dtype))
    check_rounding(x)
    check_stats(x)


def test_what_is_not_finite_shows_in_the_scale(device):
    x = torch.ones(3, 32, device=device)
    x[0, 5], x[1, 7] = torch.nan, -torch.inf
    for scale in quant.quantize_per_token(x)[1], quant.quantize_weight(x.T[None])[1][0]:
        assert scale.isfinite().tolist() == [False, False, True]
    assert quant.stats(x, 1, 0).max_val.isnan()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("count", [5, 2_500_003])
def test_stats(device, dtype, count):
    x = normal(count, device=device, dtype=dtype)
    x[:3] = torch.tensor([0.0, -2.0, 0.125])
    check_stats(x)


def test_empty_tensors(device):
    assert not any(quant.stats(torch.empty(0, device=device), 1, 1))
    for shape in (0, 8), (3, 0):
        q, scale = quant.quantize_per_token(torch.empty(shape, device=device))
        assert (q.shape, scale.tolist()) == (shape, [0] * shape[0])
    for shape in (0, 8, 8), (2, 0, 8), (2, 8, 0):
        w, _ = quant.quantize_weight(torch.empty(shape, device=device), 4)
        assert quant.unpack_int4(w).shape == shape
        assert quant.prepack(w).numel() == 0


def test_the_fake_kernels(device):
    x = torch.randn(5, 16, device=device)
    torch.library.opcheck(torch.ops.moefuse._quantize_per_token.default, (x,))
    torch.library.opcheck(torch.ops.moefuse._measure.default, (x, 1.0, 0.1, 4))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("q", lambda: quant.pack_int4(torch.full((8,), 8, dtype=torch.int8))),
        ("q", lambda: quant.pack_int4(torch.zeros(12, dtype=torch.int8))),
        ("w", lambda: quant.unpack_int4(torch.zeros(8, dtype=torch.int8))),
        ("w", lambda: quant.prepack(torch.zeros(1, 8, 8))),
        ("w", lambda: quant.quantize_weight(torch.zeros(8, 8))),
        ("bits", lambda: quant.quantize_weight(torch.zeros(1, 8, 8), 2)),
        ("bits", lambda: quant.quantize_weight(torch.zeros(1, 8, 12), 4)),
        ("group_size", lambda: quant.quantize_weight(torch.zeros(1, 96, 8), 8, 64)),
        ("group_size", lambda: quant.quantize_weight(torch.zeros(1, 96, 8), 8, 16)),
        ("x", lambda: quant.quantize_per_token(torch.zeros(8))),
        ("x", lambda: quant.stats(torch.zeros(8, dtype=torch.int8), 1, 1)),
    ],
)
def test_a_wrong_argument_is_named(name, call):
    with raises_naming(name):
        call()
