"""The layer's six matrix products, on rows that are already sorted by expert."""

import torch
from torch import Tensor

from .workload import Inputs, Layer

PRODUCTS = ("up", "down", "d_act", "d_down", "d_gate_up", "dx")


def operands(layer: Layer, inputs: Inputs) -> dict[str, tuple[Tensor, Tensor]]:
    """The two arguments of `grouped_mm` for each product, in the storage order that the layer has them in.

    The ragged axis is never the contiguous one, so `F.grouped_mm` takes groups of any size. Were it contiguous, a
    size that is no multiple of 16 bytes would trip an assertion on the device.
    """
    x, dy, act, dh = (
        torch.randn(layer.slots, width, dtype=layer.dtype, device=inputs.x.device)
        for width in (layer.hidden, layer.hidden, layer.intermediate, 2 * layer.intermediate)
    )
    gate_up, down = inputs.gate_up.detach(), inputs.down.detach()
    pairs = (x, gate_up.mT), (act, down.mT), (dy, down), (dy.T, act), (dh.T, x), (dh, gate_up)
    return dict(zip(PRODUCTS, pairs, strict=True))


def evenly_split(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Views of the same operands for `torch.bmm`, with as many rows for one expert as for another."""
    if b.dim() == 3:
        return a.unflatten(0, (experts, -1)), b
    return a.T.unflatten(0, (experts, -1)).mT, b.unflatten(0, (experts, -1))
