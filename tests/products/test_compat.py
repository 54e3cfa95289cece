"""`compat.gmm` against a loop over the groups."""

import pytest
import torch

from moefuse.compat import gmm
from support_compare import TOLERANCE, assert_close

SIZES, K, N = [33, 0, 130, 1, 20], 40, 56
ROWS = sum(SIZES)


def operands(device, dtype=torch.float32, trans_b=False):
    b_shape = (N, K) if trans_b else (K, N)
    return (torch.randn(*shape, device=device, dtype=dtype) for shape in [(ROWS, K), (len(SIZES), *b_shape)])


def by_loop(a, b, trans_b=False):
    return torch.cat([rows @ (w.T if trans_b else w) for rows, w in zip(a.split(SIZES), b, strict=True)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("sizes_on_host", [False, True])
def test_result_and_gradients(device, dtype, trans_b, sizes_on_host):
    ours = [t.requires_grad_() for t in operands(device, dtype, trans_b)]
    exact = [t.detach().double().requires_grad_() for t in ours]
    sizes = torch.tensor(SIZES) if sizes_on_host else torch.tensor(SIZES, dtype=torch.int32, device=device)
    got, want = gmm(*ours, sizes, trans_b), by_loop(*exact, trans_b)
    grad = torch.randn_like(got)
    got.backward(grad)
    want.backward(grad.double())
    assert got.dtype == dtype
    assert_close(got, want, TOLERANCE[dtype])
    for name, leaf, exact_leaf in zip("ab", ours, exact, strict=True):
        assert_close(leaf.grad, exact_leaf.grad, TOLERANCE[dtype], name)


def test_rows_past_the_last_group_are_zeros(device):
    a, b = operands(device)
    got = gmm(torch.cat([a, torch.full_like(a[:7], torch.nan)]), b, torch.tensor(SIZES))
    assert_close(got[:ROWS], by_loop(a.double(), b.double()), TOLERANCE[torch.float32])
    assert not got[ROWS:].any()


def test_compiles_whole(device):
    torch.compiler.reset()
    a, b = operands(device)
    got = torch.compile(gmm, fullgraph=True, dynamic=True, backend="aot_eager")(a, b, torch.tensor(SIZES))
    assert_close(got, by_loop(a.double(), b.double()), TOLERANCE[torch.float32])


@pytest.mark.parametrize("sizes_device", ["cpu", "cuda"])
def test_host_never_waits(cuda, sizes_device):
    a, b = operands(cuda, torch.bfloat16)
    sizes = torch.tensor(SIZES, device=sizes_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = gmm(a, b, sizes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(got, by_loop(a.double(), b.double()), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"a": torch.zeros(ROWS)}, ValueError, r"a must be \[M, K\]"),
        ({"b": torch.zeros(K, N)}, ValueError, r"b must be \[E, 40, N\]"),
        ({"trans_b": True}, ValueError, r"b must be \[E, N, 40\] with trans_b=True, got \[5, 40, 56\]"),
        ({"batch_sizes": SIZES}, TypeError, "batch_sizes must be a tensor, got list"),
        ({"batch_sizes": torch.ones(5)}, TypeError, "batch_sizes must be int32 or int64"),
        ({"batch_sizes": torch.tensor(SIZES[1:])}, ValueError, r"batch_sizes must be \[5\]"),
        ({"batch_sizes": torch.tensor([9, -2, 0, 0, 0])}, ValueError, "batch_sizes must not be negative, got -2"),
        ({"batch_sizes": torch.tensor(SIZES) + 1}, ValueError, "at most a's 184 rows, got 189"),
    ],
)
def test_wrong_arguments_are_named(device, wrong, error, message):
    a, b = operands(device)
    with pytest.raises(error, match=message):
        gmm(**{"a": a, "b": b, "batch_sizes": torch.tensor(SIZES)} | wrong)
