"""Megatron's convention for weight gradients that backward adds to a buffer itself."""

from typing import Any

import torch
from torch import Tensor


class MainGrad:
    """The `main_grad` of a weight or, if the weight is a parameter's `.mT` view, of that parameter."""

    def __init__(self, name: str, weight: Tensor) -> None:
        base = weight._base
        self.transposed = base is not None and not hasattr(weight, "main_grad") and _is_transpose(weight, base)
        self.owner: Any = base if self.transposed else weight
        self.name = name
        self.buffer()  # A missing one is better reported by forward.

    def buffer(self) -> Tensor:
        """With the weight's axes. It is looked up each time, since trainers may replace it before backward."""
        buffer = getattr(self.owner, "main_grad", None)
        if not isinstance(buffer, Tensor):
            raise ValueError(
                f"accumulate_into_main_grad needs {self.name}.main_grad to be a float32 tensor, but it is "
                f"{type(buffer).__name__}. Set it on the parameter, and pass that parameter itself or its .mT"
            )
        return buffer.mT if self.transposed and buffer.dim() > 1 else buffer

    def finish(self) -> Tensor | None:
        """Records that the buffer was added to, and returns what autograd should take for the gradient."""
        torch.autograd.graph.increment_version(self.owner.main_grad)
        if not hasattr(self.owner, "grad_added_to_main_grad"):
            return None
        self.owner.grad_added_to_main_grad = True
        # Megatron's hook insists on a `.grad`, and may add it to the buffer. A sparse zero takes no memory, whereas
        # autograd would copy an expanded one to full size.
        like = self.owner.mT if self.transposed else self.owner
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device, layout=torch.sparse_coo)


def _is_transpose(view: Tensor, base: Tensor) -> bool:
    return base.dim() == 3 and view.is_set_to(base.mT)
