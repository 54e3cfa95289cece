"""Calls of the router's operators and of the softmax gradient."""

from functools import wraps

import torch

import moefuse
from moefuse import reference
from support import Case, normal
from support_compare import TOLERANCE

ROUTER_OPERATORS = ["route", "balance_loss", "z_loss", "softmax_grad", "softmax_grad_front"]


def weights_of(route):
    """Leaves out the ids. The gradient of the weights tells which experts were chosen."""
    return wraps(route)(lambda **arguments: route(**arguments)[0])


def spread_logits(device, dtype, *shape):
    """Rows whose values lie so far apart that every precision puts them in the same order."""
    return (torch.rand(shape).argsort() * (6 / shape[-1]) - 3).to(dtype).to(device)


def route_case(device, dtype=torch.float32, tokens=70, experts=24, k=3, **options):
    arguments = {"logits": spread_logits(device, dtype, tokens, experts), "k": k} | options
    grad = normal(tokens, k, device=device, dtype=torch.float32)
    return Case(weights_of(moefuse.route), weights_of(reference.route), arguments, grad, TOLERANCE[dtype])


def loss_case(device, name, dtype=torch.float32, tokens=70, experts=24, k=3, masked=True):
    arguments = {"logits": normal(tokens, experts, device=device, dtype=dtype)}
    if name == "balance_loss":
        arguments["ids"] = torch.randint(-1, experts // 2 + 1, (tokens, k)).to(device)
    if masked:
        arguments["mask"] = (torch.rand(tokens) < 0.7).to(device)
    grad = torch.tensor(-1.5 * tokens, device=device)  # As a loss scale would, this keeps fp16 from underflowing.
    return Case(getattr(moefuse, name), getattr(reference, name), arguments, grad, TOLERANCE[dtype])


def softmax_case(device, name, dtype=torch.bfloat16, shape=(70, 72), **options):
    like = {"device": device, "dtype": dtype}
    grad, y = normal(*shape, **like), normal(*shape, depth=shape[-1], **like)
    incoming = normal(*getattr(reference, name)(grad, y, **options).shape, **like)
    arguments = {"grad_": grad, "y": y} | options
    return Case(getattr(moefuse, name), getattr(reference, name), arguments, incoming, TOLERANCE[dtype] / 2)


def router_case(device, name, dtype, rows, width):
    """A call of any of ROUTER_OPERATORS."""
    if name == "route":
        return route_case(device, dtype, rows, width, scale=2.5)
    if name.endswith("loss"):
        return loss_case(device, name, dtype, rows, width)
    return softmax_case(device, name, dtype, (rows, width))
