"""The layer's operators, and their fake kernels."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer.activations import add_custom
from moefuse._layer.arguments import LEAVES, STACKS, ForwardOnly, Kept, Layer, split
from moefuse._library import Primitive, cast_type, is_transposed, refuse_second_derivative, require_one_device

forward = Primitive("_experts")
backward = Primitive("_experts_backward")
backward_into = Primitive("_experts_backward_into")  # It may write to `main_grad` buffers, and dh over h.
cast_weights = Primitive("_cast_weights")

_FIRST_PREPACKED_FORMAT = 6


def add_activation(name: str, gated: bool, namespace: str) -> None:
    """Makes known an activation whose layer has been loaded under this operator namespace."""
    number = add_custom(name, gated)
    for primitive in forward, backward, backward_into, cast_weights:
        primitive.take_from(namespace, number)


def sizes_of(layer: Layer) -> tuple[int, int, int]:
    """The numbers of experts, of rows and of columns in h."""
    if layer.gate_up.dim() != 3 and not layer.gate_up_format:
        raise ValueError(f"gate_up must have shape [E, 2I, H] or [E, I, H], but has {list(layer.gate_up.shape)}")
    is_prepacked = layer.gate_up_scale is not None and layer.gate_up_format & 15 >= _FIRST_PREPACKED_FORMAT
    outputs = layer.gate_up_scale.shape[2] if is_prepacked else layer.gate_up.shape[1]  # type: ignore[union-attr]
    rows = _slots(layer)
    if layer.max_rows is not None:
        # min(rows, max(max_rows, 1)), without a bare symbol in either: PyTorch 2.10 fails to estimate such a size.
        rows = torch.sym_min(rows - 1, torch.sym_max(layer.max_rows - 1, 0)) + 1
    return layer.gate_up.shape[0], rows, outputs * (1 if layer.up is None else 2)


def _slots(layer: Layer) -> int:
    return layer.x.shape[0] if layer.offs is not None or layer.expert_weights is None else layer.expert_weights.numel()


@forward.register_fake
def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, rest = split(arguments)
    more = ForwardOnly(*rest)
    fields = layer._asdict() | more._asdict()
    if layer.offs is not None:
        fields["row_weights"] = fields.pop("expert_weights")
    require_one_device(**{name: value for name, value in fields.items() if isinstance(value, Tensor)})
    x, dtype = layer.x, cast_type(layer.x, layer.autocast)
    experts, rows, width = sizes_of(layer)

    def thin(a: Tensor | None) -> Tensor:
        return x.new_empty((rows, 0 if a is None else a.shape[1]), dtype=dtype)

    return x.new_empty(x.shape, dtype=dtype), *Kept(
        h=x.new_empty((rows if more.keep_h else 0, width), dtype=dtype),
        plan=x.new_empty(experts + 3 * _slots(layer) if layer.offs is None else 0, dtype=torch.int32),
        gate_up_thin=thin(layer.gate_up_lora_a),
        down_thin=thin(layer.down_lora_a),
    )


@backward.register_fake
def fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, (_grad, _h, _plan, thin, _down_thin, *rest) = split(arguments)
    wanted, buffers = dict(zip(LEAVES, rest, strict=False)), dict(zip(STACKS, rest[len(LEAVES) :], strict=False))
    require_one_device(x=layer.x, **{f"{name}.main_grad": buffer for name, buffer in buffers.items()})

    def gradient(name: str) -> Tensor:
        leaf: Tensor = getattr(layer, name)
        if not wanted[name] or buffers.get(name) is not None:
            return thin.new_empty(0)
        if name not in STACKS and "lora" not in name:
            return leaf.new_empty(leaf.shape)
        dtype = thin.dtype if leaf.dtype == thin.dtype else torch.promote_types(thin.dtype, torch.float32)
        if is_transposed(leaf):
            return leaf.new_empty(leaf.mT.shape, dtype=dtype).mT
        return leaf.new_empty(leaf.shape, dtype=dtype)

    return tuple(map(gradient, LEAVES))


@backward_into.register_fake
def _fake_backward_into(*arguments: Any) -> tuple[Tensor | None, ...]:
    wanted = split(arguments)[1][1 + len(Kept._fields) :]
    return tuple(each if wants else None for each, wants in zip(fake_backward(*arguments), wanted, strict=False))


refuse_second_derivative(backward, "moe_experts")
