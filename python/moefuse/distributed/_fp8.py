"""Tokens as bytes for their journey: each row's E4M3 codes, then its scale.

The scale is the one that the layer would choose. It therefore finds the same codes again in the rows that arrive.
"""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
SCALE_BYTES = 16  # The scale four times over, which keeps the rows aligned.
_LEAST_MAGNITUDE = 2.0**-100


@torch.library.custom_op("moefuse::_encode_rows", mutates_args=())
def encode(x: Tensor) -> Tensor:
    x = x if x.itemsize == 2 else x.bfloat16()
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=_LEAST_MAGNITUDE) * (1 / torch.finfo(E4M3).max)
    message = _empty_message(x)
    for field, values in zip(_fields(message), (x * scales.reciprocal(), scales), strict=True):
        field.copy_(values)
    return message


@torch.library.custom_op("moefuse::_decode_rows", mutates_args=())
def decode(message: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales = _fields(message)
    return codes.to(dtype, memory_format=torch.contiguous_format).mul_(scales[:, :1])


def _fields(message: Tensor) -> tuple[Tensor, Tensor]:
    return message[:, :-SCALE_BYTES].view(E4M3), message.view(torch.float32)[:, -SCALE_BYTES // 4 :]


def _empty_message(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] + SCALE_BYTES, dtype=torch.uint8)


def _empty_rows(message: Tensor, dtype: torch.dtype) -> Tensor:
    return message.new_empty(message.shape[0], message.shape[1] - SCALE_BYTES, dtype=dtype)


encode.register_fake(_empty_message)
decode.register_fake(_empty_rows)
