"""Constant tensors that are made on the CPU, and copied once to each device that uses them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def on_device(constant: Tensor, device: torch.device) -> Tensor:
    """The copy lives as long as `constant`. Making it never becomes part of a compiled or captured graph."""
    if device.type == "cpu":
        return constant
    name = f"on_{device.type}_{device.index}"
    copy: Tensor = getattr(constant, name) if _keep_copy(constant, device, name) else constant.to(device)
    return copy


def _keep_copy(constant: Tensor, device: torch.device, name: str) -> bool:
    if hasattr(constant, name):
        return True
    if type(torch.empty(0, device="cpu")) is not Tensor:  # Under a fake mode, a copy would have no contents.
        return False
    with torch.inference_mode(False):  # Backward may save it later.
        copy = _upload(constant, device) if device.type == "cuda" else constant.to(device)
    vars(constant).setdefault(name, copy)  # If threads race, all use the first one's.
    return True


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
