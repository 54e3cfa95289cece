"""The general block-sparse CUDA kernels in each of their variants.

The direct kernel gives a CTA 32 samples of one line, whose warps list 32 pieces at a time. The streaming kernel gives
it 128 samples (64 in fp32) of a band of strips, each 32 features wide, and its packer sorts 8,192 features at a time.
The weight's gradient splits the samples among CTAs, and takes 64 time steps in a launch.
"""

import pytest
import torch

from moefuse import BlockSparseLayout, _native, block_sparse_matmul, block_sparse_weight_grad
from support import FLOAT_TYPES, HALF_TYPES, TOLERANCE, assert_close, assert_identical, embedded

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


@pytest.fixture
def force(cuda):
    yield _native.force
    _native.force()


@pytest.fixture(params=VARIANTS)
def variant(request, force):
    force(**VARIANTS[request.param])


def uneven_mask(rows, columns, density):
    """Random, but for a full row and column and an empty one of each."""
    mask = torch.rand(rows, columns) < density
    mask[0], mask[:, -1] = True, True
    mask[1], mask[:, 1] = False, False
    return mask


class Product:
    """A gated product with a bias. A third of the gates are closed, and NaN surrounds the activations."""

    def __init__(self, mask, size, samples, axis=-1, dtype=torch.bfloat16):
        self.layout, self.axis, self.dtype = BlockSparseLayout(mask, size), axis, dtype
        self.tolerance = TOLERANCE[dtype] / 2 if dtype in HALF_TYPES else TOLERANCE[dtype]
        self.tables = self.layout.tables("cuda")
        self.x, self.grad = self.time_step(samples)
        self.w = self.noise(*self.layout.w_shape) * (self.layout.density * self.layout.shape[0]) ** -0.5
        self.bias = self.noise(self.layout.shape[1])
        gate = torch.randn(self.layout.blocks, device="cuda")
        self.gate = gate * (torch.rand_like(gate) > 1 / 3)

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


@pytest.mark.sanitize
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


@pytest.mark.sanitize
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("steps", [3, 70])
@both_axes
@small_sizes
def test_time_steps(force, size, axis, steps, portable):
    force(portable=portable)
    product = Product(uneven_mask(11, 6, 0.4), size, 1, axis)
    xs, grads = zip(*(product.time_step(step * 37 % 90) for step in range(steps)), strict=True)
    out = torch.randn(product.layout.w_shape, device="cuda")
    want = 0.5 * product.gate[:, None, None] * sum(map(product.sums, xs, grads)) - 3 * out
    block_sparse_weight_grad(xs, grads, product.layout, product.gate, feature_axis=axis, alpha=0.5, beta=-3, out=out)
    assert_close(out, want, TOLERANCE[torch.float32])


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [8, 32, 128])
def test_damaged_tables_harm_nothing_else(variant, size):
    product = Product(uneven_mask(7, 9, 0.5), size, 70)
    tables, want = product.tables, product.check()
    for share, bound in [(0.05, 40), (0.05, 2**31), (1, 10), (1, 2**31)]:
        damaged = torch.rand(tables.shape, device="cuda") < share
        product.tables = torch.where(damaged, torch.randint_like(tables, -bound, bound - 1), tables)
        product.run()
    product.tables = tables
    assert_identical(product.run(), want)
