"""FP8 training. `precision="fp8"` turns it on; docs/fp8.md has the recipe."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim.optimizer import register_optimizer_step_post_hook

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
    cache.users += 1
    try:
        yield
    finally:
        hook.remove()
        cache.users -= 1
        if not cache.users:
            cache.casts.clear()
