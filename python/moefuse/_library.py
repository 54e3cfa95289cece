"""Loads the compiled operators, and helps to register their Python side."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

_PATH = Path(__file__).with_name("libmoefuse.so")
if not _PATH.exists():
    raise ImportError(f"moefuse is not built: {_PATH} is missing. Run `pip install .` in its source folder.")
torch.ops.load_library(str(_PATH))

_library = torch.library.Library("moefuse", "FRAGMENT")


def publish(function: Callable[..., Any], signature: str, name: str | None = None) -> None:
    """Makes `function` an operator, `torch.ops.moefuse.<its name>`, that decomposes into the primitives it calls."""
    name = name or function.__name__
    _library.define(name + signature)
    _library.impl(name, function, "CompositeImplicitAutograd")


def refuse_second_derivative(backward: str, name: str) -> None:
    """Makes it an error to differentiate `backward`, the primitive that differentiates `name`."""

    def refuse(*_arguments: Any) -> NoReturn:
        raise RuntimeError(f"{name} has no second derivative; its definition in moefuse.reference has")

    torch.library.register_autograd(f"moefuse::{backward}", refuse)


def autocast_type(tensor: torch.Tensor) -> torch.dtype | None:
    """The type that autocast gives matrix operands on this tensor's device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast_type(tensor: torch.Tensor, autocast: torch.dtype | None) -> torch.dtype:
    """The type in which `F.linear` would use this operand."""
    casts = tensor.is_floating_point() and tensor.dtype != torch.float64
    return autocast if casts and autocast is not None else tensor.dtype


def is_transposed(matrices: torch.Tensor) -> bool:
    """Whether the matrices are stored column by column."""
    return matrices.stride(-2) == 1 and matrices.stride(-1) != 1


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, but is {type(value).__name__}")


def require_one_device(**tensors: torch.Tensor | None) -> None:
    """For fake kernels, which are also what a real tensor reaches when it is passed beside a meta one."""
    (first, anchor), *others = ((name, tensor) for name, tensor in tensors.items() if tensor is not None)
    for name, tensor in others:
        if tensor.device != anchor.device:
            raise ValueError(f"{name} must be on the device of {first}, {anchor.device}, but is on {tensor.device}")
