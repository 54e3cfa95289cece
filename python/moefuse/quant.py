"""Making the quantised operands of `grouped_matmul_finalize_routing`, and measuring what is to be quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from moefuse._library import Primitive, require_tensors

_quantize_per_token = Primitive("_quantize_per_token")
_measure = Primitive("_measure")

__all__ = ["Stats", "pack_int4", "prepack", "quantize_per_token", "quantize_weight", "stats", "unpack_int4"]

_PANEL_BYTES = 128  # of a prepacked line; see csrc/ops/products/quantized_weights.cpp
_TALLIES = 1024  # enough to keep a GPU busy


def pack_int4(q: Tensor) -> Tensor:
    """int8 [..., N] in [-8, 7] to int32 [..., N/8], with column 8j + i in bits 4i to 4i + 3 of word j.

    It reads the range of `q` back, to refuse a value that would not survive.
    """
    require_tensors(q=q)
    if q.dtype != torch.int8 or q.dim() == 0 or q.shape[-1] % 8:
        raise ValueError(f"q must be int8 [..., N] with N a multiple of 8, but is {q.dtype} {list(q.shape)}")
    if q.numel() and not q.is_meta and not torch.compiler.is_compiling():
        low, high = (int(bound) for bound in q.aminmax())
        if low < -8 or high > 7:
            raise ValueError(f"q must lie in [-8, 7], but ranges from {low} to {high}")
    return _pack(q)


def _pack(q: Tensor) -> Tensor:
    return _reinterpret((q[..., 0::2] & 15) | (q[..., 1::2] << 4), torch.int32)


def unpack_int4(w: Tensor) -> Tensor:
    """The reverse of `pack_int4`."""
    require_tensors(w=w)
    if w.dtype != torch.int32 or w.dim() == 0:
        raise ValueError(f"w must be int32 [..., N/8], but is {w.dtype} {list(w.shape)}")
    pairs = _reinterpret(w, torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).flatten(-2)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`view(dtype)`, for any strides."""
    shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.itemsize // dtype.itemsize)
    return (
        tensor.contiguous().view(-1).view(dtype).view(shape) if tensor.numel() else tensor.new_empty(shape, dtype=dtype)
    )


def _check_format(name: str, depth: int, width: int, bits: int, group_size: int | None) -> None:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, but is {bits}")
    if bits == 4 and width % 8:
        raise ValueError(f"bits=4 needs a multiple of 8 columns, but {name} has {width}")
    if group_size is not None and (group_size <= 0 or group_size % 32 or depth % group_size or depth == 0):
        raise ValueError(
            f"group_size must be a multiple of 32 that divides the {depth} rows of {name}, but is {group_size}"
        )


@torch.no_grad()
def quantize_weight(w: Tensor, bits: int = 8, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """Rounds w [E, K, N] to the nearest of ±127 or ±7 steps, of which the last is a column's greatest magnitude.

    Returns the integers, packed if they are int4, and the float32 size of a step: [E, N], or [E, K / group_size, N].
    """
    require_tensors(w=w)
    if not w.is_floating_point() or w.dim() != 3:
        raise ValueError(f"w must be a float tensor [E, K, N], but is {w.dtype} {list(w.shape)}")
    experts, depth, width = w.shape
    _check_format("w", depth, width, bits, group_size)
    groups, most = depth // group_size if group_size else 1, 2 ** (bits - 1) - 1
    integers = w.new_empty(
        (experts, depth, width if bits == 8 else width // 8), dtype=torch.int8 if bits == 8 else torch.int32
    )
    scale = w.new_ones((experts, groups, width), dtype=torch.float32)
    for e in range(experts if depth else 0):  # One at a time, since the float32 copies are large.
        values = w[e].float().unflatten(0, (groups, depth // groups))
        step = values.abs().amax(1) / most
        scale[e] = step.where(step != 0, 1)
        q = (values / scale[e, :, None]).nan_to_num().round().clamp(-most, most).flatten(0, 1).to(torch.int8)
        integers[e] = q if bits == 8 else _pack(q)
    return integers, scale if group_size else scale[:, 0]


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [M, K] as int8 [M, K] times float32 [M], each row's greatest magnitude over 127. It has no gradient."""
    require_tensors(x=x)
    q, scale = _quantize_per_token(x.detach())
    return q, scale


@_quantize_per_token.register_fake
def _fake_quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:1], dtype=torch.float32)


def prepack(w: Tensor) -> Tensor:
    """Quantised w [E, K, N], in the order that the kernels read fastest. The order is private: save the plain form."""
    require_tensors(w=w)
    if w.dtype not in (torch.int8, torch.int32) or w.dim() != 3:
        raise ValueError(
            f"w must be int8 [E, K, N] or int32 [E, K, N/8], but is {w.dtype} {list(w.shape)}. "
            "layouts.from_nz gives that form of NZ weights."
        )
    # Panels of columns, so that a tile's weights are one stretch of memory. Padding would hide N.
    panel, width = _PANEL_BYTES // w.dtype.itemsize, w.shape[2]
    if width % panel == 0:
        return w.unflatten(2, (width // panel, panel)).transpose(1, 2).contiguous()
    aligned = width + -width % (16 // w.dtype.itemsize)
    return w.new_zeros((*w.shape[:2], aligned))[..., :width].copy_(w)


def _plain(prepacked: Tensor) -> Tensor:
    return (prepacked.transpose(1, 2).flatten(2) if prepacked.dim() == 4 else prepacked).contiguous()


class Stats(NamedTuple):
    """Of a tensor's magnitudes |x|. Each is a float32 tensor with no axes, on that tensor's device."""

    mean: Tensor
    stdv: Tensor
    max_val: Tensor
    sat_pct: Tensor  #: the percentage with |x| >= saturate
    ftz_pct: Tensor  #: the percentage with 0 < |x| < flush


def stats(x: Tensor, saturate: float, flush: float) -> Stats:
    """Measures x in one pass, to show how a narrower type would suit it. An empty tensor gives zeros."""
    require_tensors(x=x)
    tallies = _measure(x.detach(), saturate, flush, _TALLIES)
    mean, squares, saturated, flushed = tallies[:, :4].sum(0) / max(x.numel(), 1)
    stdv = (squares - mean**2).clamp(min=0).sqrt()
    return Stats(*torch.stack([mean, stdv, tallies[:, 4].amax(), 100 * saturated, 100 * flushed]).float())


@_measure.register_fake
def _fake_measure(x: Tensor, _saturate: float, _flush: float, parts: int) -> Tensor:
    return x.new_empty((parts, 5), dtype=torch.float64)
