"""What `torch.utils.flop_counter.FlopCounterMode` counts for each operator that multiplies matrices.

As for PyTorch's own, it follows from the shapes: a skipped slot counts, up to `max_rows`, and recomputation
inside a kernel does not.
"""

from typing import Any

from torch import Tensor

from moefuse._layer import casts, operators, traced_main_grad
from moefuse._layer.activations import is_gated
from moefuse._layer.arguments import LEAVES, Kept, Layer, split
from moefuse._products import addmm, finalize, grouped
from moefuse._sparse import matmul as sparse

#: The operators of forward passes.
FORWARD = [operators.forward, casts.traced_forward, traced_main_grad.forward]
FORWARD += [grouped._grouped_mm, addmm._grouped_addmm, finalize._finalize, sparse._matmul]


def _projections(layer: Layer) -> dict[str, tuple[int, int, int]]:
    """Inputs, outputs and the adapter's rank."""
    hidden, width = layer.x.shape[-1], operators.sizes_of(layer)[2]
    inner = width // 2 if is_gated(layer.activation) else width
    first, second = (0 if a is None else a.shape[1] for a in (layer.gate_up_lora_a, layer.down_lora_a))
    return {"gate_up": (hidden, width, first), "down": (inner, hidden, second)}


def _layer(*arguments: Any, out_val: Any) -> int:
    layer, _ = split(arguments)
    weights = sum(
        inputs * outputs + rank * (inputs + outputs) for inputs, outputs, rank in _projections(layer).values()
    )
    return 2 * operators.sizes_of(layer)[1] * weights


def _layer_backward(*arguments: Any, out_val: Any) -> int:
    layer, rest = split(arguments)
    wanted = dict(zip(LEAVES, rest[1 + len(Kept._fields) :], strict=False))
    has_dh = rest[1] is None and rest[-2] is None  # It was given neither h nor a spent one.
    dgrad = {
        "gate_up": wanted["x"] or (layer.scale_inputs and wanted["expert_weights"]),
        "down": not has_dh and any(wants for name, wants in wanted.items() if not name.startswith("down")),
    }
    halves = {
        "gate_up": wanted["gate_up"] + wanted["gate_up" if layer.up is None else "up"],
        "down": 2 * wanted["down"],
    }
    for_each_slot = 0
    for name, (inputs, outputs, rank) in _projections(layer).items():
        for_a, for_b = wanted[f"{name}_lora_a"], wanted[f"{name}_lora_b"]
        for_each_slot += inputs * outputs * (2 * dgrad[name] + halves[name])
        for_each_slot += 2 * rank * (inputs * (dgrad[name] + for_a) + outputs * ((dgrad[name] or for_a) + for_b))
    return operators.sizes_of(layer)[1] * for_each_slot


def _product(a: Tensor, b: Tensor, *_rest: Any, out_val: Any) -> int:
    """Groups split one of M, N and K, unless both operands are batched."""
    return 2 * (a.shape[0] if a.dim() == b.dim() == 3 else 1) * a.shape[-2] * a.shape[-1] * b.shape[-1]


def _accumulation(_source: Tensor, *arguments: Any, out_val: Any) -> int:
    return _product(*arguments, out_val=out_val)


def _finalize(x: Tensor, *_rest: Any, out_val: Any) -> int:
    return 2 * x.numel() * int(out_val[0].shape[1])


def _finalize_backward(grad: Tensor, x: Tensor, *rest: Any, out_val: Any) -> int:
    for_x, for_w, _for_bias = rest[-3:]
    return 2 * x.numel() * grad.shape[1] * (bool(for_x) + bool(for_w))


def _sparse(x: Tensor, sizes: list[int], features: int) -> int:
    _inputs, _outputs, blocks, size = sizes
    return 2 * (x.numel() // max(features, 1)) * blocks * size * size


def _sparse_product(x: Tensor, *rest: Any, out_val: Any) -> int:
    sizes, feature_axis, _transposed = rest[-3:]
    return _sparse(x, sizes, x.shape[feature_axis])


def _sparse_wgrad(xs: list[Tensor], *rest: Any, out_val: Any) -> int:
    return sum(_sparse(x, rest[-4], rest[-4][0]) for x in xs)


def _sparse_accumulation(_out: Tensor, *arguments: Any, out_val: Any) -> int:
    return _sparse_wgrad(*arguments, out_val=out_val)


for _primitive in operators.forward, casts.traced_forward, traced_main_grad.forward:
    _primitive.register_flops(_layer)
for _primitive in operators.backward, operators.backward_into, casts.traced_backward, traced_main_grad.backward:
    _primitive.register_flops(_layer_backward)
grouped._grouped_mm.register_flops(_product)
addmm._grouped_addmm.register_flops(_accumulation)
addmm._grouped_addmm_.register_flops(_accumulation)
finalize._finalize.register_flops(_finalize)
finalize._finalize_backward.register_flops(_finalize_backward)
sparse._matmul.register_flops(_sparse_product)
sparse._grads.register_flops(_sparse_wgrad)
sparse._weight_grad_.register_flops(_sparse_accumulation)
