"""FP8 training. `precision="fp8"` turns it on; docs/fp8.md has the recipe."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from moefuse._layer.casts import cache

__all__ = ["cached_weights"]


@contextmanager
def cached_weights() -> Iterator[None]:
    """Casts each weight once, not in every call. Put it around the micro-batches of one optimiser step.

    The casts take two bytes for each weight, one for forward and one for backward, until the block ends. A weight is
    cast again after an in-place update or an optimiser's step. PyTorch cannot see an update through `.data`.
    """
    # Under FSDP the optimiser updates shards, and the gathered weights change with no count of it.
    hook = register_optimizer_step_post_hook(lambda *_arguments: cache.casts.clear())
    if not cache.users:
        cache.casts = _Casts()
    cache.users += 1
    try:
        yield
    finally:
        hook.remove()
        cache.users -= 1
        if not cache.users:
            cache.casts = WeakIdKeyDictionary()


class _Casts(WeakIdKeyDictionary):
    """All are dropped when a sharded stack is updated, which its local or gathered tensor does not show."""

    def __init__(self) -> None:
        super().__init__()
        self._stacks = [each for module in _holders for each in module.parameters(recurse=False) if each.dim() >= 3]
        self._in_fsdp = []
        if "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized():
            from moefuse.distributed._fsdp import sharded_stacks

            self._in_fsdp = sharded_stacks()
        self._versions: list[int] = []

    def setdefault(self, key: Any, default: Any = None) -> Any:
        stacks = *self._stacks, *(each.sharded_param for each in self._in_fsdp)
        if (versions := [each._version for each in stacks if not each.is_inference()]) != self._versions:
            self._versions = versions
            self.clear()
        return super().setdefault(key, default)


# The modules that were given DTensors. A weak reference to the tensors would keep `Module.to` from swapping them.
_holders: WeakSet[torch.nn.Module] = WeakSet()


def _note_holder(module: torch.nn.Module, _name: str, parameter: torch.Tensor | None) -> None:
    if hasattr(parameter, "device_mesh"):
        _holders.add(module)


torch.nn.modules.module.register_module_parameter_registration_hook(_note_holder)
