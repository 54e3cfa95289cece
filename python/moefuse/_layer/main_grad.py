"""Megatron's convention for weight gradients that backward adds to a buffer itself."""

from typing import Any

import torch
from torch import Tensor


def owner_of(weight: Tensor) -> Tensor:
    """The tensor that should have the `main_grad`."""
    return weight if hasattr(weight, "main_grad") or weight._base is None else weight._base


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    # PyTorch's own answer for a leaf may be a slow exception. A view's node passes on only a gradient that is needed.
    leaf: Any = getattr(node, "variable", None)
    if type(leaf) in (Tensor, torch.nn.Parameter):
        with torch.enable_grad():
            view_node = leaf[...].grad_fn
        if view_node is not None:
            return view_node(leaf) is not None
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined, no-any-return]
    except RuntimeError:  # It refuses to say for a leaf whose gradient `torch.autograd.grad` is to return.
        return True


class MainGrad:
    """The `main_grad` of a weight or, if the weight is a view of a parameter, its part of that parameter's."""

    def __init__(self, name: str, weight: Tensor, owner: Tensor | None = None) -> None:
        self.name, self.weight = name, weight.detach()
        self.owner: Any = owner_of(weight) if owner is None else owner
        self.is_view = self.owner is not weight and not weight.is_set_to(self.owner)
        self.buffer()  # A missing one is better reported by forward.

    def buffer(self) -> Tensor:
        """With the weight's axes. It is looked up each time, since trainers may replace it before backward."""
        buffer, owner, weight = getattr(self.owner, "main_grad", None), self.owner, self.weight
        if not isinstance(buffer, Tensor):
            raise ValueError(
                f"accumulate_into_main_grad needs {self.name}.main_grad to be a float32 tensor, but it is "
                f"{type(buffer).__name__}. Set it on the parameter, and pass that parameter or a view of it"
            )
        if buffer.dtype != (wide := torch.promote_types(weight.dtype, torch.float32)):
            raise TypeError(f"{self.name}.main_grad must be {wide}, but is {buffer.dtype}")
        if not self.is_view:
            return buffer
        if owner.dim() == 3 and buffer.dim() > 1 and weight.is_set_to(owner.mT):
            return buffer.mT
        if (buffer.shape, buffer.stride()) != (owner.shape, owner.stride()):
            raise ValueError(
                f"{self.name} is a view, so its parameter's main_grad must have that parameter's shape and strides, "
                f"{list(owner.shape)} and {owner.stride()}, but has {list(buffer.shape)} and {buffer.stride()}"
            )
        offset = buffer.storage_offset() + weight.storage_offset() - owner.storage_offset()
        return buffer.as_strided(weight.shape, weight.stride(), offset)

    def finish(self, _returned: Tensor | None = None) -> Tensor | None:
        """Records that the buffer was added to, and returns what autograd should take for the owner's gradient."""
        owner = self.owner
        torch.autograd.graph.increment_version(owner.main_grad)
        if not hasattr(owner, "grad_added_to_main_grad"):
            return None
        owner.grad_added_to_main_grad = True
        # Megatron's hook insists on a `.grad`, and may add it to the buffer. A sparse zero takes no memory, whereas
        # autograd would copy an expanded one to full size.
        return torch.zeros(owner.shape, dtype=owner.dtype, device=owner.device, layout=torch.sparse_coo)
