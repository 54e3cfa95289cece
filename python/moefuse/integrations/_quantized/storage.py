"""A description of how a file holds one quantised matrix, from which it is checked, read and written."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.formats._blocks import Layout

Shape = tuple[int, ...]


class Header(NamedTuple):
    """What a file says of a tensor. A type that no scheme uses stays the file's name for it."""

    dtype: torch.dtype | str
    shape: Shape


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Field(NamedTuple):
    """A tensor that becomes the attribute `part` of `PackedWeights`.

    `read` gives that attribute's bytes in their order, of any type and shape. `write` takes the attribute, and gives
    the stored bytes likewise.
    """

    part: str
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[Shape, ...]
    read: Callable[[Tensor], Tensor] = _unchanged
    write: Callable[[Tensor], Tensor] = _unchanged


class Constant(NamedTuple):
    """A tensor that may be absent, and that must otherwise pass a test, since decoding does not use it."""

    holds: Callable[[Tensor], bool]
    complaint: str


#: Serving engines round activations and caches by these. moefuse does not round them.
_UNUSED = ("input_scale", "input_global_scale", "input_zero_point", "output_scale", "activation_scale")
_UNUSED_SUFFIXES = {f"{joint}{name}" for name in (*_UNUSED, "k_scale", "v_scale") for joint in "._"}

ZEROS = Constant(lambda tensor: not tensor.float().any(), "is not zero, and the model has no place for it")


class Storage(NamedTuple):
    """One way to store a matrix. Its tensors are known by what follows the matrix's own name in their keys."""

    layout: Layout
    fields: Mapping[str, Field]
    constants: Mapping[str, Constant] = {}

    def constant(self, suffix: str) -> Constant | None:
        return ZEROS if suffix == ".bias" else self.constants.get(suffix)

    def faults(self, stem: str, found: Mapping[str, Header], lead: Shape = ()) -> list[str]:
        """What keeps these tensors from being such a matrix, or with `lead` a stack of them."""
        faults = []
        for suffix, field in self.fields.items():
            shapes = [(*lead, *shape) for shape in field.shapes]
            if suffix not in found:
                faults.append(f"{stem}{suffix} is missing")
            elif found[suffix].dtype not in field.dtypes or found[suffix].shape not in shapes:
                wanted = f"{' or '.join(map(str, field.dtypes))} {list(shapes[0])}"
                faults.append(f"{stem}{suffix} must be {wanted}, but is {found[suffix][0]} {list(found[suffix][1])}")
        others = [suffix for suffix in found if suffix not in self.fields and suffix not in _UNUSED_SUFFIXES]
        return faults + [f"{stem}{each} is not part of the scheme" for each in others if not self.constant(each)]


def reinterpret(tensor: Tensor, dtype: torch.dtype, shape: Shape) -> Tensor:
    return tensor.contiguous().view(-1).view(dtype).view(shape)
