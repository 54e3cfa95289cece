"""The autograd and fake kernels of the primitives behind `nn.QuantizedExperts`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from moefuse._library import Primitive, require_one_device

quantized_experts = Primitive("_quantized_experts")
_backward = Primitive("_quantized_experts_backward")


@quantized_experts.register_fake
def _fake_forward(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, scale: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    require_one_device(x=x, expert_ids=ids, expert_weights=weights, gate_up=gate_up)
    keep_h, slots = rest[-1], ids.numel()
    return (
        x.new_empty(x.shape),
        x.new_empty((slots if keep_h else 0, scale.shape[2])),
        x.new_empty(scale.shape[0] + 3 * slots, dtype=torch.int32),
    )


@_backward.register_fake
def _fake_backward(grad: Tensor, _h: Tensor, _plan: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, for_x, for_weights = rest
    return grad.new_empty(grad.shape if for_x else 0), weights.new_empty(weights.shape if for_weights else 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _x, _ids, *operands, _gate_up_bias, down_bias, shared = inputs[:10]
    *ctx.gating, ctx.shared_weight, ctx.int8_inputs, _keep_h = inputs[10:]
    _out, h, plan = output
    ctx.save_for_backward(h, plan, *operands, down_bias)
    ctx.shared_type = None if shared is None else shared.dtype
    ctx.mark_non_differentiable(h, plan)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    needs_x, _ids, needs_weights, *_frozen, needs_shared = ctx.needs_input_grad[:10]
    if grad is not None and (needs_x or needs_weights):
        if ctx.int8_inputs:
            raise RuntimeError("QuantizedExperts has no gradient with activation_bits=8; train with activation_bits=16")
        d_x, d_weights = _backward(grad, *ctx.saved_tensors, *ctx.gating, needs_x, needs_weights)
        grads[0], grads[2] = d_x if needs_x else None, d_weights if needs_weights else None
    if grad is not None and needs_shared:
        grads[9] = ctx.shared_weight * grad.to(ctx.shared_type)
    return tuple(grads)


def _refuse_second_derivative(*_arguments: Any) -> NoReturn:
    raise RuntimeError("QuantizedExperts has no second derivative")


quantized_experts.register_autograd(_differentiate, setup_context=_remember)
_backward.register_autograd(_refuse_second_derivative)
