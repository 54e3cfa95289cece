"""The tensor that holds quantised experts. Pickles name this module."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from moefuse import quant
from moefuse.formats import _blocks, fp8_block, integers, mxfp4, nf4, nvfp4
from moefuse.formats._blocks import BITS, INT4, INT8, PREPACKED_INT4, PREPACKED_INT8, Layout, scale_values, spread
from moefuse.formats._columns import alternate, from_columns, to_columns

aten = torch.ops.aten

FORMATS = {"mxfp4": mxfp4.FORMAT, "nvfp4": nvfp4.FORMAT, "nf4": nf4.FORMAT, "fp8_block": fp8_block.FORMAT}
TENSORS = ("codes", "scale", "zero", "outer", "divisor")
_FLOAT_CODES = {_blocks.E2M1: mxfp4.decode, _blocks.NF4: nf4.decode, _blocks.E4M3: fp8_block.decode}
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class PackedWeights(Tensor):
    """A frozen stack of quantised matrices that has the shape, type and device of the float stack [E, out, in].

    `moe_experts` takes it in place of float weights, and `formats.quantize` makes one. It can be moved, copied, cast,
    pickled, sliced along E and made a Parameter. Any other operation raises: `dequantize` gives the values.

    A weight is (its code's value − zero) · (scale · outer), computed in float32. `format` is a `Layout` as an integer.
    """

    codes: Tensor  #: uint8 [E, out, in · bits / 8]
    scale: Tensor  #: [E, blocks of rows, blocks of columns], of a float type or E8M0 as uint8
    zero: Tensor | None  #: uint8 like scale; the middle code if absent
    outer: Any  #: None, or float32 [E, parts]
    divisor: Tensor | None  #: 1 / outer as a checkpoint stored it, kept so that saving gives the same bits
    format: int
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], dtype: torch.dtype, format: int, codes: Tensor, *_rest: Any, **_named: Any
    ) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        format: int,
        codes: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        outer: Tensor | None = None,
        divisor: Tensor | None = None,
        transposed: bool = False,
    ) -> None:
        self.codes, self.scale, self.zero, self.outer, self.divisor = codes, scale, zero, outer, divisor
        self.format, self.transposed = format, transposed

    def operand(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, int]:
        """What the kernels take: codes, scale, zero, outer and format."""
        if self.transposed:
            raise ValueError("packed weights must be passed as [E, out, in], but these are transposed: pass their .mT")
        if self.requires_grad:
            raise RuntimeError("packed weights are frozen, but requires_grad was set on these: train adapters instead")
        element = self.format & 15
        return self.codes, self.scale, self.zero, self.outer, element if element >= PREPACKED_INT8 else self.format

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float stack, in `dtype` or the apparent type."""
        if self.transposed:
            return self._transpose().dequantize(dtype).mT
        if is_sharded(self):
            return self._as_shard(self.to_local().dequantize(dtype))
        out = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        plain = self.with_activation_bits(16)
        element, *block, parts = Layout.from_int(plain.format)
        for e in range(len(out) if out.numel() and not out.is_meta else 0):
            for part, matrix in enumerate(out[e].chunk(parts)):
                codes, scale = plain.codes[e].chunk(parts)[part], scale_values(plain.scale[e].chunk(parts)[part])
                places: Any = (block, matrix.shape)
                if element in _FLOAT_CODES:
                    values = _FLOAT_CODES[element](codes)
                else:
                    zero = None if plain.zero is None else spread(plain.zero[e].chunk(parts)[part], *places)
                    values = integers.decode(codes, BITS[element], zero)
                matrix.copy_(values * spread(scale if plain.outer is None else scale * plain.outer[e, part], *places))
        return out

    @property
    def activation_bits(self) -> int:
        return 8 if self.format & 15 >= PREPACKED_INT8 else 16

    def with_activation_bits(self, activation_bits: int) -> "PackedWeights":
        """The same weights, in the order for the kernels that round their input to int8 (8) or that do not (16)."""
        if activation_bits not in (8, 16):
            raise ValueError(f"activation_bits must be 8 or 16, but is {activation_bits}")
        if activation_bits == self.activation_bits:
            return self
        if is_sharded(self):
            local = self.to_local().with_activation_bits(activation_bits)
            return local._map(lambda tensor: self._as_shard(tensor.clone()))  # It may be a view with other strides.
        layout = Layout.from_int(self.format)
        bits = BITS[layout.element]
        if activation_bits == 16:
            element = INT8 if bits == 8 else INT4
            codes, scale = from_columns(quant._plain(self.codes), self.scale, layout.parts)
        elif layout.element in (INT8, INT4) and self.zero is None and layout.block_rows == 1:
            if bits == 4 and self.codes.shape[1] % 8:
                raise ValueError(f"bits=4 with activation_bits=8 needs a multiple of 8 outputs, but has {self!r}")
            element = PREPACKED_INT8 if bits == 8 else PREPACKED_INT4
            columns, scale = to_columns(self.codes, scale_values(self.scale), bits, layout.parts)
            codes = quant.prepack(columns)
        else:
            raise ValueError(f"activation_bits=8 needs symmetric int8 or int4 weights, but these are {self.describe()}")
        format = layout._replace(element=element).to_int()
        return PackedWeights(self.shape, self.dtype, format, codes, scale, transposed=self.transposed)

    def tensors(self) -> dict[str, Tensor]:
        """The plain tensors inside, by attribute."""
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """What it really takes, and not what the floats would."""
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def to_local(self) -> "PackedWeights":
        """This rank's experts, where the tensors inside are DTensors."""
        return self._map(lambda tensor: tensor.to_local())  # type: ignore[attr-defined]

    def _as_shard(self, local: Tensor) -> Tensor:
        codes: Any = self.codes
        return codes.from_local(local, codes.device_mesh, codes.placements)  # type: ignore[no-any-return]

    def describe(self) -> str:
        """The format, in words."""
        element, rows, columns, _parts = Layout.from_int(self.format)
        for name, known in FORMATS.items():
            if (known.element, known.block, known.scale_type) == (element, (rows, columns), self.scale.dtype):
                return name
        code = {_blocks.E2M1: "fp4", _blocks.NF4: "nf4", _blocks.E4M3: "fp8"}.get(element, f"int{BITS[element]}")
        zero = "" if self.zero is None else " with zero points"
        return f"{code} in blocks of {rows} × {columns}{zero}" + ", for int8 activations" * (self.activation_bits == 8)

    def requires_grad_(self, mode: bool = True) -> Self:
        """Leaves it frozen, as `Module.requires_grad_` leaves a buffer."""
        return super().requires_grad_(False)  # type: ignore[return-value]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        # PyTorch's own would take the new shape, type and device, and keep the old values.
        if not isinstance(new, PackedWeights):
            raise _refusal("assigning float values to .data")
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update({name: getattr(new, name) for name in (*TENSORS, "format", "transposed")})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeights({self.describe()}, shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.activation_bits == 8:  # The prepacked order is free to change.
            return _prepacked, (self.with_activation_bits(16), isinstance(self, torch.nn.Parameter))
        return super().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, bool, torch.dtype]]:
        return list(self.tensors()), (self.format, self.transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, shape: Any, _strides: Any) -> "PackedWeights":
        format, transposed, dtype = context
        return PackedWeights(shape, dtype, format, **tensors, transposed=transposed)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if handler := _HANDLERS.get(func):
            result = handler(*args, **kwargs or {})
        else:  # In inference mode, composite operators arrive whole.
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            raise _refusal(str(func))
        return result

    def _map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "PackedWeights":
        tensors = {name: function(tensor) for name, tensor in self.tensors().items()}
        shape = (tensors["codes"].shape[0], *self.shape[1:])
        return PackedWeights(shape, dtype or self.dtype, self.format, **tensors, transposed=self.transposed)

    def _view(self, shape: Sequence[int], transposed: bool, tensors: dict[str, Tensor]) -> "PackedWeights":
        if torch.is_inference_mode_enabled() == self.is_inference():
            return PackedWeights(shape, self.dtype, self.format, **tensors, transposed=transposed)
        with torch.inference_mode(self.is_inference()):  # A view must be of its base's kind.
            return self._view(shape, transposed, tensors)

    def _alias(self) -> "PackedWeights":
        return self._view(self.shape, self.transposed, self.tensors())

    def _transpose(self, first: int = 1, second: int = 2) -> Any:
        if {first % 3, second % 3} != {1, 2}:
            return NotImplemented
        experts, rows, columns = self.shape
        return self._view((experts, columns, rows), not self.transposed, self.tensors())

    def _slice(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
        if dim % 3 or step != 1:
            return NotImplemented
        tensors = {name: tensor[start:end] for name, tensor in self.tensors().items()}
        return self._view((tensors["codes"].shape[0], *self.shape[1:]), self.transposed, tensors)

    def _split(self, size: int, dim: int = 0) -> Any:
        return NotImplemented if dim % 3 else [self._slice(0, at, at + size) for at in range(0, len(self), size)]

    def _converted(
        self, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **_options: Any
    ) -> Any:
        if dtype not in (None, *_FLOAT_TYPES):
            return NotImplemented
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking, copy=True), dtype)

    def _empty(self, dtype: torch.dtype | None = None, device: Any = None, **_options: Any) -> "PackedWeights":
        return self._map(lambda tensor: torch.empty_like(tensor, device=device), dtype)

    def _copy(self, source: Tensor, non_blocking: bool = False) -> Any:
        if not isinstance(self, PackedWeights) or not isinstance(source, PackedWeights):
            return NotImplemented
        if self._form() != source._form():
            raise RuntimeError(f"cannot copy {source!r} into {self!r}: their formats or layouts differ")
        for name, tensor in self.tensors().items():
            tensor.copy_(getattr(source, name), non_blocking)
        return self

    def _form(self) -> object:
        return self.format, self.transposed, {name: (each.dtype, each.shape) for name, each in self.tensors().items()}


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: PackedWeights._alias,
    aten.alias.default: PackedWeights._alias,
    aten.transpose.int: PackedWeights._transpose,
    aten.slice.Tensor: PackedWeights._slice,
    aten.split.Tensor: PackedWeights._split,
    aten.clone.default: PackedWeights._converted,
    aten._to_copy.default: PackedWeights._converted,
    aten.empty_like.default: PackedWeights._empty,
    aten.copy_.default: PackedWeights._copy,
}


