"""The wgmma kernels for blocks of 64 and 128. Forcing a tile width sends even the smallest batch to them."""

import pytest
import torch

import moefuse
from support import HALF_TYPES, LAYOUTS, has_hopper_kernels
from support_compare import TOLERANCE, assert_close, assert_identical
from support_sparse import random_gate, random_mask, sparse_case, time_steps

SIZES = pytest.mark.parametrize("size", [64, 128])
AXES = pytest.mark.parametrize("axis", [-1, 0])
WIDTHS = pytest.mark.parametrize("slabs", [2, 4], ids=["narrow", "wide"])
LIKE = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def wgmma(force):
    if not has_hopper_kernels():
        pytest.skip("needs a Hopper GPU, and a build for it")
    force(portable=False, slabs=4)


def uneven_mask(rows, columns):
    """With a full row and a full column, but for an empty one of each."""
    mask = random_mask(rows, columns, 0.1)
    mask[7], mask[:, 5] = True, True
    mask[1], mask[:, 2] = False, False
    return mask


@pytest.mark.sanitize
@SIZES
@AXES
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_kernel(size, axis, dtype):
    sparse_case("cuda", dtype, size=size, mask=torch.tensor([[1, 0, 1], [1, 0, 0]]), samples=139, axis=axis).check(
        train=["x", "w"]
    )


@pytest.mark.memcheck
@SIZES
@AXES
@WIDTHS
@pytest.mark.parametrize("samples", [1, 136, 257, 331, 512])
def test_batches_that_end_anywhere_in_a_tile(force, size, axis, slabs, samples):
    force(portable=False, slabs=slabs)
    sparse_case("cuda", size=size, samples=samples, axis=axis, gated=samples == 257, bias=samples == 136).check()


@SIZES
@AXES
def test_neighbours_of_a_view_stay_out(size, axis):
    case = sparse_case("cuda", size=size, samples=200, axis=axis, bias=False)
    case.map(LAYOUTS["padded"], "x", "grad").check(train=["x", "w"])


@SIZES
@WIDTHS
def test_many_tiles_of_uneven_lines_in_several_bands(force, size, slabs):
    force(portable=False, slabs=slabs)
    case = sparse_case("cuda", size=size, mask=uneven_mask(8448 // size, 13), samples=5003)
    assert_identical(case.run(), case.check())


@SIZES
@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_blocks_that_share_no_lines_or_all(size, kind):
    mask = torch.eye(9600 // size) if kind == "diagonal" else torch.ones(35, 33)
    case = sparse_case("cuda", size=size, mask=mask, samples=300)
    case.check()
    case.check(train=["w"])  # Without the gates' gradient, the open blocks are dealt out anew.


@SIZES
def test_a_row_depends_on_neither_the_batch_nor_the_tile(force, size):
    case = sparse_case("cuda", size=size, samples=700)
    whole = case.forward()
    force(portable=False, slabs=2)
    assert torch.equal(case.but(x=case["x"][333:]).forward(), whole[333:])


@SIZES
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_closed_blocks_are_not_read(size, dtype):
    case = sparse_case("cuda", dtype, size=size, samples=300)
    spoilt = case["w"].masked_fill(case["gate"][:, None, None] == 0, torch.nan)
    assert_identical(case.but(w=spoilt).run(train=["x", "w"]), case.check(train=["x", "w"]))
    shut = case.map(torch.zeros_like, "gate").run(train=["x", "w"])
    assert torch.equal(shut["result"], case["bias"].expand_as(shut["result"]))
    assert not shut["x"].any()
    assert not shut["w"].any()


@SIZES
@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_gated_weights_beyond_the_range_of_fp16(size, scale):
    case = sparse_case("cuda", torch.float16, size=size, bias=False)
    case = case.map(lambda gate: gate * scale, "gate").map(lambda x: x * scale**-0.55, "x")
    assert_close(case.forward(), case.exact()["result"], case.tolerance)


@SIZES
@AXES
@pytest.mark.parametrize(
    "counts",
    [pytest.param([70, 1, 0, 64], id="ragged", marks=pytest.mark.memcheck), pytest.param([24] * 70, id="many")],
)
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
def test_time_steps(size, axis, counts, gated):
    layout = moefuse.BlockSparseLayout(uneven_mask(8, 6), size)
    xs, grads = time_steps(layout, counts, axis, **LIKE)
    gate, out = random_gate(layout, "cuda") if gated else None, torch.randn(layout.w_shape, device="cuda")
    x, grad = (torch.cat([step.T if axis == 0 else step for step in steps]).double() for steps in (xs, grads))
    want = 0.1 * (gate[:, None, None] if gated else 1) * layout.from_dense(x.T @ grad) - 2 * out
    moefuse.block_sparse_weight_grad(xs, grads, layout, gate, feature_axis=axis, alpha=0.1, beta=-2.0, out=out)
    assert_close(out, want, TOLERANCE[torch.float32])


@SIZES
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
@pytest.mark.parametrize("beta", [0.0, -2.0])
def test_sums_that_go_straight_to_the_result(size, dtype, beta):
    """So few samples are not split among CTAs."""
    layout = moefuse.BlockSparseLayout(uneven_mask(8, 6), size)
    [x], [grad] = time_steps(layout, [50], device="cuda", dtype=torch.bfloat16 if dtype == torch.float32 else dtype)
    earlier = torch.randn(layout.w_shape, device="cuda", dtype=dtype)
    out = earlier.clone() if beta else torch.full_like(earlier, torch.nan)
    moefuse.block_sparse_weight_grad(x, grad, layout, alpha=0.3, beta=beta, out=out)
    assert_close(out, 0.3 * layout.from_dense(x.double().T @ grad.double()) + beta * earlier.double(), TOLERANCE[dtype])


@pytest.mark.memcheck
@SIZES
@pytest.mark.parametrize("extreme", [3, 40, 2**31 - 1])
def test_damaged_tables_do_no_harm(size, extreme):
    case = sparse_case("cuda", size=size, mask=uneven_mask(8, 6), samples=300)
    tables = case["layout"].tables("cuda")

    def run(tables):
        def operator(x, w, layout, gate, **options):
            return torch.ops.moefuse.block_sparse_matmul(x, w, tables, layout.sizes, gate, **options)

        return case.run(operator) | case.run(operator, train=["w"])

    before = run(tables)
    for share in (0.1, 1.0):
        noise = torch.randint_like(tables, -extreme, extreme)
        run(torch.where(torch.rand(tables.shape, device="cuda") < share, noise, tables))
    assert_identical(run(tables), before)


@SIZES
def test_large_batches_come_here_unless_the_general_kernels_are_forced(force, size):
    case = sparse_case("cuda", size=size, mask=random_mask(1024 // size, 1024 // size, 0.5), samples=8192)

    def kernels():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            case.run()
            torch.cuda.synchronize()
        return " ".join(event.name for event in profile.events() if "sm90" in event.name)

    force(portable=False)
    names = kernels()
    assert "sparse_product" in names
    assert "sparse_weight_grad" in names
    force(portable=True)
    assert not kernels()
