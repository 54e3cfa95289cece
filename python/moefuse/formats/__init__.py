"""Quantised weights. Each format is one file, and `PackedWeights` holds a stack of matrices in any of them."""

import torch
from torch import Tensor

from moefuse._library import require_tensors
from moefuse.formats import integers
from moefuse.formats._blocks import BITS, Format, Layout
from moefuse.formats.packed import FORMATS, PackedWeights

__all__ = ["PackedWeights", "quantize"]


@torch.no_grad()
def quantize(
    weights: Tensor,
    format: str | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    parts: int = 1,
) -> PackedWeights:
    """Rounds a float stack [E, out, in] to the nearest values of a format.

    Args:
        format: "mxfp4", "nvfp4", "nf4" or "fp8_block".
        bits: in place of `format`, 8 or 4 for symmetric integers.
        group_size: with `bits`, the inputs that share a scale. By default all do.
        parts: 2 quantises the two halves of the outputs apart, as checkpoints do with gate and up.
    """
    require_tensors(weights=weights)
    if isinstance(weights, PackedWeights):
        raise ValueError(f"weights are already quantised, as {weights.describe()}")
    if not weights.is_floating_point() or weights.dtype.itemsize == 1 or weights.dim() != 3:
        raise ValueError(f"weights must be a float tensor [E, out, in], but is {weights.dtype} {list(weights.shape)}")
    experts, outputs, inputs = weights.shape
    if parts not in (1, 2) or outputs % parts:
        raise ValueError(f"parts must be 1 or 2 and divide the {outputs} outputs, but is {parts}")
    chosen = _choose(format, bits, group_size, inputs)
    layout, code_bits = Layout(chosen.element, *chosen.block, parts), BITS[chosen.element]
    if inputs * code_bits % 8:
        raise ValueError(f"codes of 4 bits need an even number of inputs, but there are {inputs}")
    tensors = {
        "codes": weights.new_empty((experts, outputs, inputs * code_bits // 8), dtype=torch.uint8),
        "scale": weights.new_empty((experts, *layout.scale_shape(outputs, inputs)), dtype=chosen.scale_type),
    }
    if chosen.has_outer:
        tensors["outer"] = weights.new_ones((experts, parts), dtype=torch.float32)
    for e in range(experts if weights.numel() and not weights.is_meta else 0):  # The float32 copies are large.
        for part, matrix in enumerate(weights[e].chunk(parts)):
            for name, tensor in chosen.encode(matrix.float().contiguous()).items():
                tensors[name][e].chunk(parts)[part].copy_(tensor)
    return PackedWeights(weights.shape, weights.dtype, layout.to_int(), **tensors, transposed=False)


def _choose(format: str | None, bits: int | None, group_size: int | None, inputs: int) -> Format:
    if format is None and bits is not None:
        return integers.format_of(bits, group_size, inputs)
    if format not in FORMATS:
        raise ValueError(f"give bits, or a format among {', '.join(FORMATS)}; format is {format!r}")
    if bits is not None or group_size is not None:
        raise ValueError(f"format={format!r} takes neither bits nor group_size")
    return FORMATS[format]
