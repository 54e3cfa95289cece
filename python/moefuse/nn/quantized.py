"""Frozen experts on quantised weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from moefuse._layer.activations import ACTIVATIONS
from moefuse._layer.experts import moe_experts
from moefuse.formats import PackedWeights, quantize
from moefuse.formats.packed import is_sharded, kernel_order
from moefuse.nn._adapted import accept_wrapped_keys
from moefuse.nn._float_experts import read_experts
from moefuse.nn._fsdp_inputs import TakesRoutingWeights
from moefuse.nn._quantized_state import header, require_like, saved_options, saved_version, take_version_1
from moefuse.nn.experts import Experts

_STACKS = ("gate_up_proj", "down_proj")
_GATING = ("activation", "interleaved", "limit", "alpha")
_OPTIONS = ("format", "bits", "group_size", "activation_bits", *_GATING)


class QuantizedExperts(TakesRoutingWeights):
    """`Experts` on frozen weights in a `format`, or on integers of `bits` bits with a scale for each `group_size`.

    With `activation_bits=16`, gradients reach x, the routing weights and adapters. With 8, the input of each product is
    rounded to int8 by token, and there are no gradients. A new module holds zeros, for `load_state_dict` to replace;
    see `from_float`. Unless `interleaved` is given, it takes the state dict's order of gate and up.
    """

    # The buffers are the plain tensors inside the two `PackedWeights`, which DDP can broadcast. Their scales are kept
    # as integers, which `.to(dtype)` leaves alone.
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bits: int | None = None,
        group_size: int | None = None,
        activation_bits: int = 16,
        *,
        format: str | None = None,
        activation: str = "swiglu",
        bias: bool = False,
        interleaved: bool | None = None,
        limit: float | None = None,
        alpha: float = 1.702,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if precision not in (None, "fp8"):
            raise ValueError(f"precision must be None or 'fp8', but is {precision!r}")
        # It checks the other options, and has the shapes.
        model = Experts(num_experts, hidden_size, intermediate_size, activation=activation, limit=limit, device="meta")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.format, self.bits, self.group_size, self.activation_bits = format, bits, group_size, activation_bits
        self.activation, self.interleaved, self.limit, self.alpha = activation, bool(interleaved), limit, alpha
        self.precision, self.dtype = precision, dtype or torch.get_default_dtype()
        self._order_is_open = interleaved is None
        self._forms: dict[str, tuple[tuple[int, ...], int, torch.dtype]] = {}

        for name in _STACKS:
            weights = getattr(model, name)
            self._hold(
                name,
                _zeros_like(self._quantize(name, weights), torch.get_default_device() if device is None else device),
            )
            zeros = torch.zeros(weights.shape[:2], dtype=dtype, device=device) if bias else None
            self.register_buffer(f"{name}_bias", zeros)

    @classmethod
    @torch.no_grad()
    def from_float(
        cls,
        experts: torch.nn.Module,
        bits: int | None = None,
        group_size: int | None = None,
        activation_bits: int = 16,
        *,
        format: str | None = None,
        precision: str | None = None,
    ) -> Self:
        """Quantises `Experts`, or the experts module of a Transformers model, which stays as it is.

        By default it keeps the `precision` of `Experts`.
        """
        if precision is None and activation_bits == 16:
            precision = getattr(experts, "precision", None)
        options, (gate_up, down), biases = read_experts(experts)
        options = {"interleaved": False, "format": format, "precision": precision} | options
        experts_count, hidden, inner = down.shape
        form = (bits, group_size, activation_bits)
        module = cls(experts_count, hidden, inner, *form, **options, device="meta", dtype=down.dtype)
        for name, weights, bias in zip(_STACKS, (gate_up, down), biases, strict=True):
            module._hold(name, module._quantize(name, weights))
            setattr(module, f"{name}_bias", None if bias is None else bias.detach().clone())
        return module.train(experts.training)

    @property
    def gate_up_proj(self) -> PackedWeights:
        return self._stack("gate_up_proj")

    @property
    def down_proj(self) -> PackedWeights:
        return self._stack("down_proj")

    # `torch.distributed.checkpoint` looks up each key of a state dict as an attribute.
    format_version = property(lambda self: self._header()["format_version"])
    options = property(lambda self: self._header()["options"])

    def dequantize(self) -> Experts:
        """Float experts with the values that this module computes with."""
        sizes = (self.num_experts, self.hidden_size, self.intermediate_size)
        experts = Experts(
            *sizes, **{name: getattr(self, name) for name in _GATING}, precision=self.precision, device="meta"
        )
        for name in _STACKS:
            setattr(experts, name, torch.nn.Parameter(self._stack(name).dequantize()))
            if (bias := getattr(self, f"{name}_bias")) is not None:
                setattr(experts, f"{name}_bias", torch.nn.Parameter(bias.to(self.dtype, copy=True)))
        return experts.train(self.training)

    def reset_parameters(self) -> None:
        raise RuntimeError(
            "QuantizedExperts have no initial values: load a state dict, or initialise before quantising"
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        shared: Tensor | None = None,
        shared_weight: float = 1.0,
        **lora: Any,
    ) -> Tensor:
        """Send each token of x [..., H] to its experts `ids` [..., k], and sum their outputs by `weights` [..., k]."""
        gate_up = self.gate_up_proj
        order = kernel_order(gate_up, {"gate_up_bias": self.gate_up_proj_bias, "interleaved": self.interleaved})
        if self.precision is not None:
            lora["precision"] = self.precision
        return moe_experts(
            x,
            ids,
            weights,
            gate_up,
            self.down_proj,
            down_bias=self.down_proj_bias,
            activation=self.activation,
            limit=self.limit,
            alpha=self.alpha,
            shared=shared,
            shared_weight=shared_weight,
            **order,
            **lora,
        )

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", *_OPTIONS, "precision")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) is not None)

    def _header(self) -> dict[str, Tensor]:
        return header({name: getattr(self, name) for name in _OPTIONS})

    def _parts(self, name: str) -> int:
        return 2 if name == "gate_up_proj" and ACTIVATIONS[self.activation] and not self.interleaved else 1

    def _quantize(self, name: str, weights: Tensor) -> PackedWeights:
        return quantize(weights, self.format, bits=self.bits, group_size=self.group_size, parts=self._parts(name))

    def _hold(self, name: str, packed: PackedWeights) -> None:
        packed = packed.with_activation_bits(self.activation_bits)
        self._forms[name] = (tuple(packed.shape), packed.format, packed.scale.dtype)
        self.register_buffer(f"{name}_outer", None)
        for part, tensor in packed.tensors().items():
            self.register_buffer(f"{name}_{part}", _as_integers(tensor))

    def _stack(self, name: str) -> PackedWeights:
        shape, format, scale_type = self._forms[name]
        codes, scale, outer = (getattr(self, f"{name}_{part}") for part in ("codes", "scale", "outer"))
        outer = None if outer is None else outer.view(torch.float32)
        return PackedWeights(shape, self.dtype, format, codes, scale.view(scale_type), None, outer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.down_proj.device)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        entries = self._header()
        for name in _STACKS:
            packed = self._stack(name)
            if self.activation_bits == 8:  # The plain order is a copy, and on the GPU it would double the weights.
                packed = packed.to("meta" if packed.is_meta else "cpu").with_activation_bits(16)  # type: ignore[attr-defined]
            entries |= {f"{name}_{part}": tensor for part, tensor in packed.tensors().items()}
            if (bias := getattr(self, f"{name}_bias")) is not None:
                entries[f"{name}_bias"] = bias
        destination.update({prefix + key: tensor for key, tensor in entries.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        accept_wrapped_keys(self, state_dict, prefix)
        version = saved_version(state_dict, prefix)
        if version == 1:
            stacks = {name: take_version_1(state_dict, prefix + name, self._stack(name)) for name in _STACKS}
        elif any(key.startswith(prefix) for key in state_dict):
            stacks = self._take_version_2(state_dict, prefix)
        else:
            stacks = {}
        for name, packed in stacks.items():
            tensors = packed.with_activation_bits(self.activation_bits).tensors()
            state_dict |= {f"{prefix}{name}_{part}": _as_integers(tensor) for part, tensor in tensors.items()}
        for key in "format_version", "options":
            state_dict.pop(prefix + key, None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _take_version_2(self, state_dict: dict[str, Any], prefix: str) -> dict[str, PackedWeights]:
        saved, own = saved_options(state_dict, prefix), {name: getattr(self, name) for name in _OPTIONS}
        if self._order_is_open and not is_sharded(self.gate_up_proj):
            own["interleaved"] = saved["interleaved"]
        if differing := [name for name in _OPTIONS if saved[name] != own[name]]:
            theirs, ours = (", ".join(f"{name}={each[name]!r}" for name in differing) for each in (saved, own))
            raise RuntimeError(f"{prefix or 'the '}experts were saved with {theirs}, but this module has {ours}")
        sizes = (self.num_experts, self.hidden_size, self.intermediate_size)
        saved["activation_bits"] = 16  # The order of the codes in a state dict.
        model, stacks = QuantizedExperts(*sizes, **saved, device="meta"), {}
        for name in _STACKS:
            like, tensors = model._stack(name), {}
            for part, wanted in like.tensors().items():
                if (key := f"{prefix}{name}_{part}") not in state_dict:
                    raise RuntimeError(f"the state dict lacks {key}")
                require_like(key, state_dict[key], wanted.dtype, wanted.shape, self.extra_repr())
                tensors[part] = state_dict[key]
            stacks[name] = PackedWeights(like.shape, self.dtype, like.format, **tensors)
        if self.interleaved != saved["interleaved"]:  # The scales' shapes depend on it.
            self._hold("gate_up_proj", _zeros_like(model.gate_up_proj, self.gate_up_proj.device))
        self.interleaved, self._order_is_open = saved["interleaved"], False
        return stacks


def _zeros_like(packed: PackedWeights, device: Any) -> PackedWeights:
    """Zero scales make zero weights. E8M0 has none, but there the code 0 is zero."""
    return packed._map(lambda tensor: torch.zeros_like(tensor, device=device))


def _as_integers(tensor: Tensor) -> Tensor:
    return tensor.view({torch.float32: torch.int32, torch.float8_e4m3fn: torch.uint8}.get(tensor.dtype, tensor.dtype))
