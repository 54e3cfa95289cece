"""Lets the experts layer take DTensor weights, at no cost in import time to programs that have none."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from moefuse.formats.packed import is_sharded

Layer = TypeVar("Layer", bound=Callable[..., Tensor])


def accepts_sharded_weights(layer: Layer) -> Layer:
    """With DTensor weights, `layer` runs on each rank's own experts, and the tokens travel there and back."""

    @functools.wraps(layer)
    def anywhere(x: Any, expert_ids: Any, expert_weights: Any, gate_up: Any, down: Any, **options: Any) -> Tensor:
        if not is_sharded(gate_up):
            return layer(x, expert_ids, expert_weights, gate_up, down, **options)
        from moefuse.distributed._layer import run_sharded

        out: Tensor = run_sharded(layer, x, expert_ids, expert_weights, gate_up=gate_up, down=down, **options)
        return out

    return cast(Layer, anywhere)
