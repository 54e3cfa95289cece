"""Constant tensors that are made on the CPU, and copied once to each device that uses them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Constant = Any  # a tensor with the attribute `copies`

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def as_constant(array: NDArray[Any]) -> Constant:
    """A tensor on the array's memory, prepared for `on_device`."""
    with torch.inference_mode(False):  # Backward may save it.
        tensor = torch.from_numpy(array)
        vars(tensor)["copies"] = _Copies(tensor.detach())
    return tensor


def on_device(constant: Constant, device: torch.device) -> Tensor:
    """The copy lives as long as `constant`. Making it never becomes part of a compiled or captured graph."""
    if (kind := device.type) == "cpu":
        return constant
    name = f"on_{kind}_{device.index}"
    copy: Tensor = getattr(constant.copies, name) if _keep_copy(constant, name) else constant.to(device)
    return copy


class _Copies:
    """Makes a copy when its attribute, such as `on_cuda_0`, is first read.

    Compiled code reads it in its guards, so it can take a constant that it has not seen before without compiling again.
    """

    def __init__(self, source: Tensor) -> None:
        self.source = source

    def __getattr__(self, name: str) -> Tensor:
        # Under a fake mode, a copy would have no contents.
        if not name.startswith("on_") or type(torch.empty(0, device="cpu")) is not Tensor:
            raise AttributeError(name)
        device = torch.device(name.removeprefix("on_").removesuffix("_None").replace("_", ":"))
        with torch.inference_mode(False):  # Backward may save it later.
            copy = _upload(self.source, device) if device.type == "cuda" else self.source.to(device)
        kept: Tensor = vars(self).setdefault(name, copy)  # If threads race, all use the first one's.
        return kept


def _keep_copy(constant: Constant, name: str) -> bool:
    return hasattr(constant.copies, name)


# torch.compile runs the function while it traces, and then finds the copy as an input of its graph. This is what
# torch.compiler.assume_constant_result does, less its slow import of the compiler.
_keep_copy._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _upload(constant: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own, so that every stream can use the copy at once, and no queued work is waited for."""
    user = torch.cuda.current_stream(device)
    while (side := torch.cuda.Stream(device, priority=-1)) == user:
        pass
    with torch.cuda.stream(side), _beside_any_capture():
        copy = constant.to(device, non_blocking=True)
        side.record_event().synchronize()
    copy.record_stream(user)
    return copy


@contextmanager
def _beside_any_capture() -> Iterator[None]:
    """While a graph is being captured, CUDA forbids a thread to wait even for other streams, unless it says so."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
