"""The type rule that the operators share."""

import torch


def product_type(operand: torch.Tensor) -> torch.dtype:
    """The type of a matrix product of `operand`: its own, unless autocast casts it."""
    device = operand.device.type
    if torch.is_autocast_enabled(device) and operand.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return operand.dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In the type that sums are taken in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
