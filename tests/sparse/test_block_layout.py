"""BlockSparseLayout: the planner's order, conversions, pruning and normalisation."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from moefuse import BlockSparseLayout
from support_compare import assert_close, assert_identical, raises_naming
from support_sparse import RAGGED, random_gate, random_mask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")


def morton(place):
    c, k = (f"{coordinate:016b}" for coordinate in place)
    return "".join(high + low for high, low in zip(k, c, strict=True))


@given(rows=st.integers(0, 70), columns=st.integers(0, 70), seed=st.integers(0, 99))
def test_the_order_of_the_blocks(rows, columns, seed):
    torch.manual_seed(seed)
    mask = random_mask(rows, columns, 0.2)
    places, layout = mask.nonzero().tolist(), BlockSparseLayout(mask, 8)
    assert layout.coords.tolist() == sorted(places, key=morton)
    assert BlockSparseLayout(mask, 8, z_order=False).coords.tolist() == sorted(places, key=lambda place: place[::-1])
    assert torch.equal(layout.mask, mask)
    assert BlockSparseLayout.from_bsr(layout.to_bsr(torch.zeros(layout.w_shape)))[0] == layout


MASKS = {
    "list": lambda mask: mask.tolist(),
    "numpy by columns": lambda mask: np.asfortranarray(mask.numpy()),
    "numpy backwards": lambda mask: mask.flip(0).numpy()[::-1],
    "negative floats": lambda mask: -0.25 * mask.numpy(),
    "multiples of 256": lambda mask: 256 * mask,
    "bfloat16 parameter": lambda mask: torch.nn.Parameter(mask.bfloat16()),
    "sparse": lambda mask: mask.to_sparse(),
}


@pytest.mark.parametrize("convert", MASKS.values(), ids=MASKS)
def test_any_kind_of_mask(convert):
    assert torch.equal(BlockSparseLayout(convert(RAGGED), 16).mask, RAGGED.bool())


def test_a_layout_never_changes(device):
    mask, coords = RAGGED.to(device, copy=True), BlockSparseLayout(RAGGED, 8).coords.numpy()
    layouts = BlockSparseLayout(mask, 8), BlockSparseLayout.from_coords(coords, (32, 40), 8)
    mask.zero_()
    coords.fill(0)
    for layout in layouts:
        layout.coords.zero_()
        assert torch.equal(layout.mask, RAGGED.bool())


def test_equality_copies_and_pickles():
    layout = BlockSparseLayout(RAGGED, 8)
    assert len({layout, BlockSparseLayout(RAGGED, 8), copy.deepcopy(layout), pickle.loads(pickle.dumps(layout))}) == 1
    wider = BlockSparseLayout(F.pad(RAGGED, (0, 1)), 8)
    assert len({layout, BlockSparseLayout(RAGGED, 16), BlockSparseLayout(RAGGED, 8, z_order=False), wider}) == 4


@pytest.mark.parametrize("mask", [RAGGED, torch.zeros(2, 3)], ids=["ragged", "empty"])
def test_conversions(device, mask):
    layout = BlockSparseLayout(mask, 8)
    w = torch.randn(layout.w_shape, device=device)
    want = w.new_zeros(layout.shape)
    for block, (c, k) in zip(w, layout.coords.tolist(), strict=True):
        want[8 * c : 8 * c + 8, 8 * k : 8 * k + 8] = block
    assert torch.equal(layout.to_dense(w), want)
    assert torch.equal(layout.from_dense(want.T.contiguous().T), w)

    ours, theirs = layout.to_bsr(w), want.to_sparse_bsr((8, 8))
    for part in "crow_indices", "col_indices", "values":
        assert torch.equal(getattr(ours, part)(), getattr(theirs, part)())
    again, blocks = BlockSparseLayout.from_bsr(theirs)
    assert again == layout and torch.equal(blocks, w)


@pytest.mark.parametrize("grid", [(3, 3), (2, 5), (5, 2), (0, 2)], ids=str)
def test_identity_init(grid):
    layout = BlockSparseLayout(torch.ones(grid), 8)
    want = [[float(c % grid[1] == k % grid[0]) for k in range(grid[1])] for c in range(grid[0])]
    assert torch.equal(layout.to_dense(layout.identity_init(0.5)), torch.tensor(want).view(grid).kron(torch.eye(8) / 2))


def test_prune_drops_closed_blocks_and_folds_the_other_gates(device):
    layout = BlockSparseLayout(RAGGED, 8)
    w, gate = torch.randn(layout.w_shape, device=device).half(), random_gate(layout, device)
    smaller, kept = layout.prune(w.masked_fill(gate[:, None, None] == 0, torch.nan), gate)
    assert smaller.blocks == gate.count_nonzero() < layout.blocks
    assert torch.equal(smaller.to_dense(kept), layout.to_dense(gate[:, None, None] * w).half())
    assert layout.prune(w, 0 * gate)[1].shape == (0, 8, 8)


def test_l2_normalize_and_its_gradients(device):
    layout = BlockSparseLayout(RAGGED, 8)
    w, gain = (torch.randn(shape, device=device, requires_grad=True) for shape in (layout.w_shape, 40))
    got = layout.l2_normalize(w, gain)
    want = layout.from_dense(F.normalize(layout.to_dense(w.double()), dim=0) * gain)
    grad = torch.randn_like(got)
    for ours, exact in zip(*([out, *torch.autograd.grad(out, (w, gain), grad)] for out in (got, want)), strict=True):
        assert_close(ours, exact, 1e-5)
    assert not layout.l2_normalize(torch.zeros_like(w)).any()
    large = layout.l2_normalize(1000 * w.half())  # Its squares are past fp16's range.
    assert_close(large, layout.l2_normalize(w), 1e-3)


def skewed_layout(width):
    """The first block column is full, and the others have one block."""
    coords = [(row, 0) for row in range(width)] + [(row, row) for row in range(1, width)]
    return BlockSparseLayout.from_coords(coords, (8 * width, 8 * width), 8)


def normalized_with_gradient(layout, w):
    result = layout.l2_normalize(w)
    return {"result": result.detach(), "w": torch.autograd.grad(result, w, w.detach().flip(1))[0]}


def test_a_skewed_layout_is_normalised_exactly_and_with_the_same_bits(device):
    layout = skewed_layout(3000)
    w = torch.randn(layout.w_shape, device=device, requires_grad=True)
    got, exact = normalized_with_gradient(layout, w), w.detach().double().requires_grad_()
    columns = layout.coords[:, 1].to(device)
    norms = exact.new_zeros(3000, 8).index_add(0, columns, exact.square().sum(1)).sqrt()
    want = exact / norms[columns, None]
    assert_close(got["result"], want, 1e-6)
    assert_close(got["w"], torch.autograd.grad(want, exact, exact.detach().flip(1))[0], 1e-6)
    for _ in range(3):
        assert_identical(normalized_with_gradient(layout, w), got)


def test_normalising_a_skewed_layout_makes_nothing_larger_than_the_weight():
    layout = skewed_layout(500)
    w = torch.randn(layout.w_shape, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        normalized_with_gradient(layout, w)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == w.nbytes


def test_gates_that_do_not_fold_into_fp16_are_refused(device):
    layout = BlockSparseLayout(RAGGED, 8)
    w, gate = torch.full(layout.w_shape, 300.0, device=device).half(), torch.full((8,), 300.0, device=device)
    with raises_naming("gate", "float16"):
        layout.prune(w, gate)


def bsr_of(starts, columns, block=(8, 8)):
    values = torch.ones(len(columns), *block)
    return torch.sparse_bsr_tensor(starts, columns, values, (16, 16), check_invariants=False)


def from_coords(coords, shape=(16, 16)):
    return BlockSparseLayout.from_coords(coords, shape, 8)


ONE, SMALL = torch.ones(1, 1, dtype=torch.int8), BlockSparseLayout([[1, 1]], 8)
FAULTS = {
    "block size 24": (lambda: BlockSparseLayout(RAGGED, 24), ["block_size", "24"]),
    "block size 8.0": (lambda: BlockSparseLayout(RAGGED, 8.0), ["block_size"]),
    "a vector": (lambda: BlockSparseLayout([1, 0], 8), ["mask", "shape"]),
    "no mask": (lambda: BlockSparseLayout(None, 8), ["mask", "shape"]),
    "uneven rows": (lambda: BlockSparseLayout([[1, 0], [1]], 8), ["mask", "rectangular"]),
    "words": (lambda: BlockSparseLayout([["a"]], 8), ["mask", "numbers"]),
    "NaN": (lambda: BlockSparseLayout([[torch.nan]], 8), ["mask", "NaN"]),
    "meta": (lambda: BlockSparseLayout(RAGGED.to("meta"), 8), ["mask", "meta"]),
    "terabytes of torch": (lambda: BlockSparseLayout(ONE.expand(2**21, 2**21), 8), ["mask", "limit"]),
    "terabytes of NumPy": (lambda: BlockSparseLayout(np.broadcast_to(1, (2**21, 2**21)), 8), ["mask", "limit"]),
    "too wide": (lambda: BlockSparseLayout(ONE.expand(1, 2**21 + 1), 8), ["mask", "features", "limit"]),
    "too many coords": (lambda: from_coords(ONE.expand(2**40, 2), (2**24, 2**24)), ["coords", "limit"]),
    "float coords": (lambda: from_coords([[0.0, 1.0]]), ["coords", "integers"]),
    "coords outside": (lambda: from_coords([[0, 2]]), ["coords", "within"]),
    "coords that wrap": (lambda: from_coords([[0, 2**32]]), ["coords", "within"]),
    "negative coords": (lambda: from_coords([[-1, 0]]), ["coords", "within"]),
    "equal coords": (lambda: from_coords([[1, 0], [1, 0]]), ["coords", "twice"]),
    "half a block": (lambda: from_coords([[0, 0]], (16, 12)), ["shape", "12"]),
    "a vast shape": (lambda: from_coords([[0, 0]], (16, 2**80)), ["shape", "limit"]),
    "one size": (lambda: from_coords([[0, 0]], 16), ["shape", "two"]),
    "dense for BSR": (lambda: BlockSparseLayout.from_bsr(torch.ones(8, 8)), ["bsr", "strided"]),
    "oblong blocks": (lambda: BlockSparseLayout.from_bsr(bsr_of([0, 1, 1], [0], (8, 16))), ["bsr", "square"]),
    "falling rows": (lambda: BlockSparseLayout.from_bsr(bsr_of([0, 2, 1], [0])), ["bsr", "crow_indices"]),
    "columns outside": (lambda: BlockSparseLayout.from_bsr(bsr_of([0, 1, 1], [2])), ["bsr", "within"]),
    "short w": (lambda: SMALL.to_dense(torch.ones(1, 8, 8)), ["w", "shape"]),
    "transposed dense": (lambda: SMALL.from_dense(torch.ones(16, 8)), ["dense", "shape"]),
    "short gate": (lambda: SMALL.prune(torch.ones(2, 8, 8), torch.ones(1)), ["gate", "shape"]),
    "short gain": (lambda: SMALL.l2_normalize(torch.ones(2, 8, 8), torch.ones(8)), ["gain", "shape"]),
}


@pytest.mark.parametrize(("call", "words"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_argument_is_named(call, words):
    with raises_naming(*words):
        call()
