"""Looks through the modules that compile, checkpoint or replicate a model, whose names must not get into files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

# Where `torch.compile`, `checkpoint_wrapper` and the first FSDP keep what they wrap.
_INNER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

_REPLICATORS = ("DistributedDataParallel", "DeepSpeedEngine")


def innermost(module: Any) -> Any:
    while (name := _inner_name(module)) is not None:
        module = module._modules[name]
    return module


def without_inner_names(name: str) -> str:
    for inner in _INNER_NAMES:
        name = name.replace(f"{inner}.", "")
    return name


@contextmanager
def unwrapped(model: Module) -> Iterator[Any]:
    """The model with every wrapper taken out, at any depth. Afterwards each wraps what then stands in its place."""
    lifted = []

    def lift(parent: Any) -> None:
        for place, child in parent._modules.items():
            while child is not None and (name := _inner_name(child)) is not None:
                lifted.append((parent, place, child, name))
                child = parent._modules[place] = child._modules[name]
            if child is not None:
                lift(child)

    lift(holder := torch.nn.Sequential(model))
    try:
        yield holder[0]
    finally:
        for parent, place, wrapper, name in reversed(lifted):
            wrapper._modules[name], parent._modules[place] = parent._modules[place], wrapper


def averages_gradients(module: Module) -> bool:
    """Whether it is a data-parallel wrapper over several ranks, which knows only the parameters that it was given."""
    names = {each.__name__ for each in type(module).__mro__}
    parallel = not names.isdisjoint({*_REPLICATORS, "FSDPModule", "FullyShardedDataParallel"})
    return parallel and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def _inner_name(module: Any) -> str | None:
    for name in _INNER_NAMES:
        if name in module._modules:
            return name
    replicates = isinstance(module, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel))
    return "module" if replicates or type(module).__name__ in _REPLICATORS else None
