"""The general block-sparse CUDA kernels in each of their variants.

The direct kernel gives a CTA 32 samples of one line, whose warps list 32 pieces at a time. The streaming kernel gives
it 128 samples (64 in fp32) of a band of strips, each 32 features wide, and its packer sorts 8,192 features at a time.
The weight's gradient splits the samples among CTAs, and takes 64 time steps in a launch, or 12 by TMA.
"""

import pytest
import torch

from moefuse import BlockSparseLayout, block_sparse_matmul, block_sparse_weight_grad
from support import FLOAT_TYPES, embedded
from support_compare import TOLERANCE, assert_close, assert_identical
from support_sparse import product_tolerance, random_gate, random_mask, sparse_case

# `portable` keeps to what the smallest GPUs have: 99 KB of shared memory, and no TMA.
VARIANTS = {
    "direct": {"band": 0},
    "narrow_bands": {"band": 2},
    "wide_bands": {"band": 99},
    "portable_bands": {"band": 99, "portable": True},
}

every_size = pytest.mark.parametrize("size", [8, 16, 32, 64, 128])
small_sizes = pytest.mark.parametrize("size", [8, 16, 32])
both_axes = pytest.mark.parametrize("axis", [-1, 0], ids=["last", "first"])
every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


@pytest.fixture(params=VARIANTS)
def variant(request, force):
    force(**VARIANTS[request.param])


def uneven_mask(rows, columns, density):
    """Random, but for a full row and column and an empty one of each."""
    mask = random_mask(rows, columns, density)
    mask[0], mask[:, -1] = True, True
    mask[1], mask[:, 1] = False, False
    return mask


class Product:
    """A gated product with a bias. A third of the gates are closed, and NaN surrounds the activations."""

    def __init__(self, mask, size, samples, axis=-1, dtype=torch.bfloat16):
        self.layout, self.axis, self.dtype = BlockSparseLayout(mask, size), axis, dtype
        self.tolerance = product_tolerance(dtype)
        self.tables = self.layout.tables("cuda")
        self.x, self.grad = self.time_step(samples)
        self.w = self.noise(*self.layout.w_shape) * (self.layout.density * self.layout.shape[0]) ** -0.5
        self.bias = self.noise(self.layout.shape[1])
        self.gate = random_gate(self.layout, "cuda")

    def noise(self, *shape):
        return torch.randn(shape, device="cuda", dtype=self.dtype)

    def time_step(self, samples):
        shapes = [(features, samples) if self.axis == 0 else (samples, features) for features in self.layout.shape]
        return [embedded(self.noise(*shape), offset=8, padding=8 + -shape[1] % 8) for shape in shapes]

    def run(self):
        names = ["x", "w"] if self.gate is None else ["x", "w", "gate"]
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in names}
        y = torch.ops.moefuse.block_sparse_matmul(
            **leaves, tables=self.tables, sizes=self.layout.sizes, feature_axis=self.axis, bias=self.bias
        )
        gradients = torch.autograd.grad(y, list(leaves.values()), self.grad)
        return {"y": y.detach(), **dict(zip(names, gradients, strict=True))}

    def by_samples(self, activations):
        return activations.T if self.axis == 0 else activations

    def sums(self, x, grad):
        return self.layout.from_dense(self.by_samples(x).double().T @ self.by_samples(grad).double())

    def exact(self):
        gate = 1 if self.gate is None else self.gate[:, None, None]
        dense, sums = self.layout.to_dense(gate * self.w.double()), self.sums(self.x, self.grad)
        return {
            "y": self.by_samples(self.by_samples(self.x).double() @ dense + self.bias),
            "x": self.by_samples(self.by_samples(self.grad).double() @ dense.T),
            "w": gate * sums,
            "gate": (sums * self.w).sum((1, 2)),
        }

    def check(self):
        got, want = self.run(), self.exact()
        for name in got:
            assert_close(got[name], want[name], self.tolerance, name)
        return got


def check_time_steps(product, counts):
    xs, grads = zip(*map(product.time_step, counts), strict=True)
    out = torch.randn(product.layout.w_shape, device="cuda")
    want = 0.5 * product.gate[:, None, None] * sum(map(product.sums, xs, grads)) - 3 * out
    block_sparse_weight_grad(
        xs, grads, product.layout, product.gate, feature_axis=product.axis, alpha=0.5, beta=-3, out=out
    )
    assert_close(out, want, TOLERANCE[torch.float32])


