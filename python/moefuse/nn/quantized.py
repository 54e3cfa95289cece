"""Frozen experts on int8 or int4 weights, and the conversion of a model's experts to them."""

from typing import Any, Self

import torch
from torch import Tensor

from moefuse import quant
from moefuse._layer.experts import ACTIVATIONS
from moefuse._layer.quantized import quantized_experts
from moefuse._library import autocast_type, cast_type, require_tensors
from moefuse._limits import require_few_slots
from moefuse.nn._float_experts import is_experts, read_experts
from moefuse.nn._quantized_lora import adapted_forward
from moefuse.nn.experts import Experts

FORMAT_VERSION = 1
_WEIGHTS = ("gate_up_proj", "down_proj")
_SCALES = ("gate_up_proj_scale", "down_proj_scale")


class QuantizedExperts(torch.nn.Module):
    """`Experts` on weights of `bits` bits, with a scale for each column or for each `group_size` rows of a column.

    With `activation_bits=16`, gradients reach x and the routing weights. With 8, the input of each product is rounded
    to int8 by token, and there are no gradients. A new module holds zeros, for `load_state_dict` to replace; see
    `from_float`. docs/quantization.md describes the state dict.
    """

    # The weights are prepacked. The scales are kept as the bits of float32, which `.to(dtype)` leaves alone.
    gate_up_proj: Tensor
    gate_up_proj_scale: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj: Tensor
    down_proj_scale: Tensor
    down_proj_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bits: int,
        group_size: int | None = None,
        activation_bits: int = 16,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        limit: float | None = None,
        alpha: float = 1.702,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation_bits not in (8, 16):
            raise ValueError(f"activation_bits must be 8 or 16, but is {activation_bits}")
        # It checks the other options, and has the shapes.
        model = Experts(num_experts, hidden_size, intermediate_size, activation=activation, limit=limit, device="meta")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.bits, self.group_size, self.activation_bits = bits, group_size, activation_bits
        self.activation, self.limit, self.alpha = activation, limit, alpha
        # Adapters follow the float experts, so that they can be moved between the two.
        self._float_names: tuple[str, ...] = _WEIGHTS
        self._float_in_halves = ACTIVATIONS[activation]

        for name in _WEIGHTS:
            _, width, depth = getattr(model, name).shape
            quant._check_format(name, depth, width, bits, group_size)
            words, word_type = (width, torch.int8) if bits == 8 else (width // 8, torch.int32)
            zero = torch.zeros((), dtype=word_type, device=device)
            groups = depth // group_size if group_size else 1
            self.register_buffer(name, quant.prepack(zero.expand(num_experts, depth, words)))
            self.register_buffer(f"{name}_scale", zero.new_zeros((num_experts, groups, width), dtype=torch.int32))
            self.register_buffer(
                f"{name}_bias", torch.zeros(num_experts, width, dtype=dtype, device=device) if bias else None
            )
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION, dtype=torch.int32, device=device))

    @classmethod
    @torch.no_grad()
    def from_float(
        cls, experts: torch.nn.Module, bits: int, group_size: int | None = None, activation_bits: int = 16
    ) -> Self:
        """Quantises `Experts`, or the experts module of a Transformers model, which stays as it is."""
        options, (gate_up, down), biases = read_experts(experts)
        in_halves = not options.pop("interleaved", False) and ACTIVATIONS[options["activation"]]
        sizes = (len(down), down.shape[1], down.shape[2])
        module = cls(*sizes, bits, group_size, activation_bits, **options, device="meta")
        module._float_names = tuple(name for name, _ in experts.named_parameters() if not name.endswith("_bias"))
        module._float_in_halves = in_halves
        for name, weight, bias in zip(_WEIGHTS, (gate_up, down), biases, strict=True):
            columns = torch.arange(weight.shape[1], device=weight.device)
            if in_halves and name == "gate_up_proj":
                columns = columns.view(2, sizes[2]).T.flatten()
            integers, scale = quant.quantize_weight(weight[:, columns].mT, bits, group_size)
            setattr(module, name, quant.prepack(integers))
            setattr(module, f"{name}_scale", (scale if group_size else scale[:, None]).view(torch.int32))
            setattr(module, f"{name}_bias", None if bias is None else bias[:, columns])
        module.format_version = torch.tensor(FORMAT_VERSION, dtype=torch.int32, device=down.device)
        return module.train(experts.training)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        shared: Tensor | None = None,
        shared_weight: float = 1.0,
        **lora: Tensor,
    ) -> Tensor:
        """Send each token of x [..., H] to its experts `ids` [..., k], and sum their outputs by `weights` [..., k]."""
        require_tensors(x=x, ids=ids, weights=weights)
        require_few_slots("expert_ids", ids)
        if lora:
            return adapted_forward(self, x, ids, weights, shared, shared_weight, **lora)
        keep_h = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad) and self.activation_bits == 16
        out: Tensor = quantized_experts(
            x.to(cast_type(x, autocast_type(x))),
            ids,
            weights,
            *(self.gate_up_proj, self.gate_up_proj_scale.view(torch.float32)),
            *(self.down_proj, self.down_proj_scale.view(torch.float32)),
            *(self.gate_up_proj_bias, self.down_proj_bias, shared),
            *(self.activation, self.limit, self.alpha, shared_weight, self.activation_bits == 8, keep_h),
        )[0]
        return out

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            # The plain form is a copy, and on the GPU it would double the weights.
            buffer = buffer if buffer.is_meta else buffer.cpu()
            destination[prefix + name] = _as_saved(name, buffer)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        version = state_dict.get(prefix + "format_version")
        if version is not None and not version.is_meta and int(version) > FORMAT_VERSION:
            raise RuntimeError(
                f"{prefix}format_version is {int(version)}, but this moefuse reads quantised experts up to version "
                f"{FORMAT_VERSION}. Upgrade moefuse to load them."
            )
        for name in (*_WEIGHTS, *_SCALES):
            if (saved := state_dict.get(prefix + name)) is None:
                continue
            wanted = _as_saved(name, getattr(self, name).to("meta"))
            if (saved.dtype, saved.shape) != (wanted.dtype, wanted.shape):
                raise RuntimeError(
                    f"{prefix}{name} must be {wanted.dtype} {list(wanted.shape)} for {self.extra_repr()}, "
                    f"but is {saved.dtype} {list(saved.shape)}"
                )
            state_dict[prefix + name] = quant.prepack(saved) if name in _WEIGHTS else saved.view(torch.int32)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        names = (
            "num_experts",
            "hidden_size",
            "intermediate_size",
            "bits",
            "group_size",
            "activation_bits",
            "activation",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class _TransformersExperts(QuantizedExperts):
    """Takes the arguments, and gives the type, that a Transformers model expects of its experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **lora: Any) -> Tensor:  # type: ignore[override]
        return super().forward(hidden_states, top_k_index, top_k_weights, **lora).to(hidden_states.dtype)


def quantize_experts(
    model: torch.nn.Module, bits: int, group_size: int | None = None, activation_bits: int = 16
) -> None:
    """Replaces every `Experts`, and every experts module of Transformers, inside `model` by `QuantizedExperts`.

    If any of them cannot be converted, none is. Each one's float weights are let go before the next is quantised.
    """
    names = [name for name, module in model.named_modules(remove_duplicate=False) if name and is_experts(module)]
    if not names:
        raise ValueError(
            f"{type(model).__name__} holds no float experts. "
            "For a module that is itself the experts, use QuantizedExperts.from_float."
        )
    places: dict[int, list[str]] = {}  # A module may be used in several.
    for name in names:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
        _check_convertible(model.get_submodule(name), bits, group_size)
    for same in places.values():
        experts = model.get_submodule(same[0])
        kind = QuantizedExperts if isinstance(experts, Experts) else _TransformersExperts
        quantized = kind.from_float(experts, bits, group_size, activation_bits)
        for name in same:
            model.set_submodule(name, quantized)


def _as_saved(name: str, buffer: Tensor) -> Tensor:
    return quant._plain(buffer) if name in _WEIGHTS else buffer.view(torch.float32) if name in _SCALES else buffer


def _check_convertible(experts: torch.nn.Module, bits: int, group_size: int | None) -> None:
    for name, weight in zip(_WEIGHTS, read_experts(experts)[1], strict=True):
        quant._check_format(name, weight.shape[2], weight.shape[1], bits, group_size)
