"""Layouts, and calls of the block-sparse products."""

import torch

import moefuse
from moefuse import BlockSparseLayout, reference
from support import HALF_TYPES, Case, normal
from support_compare import TOLERANCE

BLOCK_SIZES = [8, 16, 32, 64, 128]
# With an empty row and an empty column.
RAGGED = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 0], [0, 0, 1, 1, 0]])


def random_mask(rows, columns, density):
    return torch.rand(rows, columns) < density


def product_tolerance(dtype):
    return TOLERANCE[dtype] / 2 if dtype in HALF_TYPES else TOLERANCE[dtype]


def random_gate(layout, device, dtype=torch.float32):
    """Of both signs, and every third one closed."""
    gate = (0.5 + torch.rand(layout.blocks)) * (2 * torch.randint(2, (layout.blocks,)) - 1)
    return (gate * (torch.randperm(layout.blocks) % 3 != 1)).to(device, torch.promote_types(dtype, torch.float32))


def activations(samples, features, axis, **like):
    return normal(*((features, samples) if axis == 0 else (samples, features)), **like)


def sparse_case(device, dtype=torch.bfloat16, *, size=16, mask=RAGGED, samples=75, axis=-1, gated=True, bias=True):
    """A call of `block_sparse_matmul`."""
    layout, like = BlockSparseLayout(mask, size), {"device": device, "dtype": dtype}
    arguments = {
        "x": activations(samples, layout.shape[0], axis, **like),
        "w": normal(*layout.w_shape, depth=layout.shape[0] * layout.density, **like),
        "layout": layout,
        "feature_axis": axis,
    }
    if gated:
        arguments["gate"] = random_gate(layout, device, dtype)
    if bias:
        arguments["bias"] = normal(layout.shape[1], **like)
    grad = activations(samples, layout.shape[1], axis, **like)
    return Case(moefuse.block_sparse_matmul, reference.block_sparse_matmul, arguments, grad, product_tolerance(dtype))


def time_steps(layout, counts, axis=-1, **like):
    """Inputs and output gradients, with each step's number of samples in `counts`."""
    return tuple([activations(count, features, axis, **like) for count in counts] for features in layout.shape)


def with_tables(arguments):
    """The arguments as `torch.ops.moefuse` takes them."""
    if (layout := arguments.get("layout")) is None:
        return arguments
    others = {name: value for name, value in arguments.items() if name != "layout"}
    return others | {"tables": layout.tables(arguments["x"].device), "sizes": layout.sizes}


def random_layer(device, mask=RAGGED, size=16, **options):
    """A gated fp32 layer in which no parameter has its initial values."""
    layer = moefuse.nn.BlockSparseLinear(BlockSparseLayout(mask, size), gated=True, device=device, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    layer.gate.data = random_gate(layer.layout, device)
    return layer
