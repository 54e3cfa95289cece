"""Packed weights of each kind that the kernels tell apart."""

from functools import partial

import torch

from moefuse import PackedWeights
from moefuse.formats import quantize

DECODERS = {"scratch": 0, "hopper": 1, "thin": 2}


def packed(weights, parts, *, scale_type=None, zeros=False, **options):
    own = quantize(weights, parts=parts, **options)
    tensors = own.tensors() | {"scale": own.scale.to(scale_type or own.scale.dtype)}
    if zeros:
        middle = 1 << options["bits"] - 1
        tensors["zero"] = torch.randint(middle - 1, middle + 2, own.scale.shape, dtype=torch.uint8).to(own.device)
    return PackedWeights(own.shape, own.dtype, own.format, **tensors)


FORMATS = {name: partial(packed, format=name) for name in ("mxfp4", "nvfp4", "nf4", "fp8_block")} | {
    "int8": partial(packed, bits=8),
    "int8_zeros": partial(packed, bits=8, group_size=32, zeros=True),
    "int4_bf16_scales": partial(packed, bits=4, group_size=32, scale_type=torch.bfloat16),
    "int4": partial(packed, bits=4, group_size=32),
    "int4_zeros": partial(packed, bits=4, group_size=32, zeros=True, scale_type=torch.float16),
}
