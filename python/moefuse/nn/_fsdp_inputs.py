"""Keeps FSDP2's mixed precision from narrowing the routing weights."""

from collections.abc import Callable
from typing import Any

import torch


class TakesRoutingWeights(torch.nn.Module):
    """A module that is called with x, ids and weights.

    FSDP2 casts a unit's inputs in a hook that precedes all others. But it gives the unit a class of its own, whose call
    can come before that, at no cost to any other.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "_get_fsdp_state"):
            cls.__call__ = _sparing(cls.__call__)  # type: ignore[method-assign]


def spare_routing_weights(module: torch.nn.Module) -> None:
    if hasattr(type(module), "_get_fsdp_state"):
        from moefuse.distributed import _fsdp

        _fsdp.spare_routing_weights(module)


def _sparing(call: Callable[..., Any]) -> Callable[..., Any]:
    def sparing_call(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        spare_routing_weights(module)
        return call(module, *arguments, **options)

    return sparing_call