@pytest.mark.sanitize
@pytest.mark.parametrize("band", [0, 2], ids=["direct", "streaming"])
@every_type
@both_axes
@small_sizes
def test_tiny_product(force, size, axis, dtype, band):
    force(band=band)
    Product(torch.tensor([[1, 0, 1], [1, 1, 0]]), size, 11, axis, dtype).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("portable", [False, True])
def test_rings_that_wrap_around(force, portable):
    force(band=2, portable=portable)
    Product(torch.ones(48, 1), 32, 3).check()
    check_time_steps(Product(torch.ones(1, 2), 16, 1), [3, 21000])


@pytest.mark.memcheck
@every_type
@both_axes
@every_size
def test_small_ragged_product(variant, size, axis, dtype):
    Product(uneven_mask(200 // size + 2, 410 // size, 0.3), size, 141, axis, dtype).check()


@both_axes
@pytest.mark.parametrize("samples", [1, 8, 31, 33, 64, 128, 257])
def test_samples_around_tiles(variant, samples, axis):
    product = Product(uneven_mask(9, 27, 0.4), 16, samples, axis)
    product.gate = None
    product.check()


@small_sizes
def test_lines_longer_than_a_window(variant, size):
    Product(uneven_mask(17000 // size, 5, 0.05), size, 40).check()


@both_axes
@small_sizes
def test_more_tiles_than_multiprocessors_give_the_same_bits(variant, size, axis):
    product = Product(uneven_mask(1000 // size, 1500 // size, 0.1), size, 5003, axis)
    assert_identical(product.check(), product.run())


def test_long_sums_keep_the_accuracy_of_fp32(variant):
    product = Product(torch.ones(256, 2), 32, 4096, dtype=torch.float32)
    product.x, product.w, product.grad, product.gate = product.x.abs(), product.w.abs(), product.grad.abs(), None
    product.check()


@every_size
def test_closed_blocks_are_not_read(variant, size):
    product = Product(uneven_mask(7, 9, 0.5), size, 70)
    want = product.run()
    product.w[product.gate == 0] = torch.nan
    got = product.run()
    del got["gate"], want["gate"]
    assert_identical(got, want)


@small_sizes
def test_features_without_blocks_enter_no_sum(variant, size):
    product = Product(uneven_mask(7, 9, 0.5), size, 70)
    want = product.run()
    product.x[:, size : 2 * size] = product.grad[:, size : 2 * size] = torch.nan
    assert_identical(product.run(), want)


def test_all_gates_closed(variant):
    product = Product(uneven_mask(7, 9, 0.5), 32, 70)
    y = block_sparse_matmul(product.x, product.w, product.layout, 0 * product.gate, bias=product.bias)
    assert torch.equal(y, product.bias.expand_as(y))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@small_sizes
def test_gates_beyond_the_range_of_fp16(variant, size, scale):
    case = sparse_case("cuda", torch.float16, size=size)
    case = case.map(lambda tensor: tensor * scale**-0.5, "x", "w").map(lambda gate: gate * scale, "gate")
    assert_close(case.forward(), case.exact()["result"], case.tolerance)


@pytest.mark.memcheck
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("steps", [3, 13, 14, 70])
@both_axes
@every_size
def test_time_steps(force, size, axis, steps, portable):
    force(band=0, portable=portable)
    product = Product(uneven_mask(11, 6, 0.4), size, 1, axis)
    check_time_steps(product, [step * 37 % 90 for step in range(steps)])


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [8, 32, 128])
def test_damaged_tables_harm_nothing_else(variant, size):
    product = Product(uneven_mask(7, 9, 0.5), size, 30)
    tables, want = product.tables, product.check()
    for share, bound in [(0.05, 40), (0.05, 2**31), (1, 10), (1, 2**31)]:
        damaged = torch.rand(tables.shape, device="cuda") < share
        product.tables = torch.where(damaged, torch.randint_like(tables, -bound, bound - 1), tables)
        product.run()
    product.tables = tables
    assert_identical(product.run(), want)
