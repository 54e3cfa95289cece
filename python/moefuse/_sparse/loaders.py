"""Meeting loaders that take a state dict's entries for parameters and buffers, which those of a layout are not.

As buffers they would be lost on the meta device, and DDP would broadcast them in every step.
"""

import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moefuse._sparse.layout import BlockSparseLayout
from moefuse._sparse.state import LAYOUT_KEYS, stored_layout

# What `set_model_state_dict` passes on for a key of the layout that its state dict lacks.
ABSENT = torch.empty((), device="meta")


class LayoutKeys(torch.nn.Module):
    """Lists a layout's keys for `set_model_state_dict`, which broadcasts and renames only those that modules list.

    It is the layer's child because tools such as Accelerate's hooks would look for the layer's own buffers by name.
    """

    def named_buffers(self, *_options: Any, **_named_options: Any) -> Iterator[tuple[str, Tensor]]:
        return ((key, ABSENT) for key in LAYOUT_KEYS)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return iter(())


class LentLayout:
    """The layout's entries in a layer's state dicts, which share memory with it as the parameters do.

    A loader that fills a state dict in place changes the layer's weights at once, but not its layout. This notices.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[np.int64]] = {}
        self._checksum = 0
        _LENT_LAYOUTS.add(self)

    def lend(self, layout: BlockSparseLayout, prefix: str) -> dict[str, Tensor]:
        arrays = stored_layout(layout)
        if not all(key in self._arrays and np.array_equal(self._arrays[key], arrays[key]) for key in arrays):
            self._arrays, self._checksum = arrays, layout.checksum
        vars(self).pop("was_overwritten", None)
        return {prefix + key: torch.from_numpy(array) for key, array in self._arrays.items()}

    def forget(self) -> None:
        self._arrays = {}
        vars(self).pop("was_overwritten", None)

    def is_overwritten(self) -> bool:
        """Whether the entries hold another layout. What an average over state dicts leaves in them is no layout."""
        if not self._arrays or (checksum := self._arrays["layout.checksum"].item()) == self._checksum:
            return False
        parts = (self._arrays[f"layout.{part}"].astype("<i8").tobytes() for part in ("shape", "block_size", "coords"))
        return bool(zlib.crc32(b"".join(parts)) == checksum)

    def require_intact(self) -> None:
        if is_traced := torch.compiler.is_compiling():
            _settle_for_tracing()
        if self.was_overwritten if is_traced else self.is_overwritten():
            raise RuntimeError(
                "this block-sparse layer's state dict was filled in place with weights of another layout. "
                "Pass it to load_state_dict or set_model_state_dict, which bring that layout."
            )

    def __getattr__(self, name: str) -> bool:
        """`was_overwritten`, which the guards of compiled code read at each call. A property would be traced."""
        if name != "was_overwritten":
            raise AttributeError(name)
        return self.is_overwritten()


_LENT_LAYOUTS: weakref.WeakSet[LentLayout] = weakref.WeakSet()


def _settle_for_tracing() -> None:
    """torch.compile runs this instead of tracing it, and then finds a plain attribute."""
    for lent in _LENT_LAYOUTS:
        vars(lent)["was_overwritten"] = lent.is_overwritten()


_settle_for_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
