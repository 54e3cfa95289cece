"""A training step of the layer, forward and backward, set up as a contender."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from .contest import Entry, check
from .layers import LAYERS, caveat
from .probes import step_memory
from .suite import Record
from .timing import Step
from .workload import Forward, Inputs, Layer, make_inputs, reference_forward


def gradients(out: Tensor, inputs: Inputs, grad_out: Tensor) -> dict[str, Tensor]:
    leaves = inputs.leaves()
    grads = torch.autograd.grad(out, list(leaves.values()), grad_out)
    return {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


@contextmanager
def tensor_float32(allowed: bool) -> Iterator[None]:
    """TF32 has three bits more than bf16, which is enough to check that, in a fraction of fp32's time."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


class Training:
    """One case's inputs, which all contenders share."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer = layer
        self.inputs = make_inputs(layer, device)
        self.grad_out = torch.randn_like(self.inputs.x)

    @cached_property
    def flops(self) -> int:
        routed_slots = int((self.inputs.expert_ids < self.layer.experts).sum())
        return 18 * routed_slots * self.layer.hidden * self.layer.intermediate

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        wide = self.inputs.widened()
        with tensor_float32(self.layer.dtype == torch.bfloat16 and self.grad_out.is_cuda):
            out = reference_forward(self.layer, wide)
            return {"out": out.detach(), **gradients(out, wide, self.grad_out.float())}

    def backward(self, out: Tensor) -> dict[str, Tensor]:
        return {"out": out, **gradients(out, self.inputs, self.grad_out)}

    def step(self, name: str) -> Step:
        forward = LAYERS[name](self.layer, self.inputs)
        return lambda: self.backward(forward())

    def enter(self, name: str) -> Entry:
        entry = self.entry(LAYERS[name](self.layer, self.inputs), self.layer.dtype)
        if note := caveat(name, self.layer):
            entry.figures["note"] = note
        return entry

    def entry(self, forward: Forward, operand_type: torch.dtype) -> Entry:
        figures = check(self.backward(forward()), self.expected, operand_type)
        if self.grad_out.is_cuda:
            figures |= self.memory(forward)
        return Entry(lambda: self.backward(forward()), figures)

    def memory(self, forward: Forward) -> Record:
        """The peak counts the output and x's gradient, but neither the inputs nor the weights' gradients."""
        kept, peak = step_memory(forward, self.backward)
        peak -= self.layer.experts * self.layer.expert_bytes
        return {"kept_mb": kept / 1e6, "kept_over_h": kept / self.layer.h_bytes, "peak_mb": peak / 1e6}
