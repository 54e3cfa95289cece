"""The quantised matrices of a checkpoint: reading them into `PackedWeights`, and writing them back bit for bit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moefuse.formats._blocks import BITS, Layout
from moefuse.formats.packed import PackedWeights
from moefuse.integrations._quantized.storage import Header, Storage, reinterpret

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Files:
    """A checkpoint's safetensors files, as one."""

    def __init__(self, paths: Sequence[str] | None) -> None:
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError(f"moefuse reads quantised checkpoints from safetensors files, but got {paths}")
        self.headers: dict[str, Header] = {}
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
            for key in file.keys():  # noqa: SIM118
                piece, self._files[key] = file.get_slice(key), file
                self.headers[key] = Header(_TYPES.get(piece.get_dtype(), piece.get_dtype()), tuple(piece.get_shape()))

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor


@dataclass
class Stored:
    """Matrices [n, k] that are all stored in one way, and that make up one stack [experts, n · parts, k].

    Each of the `stems` names a matrix, expert by expert and part by part. If `stacked`, one names them all.
    """

    stems: list[str]
    shape: tuple[int, int, int]
    layout: Layout
    #: Those of the first stem's fields. The others' are the same.
    headers: dict[str, Header]
    #: Gives the storage, which holds closures, anew. That keeps a model that has this picklable.
    storage: Callable[[], Storage]
    stacked: bool = False
    #: The keys beside the fields, and once read their tensors, which are saved again.
    others: dict[str, Tensor | None] = field(default_factory=dict)

    def keys(self) -> list[str]:
        return [*(stem + suffix for stem in self.stems for suffix in self.headers), *self.others]

    def empty(self, dtype: torch.dtype, device: Any) -> PackedWeights:
        experts, rows, columns = self.shape
        scales = self.layout.scale_shape(rows, columns)
        forms = {
            "codes": (torch.uint8, (rows, columns * BITS[self.layout.element] // 8)),
            "zero": (torch.uint8, scales),
            **dict.fromkeys(("outer", "divisor"), (torch.float32, (self.layout.parts,))),
        }
        tensors = {}
        for suffix, each in self.storage().fields.items():
            stored_type: Any = self.headers[suffix].dtype
            scale_type = torch.uint8 if stored_type == torch.float8_e8m0fnu else stored_type
            part_type, shape = forms.get(each.part, (scale_type, scales))
            tensors[each.part] = torch.empty((experts, *shape), dtype=part_type, device=device)
        if "divisor" in tensors:
            tensors["outer"] = torch.empty_like(tensors["divisor"])
        return PackedWeights(self.shape, dtype, self.layout.to_int(), **tensors, transposed=False)

    def read(self, source: Callable[[str], Tensor], dtype: torch.dtype, device: Any) -> PackedWeights:
        """It holds one matrix beside the result."""
        storage, packed = self.storage(), self.empty(dtype, device)
        for key in self.others:
            tensor = self.others[key] = source(key).clone()
            if (constant := storage.constant("." + key.rpartition(".")[2])) and not constant.holds(tensor):
                raise ValueError(f"moefuse cannot read this checkpoint: {key} {constant.complaint}")
        for suffix, each in storage.fields.items():
            keys = [stem + suffix for stem in self.stems]
            matrices = zip(keys * len(packed), source(keys[0]), strict=True) if self.stacked else _each(keys, source)
            for place, (key, matrix) in zip(self._places(packed, each.part), matrices, strict=True):
                try:
                    place.copy_(reinterpret(each.read(matrix.to(device)), place.dtype, place.shape))
                except ValueError as error:
                    raise ValueError(f"moefuse cannot read {key}: {error}") from error
        if packed.divisor is not None:
            packed.outer = 1 / packed.divisor
        return packed

    def require_fit(self, name: str, packed: PackedWeights) -> None:
        """Its tensors may have been replaced since they were read."""
        like = self.empty(packed.dtype, "meta")
        if like._form() != packed._form():
            raise ValueError(f"{name} is now {packed!r}, and cannot be saved as the checkpoint's {like!r}")

    def write(self, packed: PackedWeights) -> dict[str, Tensor]:
        """The checkpoint's tensors, on the CPU."""
        tensors = {key: tensor for key, tensor in self.others.items() if tensor is not None}
        for suffix, each in self.storage().fields.items():
            header: Any = self.headers[suffix]
            stored = [torch.empty(header.shape, dtype=header.dtype, device="cpu") for _ in self.stems]
            matrices = stored[0] if self.stacked else stored
            for matrix, place in zip(matrices, self._places(packed, each.part), strict=True):
                matrix.copy_(reinterpret(each.write(place), matrix.dtype, matrix.shape))
            tensors |= {stem + suffix: tensor for stem, tensor in zip(self.stems, stored, strict=True)}
        return tensors

    def _places(self, packed: PackedWeights, part: str) -> list[Tensor]:
        """Where each matrix has its share of one of the stack's tensors."""
        parts = 1 if self.stacked else self.layout.parts
        return [place for expert in getattr(packed, part) for place in expert.chunk(parts)]


def _each(keys: list[str], source: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    return ((key, source(key)) for key in keys)