def stored(weights: Any) -> Any:
    """The tensor that says where a stack of weights lies. Of sharded ones it is a DTensor."""
    return weights.codes if isinstance(weights, PackedWeights) else weights


def is_sharded(weights: Any) -> bool:
    return hasattr(stored(weights), "device_mesh")


def kernel_order(gate_up: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Options of `moe_experts`, changed to suit weights for int8 activations, whose gate and up columns alternate."""
    if not isinstance(gate_up, PackedWeights) or gate_up.format & 15 < PREPACKED_INT8 or gate_up.format >> 4 & 15 == 1:
        return options
    bias = options.get("gate_up_bias")
    return options | {"interleaved": True, "gate_up_bias": None if bias is None else alternate(bias)}


def _refusal(operation: str) -> RuntimeError:
    return RuntimeError(
        f"PackedWeights are frozen and quantised, and do not support {operation}. Only moefuse's layer computes with "
        "them, which in Transformers is experts_implementation='moefuse'. For float weights, as merging adapters "
        "needs, call .dequantize() on them or on their model. Under FSDP, name them in ignored_params."
    )


def _prepacked(plain: PackedWeights, is_parameter: bool) -> Tensor:
    packed = plain.with_activation_bits(8)
    return torch.nn.Parameter(packed) if is_parameter else packed


torch.serialization.add_safe_globals([PackedWeights, _prepacked])
