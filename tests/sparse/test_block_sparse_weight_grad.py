"""block_sparse_weight_grad: several time steps, alpha and beta."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefuse import BlockSparseLayout, block_sparse_weight_grad, reference
from support import FLOAT_TYPES, LAYOUTS, Recorder, normal
from support_compare import assert_close
from support_sparse import BLOCK_SIZES, RAGGED, product_tolerance, random_gate, random_mask, sparse_case, time_steps

LAYOUT = BlockSparseLayout(RAGGED, 16)


def check(xs, grads, layout, gate=None, *, out=None, tolerance=None, function=block_sparse_weight_grad, **options):
    def wide(tensor):
        return None if tensor is None else tensor.to(torch.float64, copy=True)

    want = reference.block_sparse_weight_grad(
        [*map(wide, xs)], [*map(wide, grads)], layout, wide(gate), out=wide(out), **options
    )
    got = function(xs, grads, layout, gate, out=out, **options)
    assert got.dtype == xs[0].dtype if out is None else got is out
    assert_close(got, want, tolerance or product_tolerance(got.dtype))
    return got


@pytest.mark.memcheck
@pytest.mark.parametrize("size", BLOCK_SIZES)
@pytest.mark.parametrize("axis", [-1, 0])
def test_steps_of_different_lengths_add_to_fp32_unrounded(device, axis, size):
    layout = BlockSparseLayout(RAGGED, size)
    steps = time_steps(layout, [70, 0, 1, 130], axis, device=device, dtype=torch.bfloat16)
    out = normal(*layout.w_shape, device=device, dtype=torch.float32)
    check(*steps, layout, random_gate(layout, device), out=out, feature_axis=axis, alpha=-0.1, beta=1.5)


@pytest.mark.parametrize("size", [8, 32, 128])
def test_hundreds_of_steps(device, size):
    layout = BlockSparseLayout([[1, 0], [1, 1]], size)
    steps = time_steps(layout, [3, 9] * 150, device=device, dtype=torch.bfloat16)
    check(*steps, layout, out=normal(*layout.w_shape, device=device, dtype=torch.bfloat16), alpha=0.03, beta=-1.0)


@given(data=st.data())
def test_random_calls(device, data):
    size, dtype = data.draw(st.sampled_from(BLOCK_SIZES)), data.draw(st.sampled_from(FLOAT_TYPES))
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    sides = st.integers(1, 256 // size)
    layout = BlockSparseLayout(random_mask(data.draw(sides), data.draw(sides), 0.5), size, data.draw(st.booleans()))
    axis, counts = data.draw(st.sampled_from([-1, 0])), data.draw(st.lists(st.integers(0, 150), min_size=1, max_size=9))
    storages = st.sampled_from([name for name in LAYOUTS if "expanded" not in name])
    xs, grads = (
        [LAYOUTS[data.draw(storages)](step) for step in steps]
        for steps in time_steps(layout, counts, axis, device=device, dtype=dtype)
    )
    options = {"feature_axis": axis, "alpha": data.draw(st.sampled_from([1.0, -0.3, 0.0]))}
    if out_type := data.draw(st.sampled_from([None, dtype, torch.float32])):
        options["out"] = LAYOUTS[data.draw(storages)](normal(*layout.w_shape, device=device, dtype=out_type))
        options["beta"] = data.draw(st.sampled_from([0.0, 1.0, -2.5]))
    check(xs, grads, layout, random_gate(layout, device) if data.draw(st.booleans()) else None, **options)


def test_one_step_is_what_backward_gives(device):
    case = sparse_case(device)
    got = block_sparse_weight_grad(case["x"], case.grad, case["layout"], case["gate"])
    assert torch.equal(got, case.check(train=["w"])["w"])


def test_with_beta_zero_out_is_not_read(device):
    out = torch.full(LAYOUT.w_shape, torch.nan, device=device)
    check(*time_steps(LAYOUT, [20], device=device, dtype=torch.float16), LAYOUT, random_gate(LAYOUT, device), out=out)


@pytest.mark.parametrize("counts", [[], [0, 0]], ids=str)
def test_without_samples_out_is_only_scaled(device, counts):
    out = normal(*LAYOUT.w_shape, device=device, dtype=torch.float32)
    want = 0.5 * out
    block_sparse_weight_grad(*time_steps(LAYOUT, counts, device=device, dtype=torch.float16), LAYOUT, beta=0.5, out=out)
    assert torch.equal(out, want)


def test_autocast_casts_the_steps_and_not_out(device):
    xs, grads = time_steps(LAYOUT, [20, 7], device=device, dtype=torch.float32)
    narrow = [[step.bfloat16() for step in steps] for steps in (xs, grads)]
    with torch.autocast(device, torch.bfloat16):
        fresh = block_sparse_weight_grad(xs, grads, LAYOUT)
        out = block_sparse_weight_grad(xs, grads, LAYOUT, out=torch.empty(LAYOUT.w_shape, device=device))
    assert torch.equal(fresh, check(*narrow, LAYOUT))
    assert torch.equal(out, check(*narrow, LAYOUT, out=torch.empty_like(out)))


def test_autograd_notices_that_out_was_written(device):
    out = torch.ones(LAYOUT.w_shape, device=device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    check(*time_steps(LAYOUT, [4], device=device, dtype=torch.float32), LAYOUT, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("axis", [-1, 0])
def test_without_out_it_is_differentiable(axis):
    xs, grads = time_steps(LAYOUT, [2, 3], axis, device="cpu", dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (random_gate(LAYOUT, "cpu", torch.float64), *xs, *grads)]

    def total(gate, *steps):
        return block_sparse_weight_grad(steps[:2], steps[2:], LAYOUT, gate, feature_axis=axis, alpha=-0.7)

    assert torch.autograd.gradcheck(total, inputs, fast_mode=True)


def test_opcheck(device):
    steps = time_steps(LAYOUT, [20, 7], device=device, dtype=torch.bfloat16)
    arguments = (*steps, LAYOUT.tables(device), LAYOUT.sizes, random_gate(LAYOUT, device))
    torch.library.opcheck(torch.ops.moefuse.block_sparse_weight_grad.default, arguments, {"alpha": 0.5})
    out = torch.ones(LAYOUT.w_shape, device=device)
    torch.library.opcheck(torch.ops.moefuse.block_sparse_weight_grad_.default, (out, *arguments), {"beta": 2.0})
    with Recorder() as recorder:
        block_sparse_weight_grad(*steps, LAYOUT, out=out)
    ((primitive, args, kwargs),) = recorder.primitives
    torch.library.opcheck(primitive, args, kwargs, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("in_place", [False, True])
def test_one_compilation_serves_every_size(device, in_place):
    torch.compiler.reset()
    compiled = torch.compile(block_sparse_weight_grad, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts, stance in ([20, 7], "default"), ([2, 300], "fail_on_recompile"):
        options = {"out": torch.ones(LAYOUT.w_shape, device=device), "beta": 2.0} if in_place else {}
        steps = time_steps(LAYOUT, counts, device=device, dtype=torch.bfloat16)
        with torch.compiler.set_stance(stance):
            check(*steps, LAYOUT, random_gate(LAYOUT, device), function=compiled, alpha=0.5, **options)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("count", [3, 200])
def test_a_graph_adds_again_at_each_replay(cuda, count, size):
    layout = BlockSparseLayout(RAGGED, size)
    steps = time_steps(layout, [24] * count, device=cuda, dtype=torch.bfloat16)
    out = torch.zeros(layout.w_shape, device=cuda)
    once = check(*steps, layout, out=torch.empty_like(out))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block_sparse_weight_grad(*steps, layout, beta=1.0, out=out)
    graph.replay()
    graph.replay()
    assert_close(out, 2 * once, 1e-6)
