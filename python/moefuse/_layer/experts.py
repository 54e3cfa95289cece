"""The experts layer: its public function, and the autograd and fake kernels of its primitives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._layer.main_grad import MainGrad
from moefuse._layer.sharding import accepts_sharded_weights
from moefuse._library import (
    Primitive,
    autocast_type,
    cast_type,
    is_transposed,
    publish,
    refuse_second_derivative,
    require_one_device,
    require_tensors,
)
from moefuse._limits import MAX_RANK, require_limit

#: Each activation's name, and whether it is gated.
ACTIVATIONS = dict.fromkeys(("swiglu", "geglu", "geglu_tanh", "reglu", "swiglu_oai"), True) | dict.fromkeys(
    ("silu", "gelu", "relu", "relu2"), False
)

# Of x, the routing weights, the two stacks of weights, their biases, and the factors of their adapters.
_LEAVES = 10

# Where the two stacks of weights stand among the inputs of `_experts`.
_WEIGHTS = {3: "gate_up", 4: "down"}

_experts = Primitive("_experts")
_experts_backward = Primitive("_experts_backward")
_experts_backward_into = Primitive("_experts_backward_into")


@accepts_sharded_weights
def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
    shared: Tensor | None = None,
    shared_weight: float = 1.0,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    accumulate_into_main_grad: bool = False,
) -> Tensor:
    """Sends each token through its experts and sums their weighted outputs.

        h      = gate_up[e] @ x[t] + gate_up_bias[e]              e = expert_ids[t, j]
        out[t] = sum_j expert_weights[t, j] * (down[e] @ act(h) + down_bias[e]) + shared_weight * shared[t]

    Args:
        x: [..., H].
        expert_ids: [..., k], int32 or int64. An id outside [0, E) skips its slot.
        expert_weights: [..., k], of any float type.
        gate_up: [E, 2I, H], or [E, I, H] for an ungated activation. Pass weights stored as [E, H, 2I] as `.mT`.
        down: [E, H, I], in either storage order too.
        gate_up_bias: [E, 2I] or [E, I].
        down_bias: [E, H].
        activation: "swiglu", "geglu", "geglu_tanh", "reglu" or "swiglu_oai", which are gated, or "silu", "gelu",
            "relu" or "relu2"; or the name of one from `jit.load`.
        interleaved: gates and up values alternate in h. Otherwise the gates are its first half.
        limit: clamps gates from above and up values from both sides, before a gated activation.
        alpha: the factor inside the sigmoid of "swiglu_oai".
        shared: like x; a shared expert's output.
        shared_weight: the factor of `shared`.
        gate_up_lora_a, gate_up_lora_b: [E, r, H] and [E, 2I or I, r], of any float type. With this low-rank adapter
            gate_up counts as `gate_up + gate_up_lora_b @ gate_up_lora_a`, which is never formed.
        down_lora_a, down_lora_b: [E, r, I] and [E, H, r]; the same for down.
        accumulate_into_main_grad: backward adds the gradients of gate_up and down to their `main_grad` attributes,
            float32 buffers as in Megatron, instead of returning them.

    Returns:
        A tensor of the shape and type of x; under autocast, of the autocast type.
    """
    require_tensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights, gate_up=gate_up, down=down)
    adapters = (*pad_rank(gate_up_lora_a, gate_up_lora_b), *pad_rank(down_lora_a, down_lora_b))
    leaves = (x, expert_weights, gate_up, down, gate_up_bias, down_bias, *adapters)
    keep_h = torch.is_grad_enabled() and any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
    options = (activation, interleaved, limit, alpha, shared_weight, autocast_type(x), keep_h)
    layer = _experts_into_main_grad if accumulate_into_main_grad and keep_h else _experts.having(activation)
    out: Tensor = layer(x, expert_ids, *leaves[1:], shared, *options)[0]
    return out


def add_activation(name: str, gated: bool, namespace: str) -> None:
    """Makes known an activation whose layer has been loaded under this operator namespace."""
    for primitive in _experts, _experts_backward, _experts_backward_into:
        primitive.take_from(namespace, name)
    ACTIVATIONS[name] = gated


def pad_rank(a: Any, b: Any) -> tuple[Any, Any]:
    """Pads an adapter with zeros to a rank that the tuned kernel takes. A faulty one is left for the checks."""
    fit = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 3 and a.shape[1] == b.shape[2]
    if not fit or not (padding := -a.shape[1] % 8):
        return a, b
    require_limit("an adapter", "as its rank", a.shape[1], MAX_RANK)
    return F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))


publish(
    moe_experts,
    "(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, *, Tensor? gate_up_bias=None, "
    'Tensor? down_bias=None, str activation="swiglu", bool interleaved=False, float? limit=None, float alpha=1.702, '
    "Tensor? shared=None, float shared_weight=1.0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, "
    "Tensor? down_lora_a=None, Tensor? down_lora_b=None, bool accumulate_into_main_grad=False) -> Tensor",
)


@_experts.register_fake
def _fake_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    down, gate_up_bias, down_bias, up_a, up_b, down_a, down_b, shared, *_options, autocast, keep_h = rest
    require_one_device(x=x, expert_ids=expert_ids, expert_weights=weights, gate_up=gate_up, down=down, shared=shared)
    require_one_device(x=x, gate_up_bias=gate_up_bias, down_bias=down_bias)
    require_one_device(x=x, gate_up_lora_a=up_a, gate_up_lora_b=up_b, down_lora_a=down_a, down_lora_b=down_b)
    if gate_up.dim() != 3:
        raise ValueError(f"gate_up must have shape [E, 2I, H] or [E, I, H], but has {list(gate_up.shape)}")
    dtype, slots = cast_type(x, autocast), expert_ids.numel()
    return (
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty((slots if keep_h else 0, gate_up.shape[1]), dtype=dtype),
        x.new_empty(gate_up.shape[0] + 3 * slots, dtype=torch.int32),
        x.new_empty((slots, 0 if up_a is None else up_a.shape[1]), dtype=dtype),
    )


@_experts_backward.register_fake
def _fake_experts_backward(_grad: Tensor, h: Tensor, _plan: Tensor, _thin: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    leaves, wanted = rest[:_LEAVES], rest[-1]

    def gradient(position: int, leaf: Tensor) -> Tensor:
        if not wanted >> position & 1:
            return h.new_empty(0)
        if position in (0, 1, 4, 5):  # All others are stacks of matrices.
            return leaf.new_empty(leaf.shape)
        dtype = h.dtype if leaf.dtype == h.dtype else torch.promote_types(h.dtype, torch.float32)
        if is_transposed(leaf):
            return leaf.new_empty(leaf.mT.shape, dtype=dtype).mT
        return leaf.new_empty(leaf.shape, dtype=dtype)

    return tuple(gradient(position, leaf) for position, leaf in enumerate(leaves))


@_experts_backward_into.register_fake
def _fake_experts_backward_into(gate_up: Tensor | None, down: Tensor | None, grad: Tensor, *rest: Any) -> Any:
    require_one_device(**{"x": grad, "gate_up.main_grad": gate_up, "down.main_grad": down})
    *arguments, wanted = rest
    added = (gate_up is not None) << 2 | (down is not None) << 3
    return _fake_experts_backward(grad, *arguments, wanted & ~added)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _ids, *others = inputs[: _LEAVES + 1]
    shared, *gating, shared_weight, autocast, _keep_h = inputs[_LEAVES + 1 :]
    _out, *kept = output
    ctx.save_for_backward(*kept, x, *others)
    ctx.options = (*gating, autocast)
    ctx.shared_weight = shared_weight
    ctx.shared_type = None if shared is None else shared.dtype
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad: Tensor | None, *_unused: None, buffers: Sequence[Tensor | None] = ()
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    needs_x, _ids, *needs_others, needs_shared = ctx.needs_input_grad[: _LEAVES + 2]
    needs = (needs_x, *needs_others)
    grads: list[Tensor | None] = [None] * len(needs)
    if wanted := sum(need << position for position, need in enumerate(needs)):
        backward = (_experts_backward_into if buffers else _experts_backward).having(ctx.options[0])
        results = backward(*buffers, grad, *ctx.saved_tensors, *ctx.options, wanted)
        grads = [result if need else None for result, need in zip(results, needs, strict=True)]
    d_shared = None
    if needs_shared:
        d_shared = grad if ctx.shared_weight == 1 else ctx.shared_weight * grad.to(ctx.shared_type)
    return grads[0], None, *grads[1:], d_shared, *[None] * 7


class _ExpertsIntoMainGrad(torch.autograd.Function):
    """`_experts`, with a backward that adds the weights' gradients to their buffers."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.main_grads = {at: MainGrad(name, inputs[at]) for at, name in _WEIGHTS.items() if ctx.needs_input_grad[at]}
        output: tuple[Tensor, ...] = _experts.having(inputs[_LEAVES + 2])(*inputs)
        _remember(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("accumulate_into_main_grad does not work with create_graph=True")
        main_grads = ctx.main_grads if grad is not None else {}
        buffers = [main_grads[at].buffer() if at in main_grads else None for at in _WEIGHTS]
        grads = _differentiate(ctx, grad, buffers=buffers)
        return tuple(main_grads[at].finish() if at in main_grads else each for at, each in enumerate(grads))


def _experts_into_main_grad(*inputs: Any) -> Any:
    if torch.compiler.is_compiling():  # Where the graph may break, this error breaks it, and the call runs eagerly.
        raise RuntimeError("accumulate_into_main_grad cannot be part of a compiled graph: compile without fullgraph")
    return _ExpertsIntoMainGrad.apply(*inputs)  # type: ignore[no-untyped-call]


_experts.register_autograd(_differentiate, setup_context=_remember)
refuse_second_derivative(_experts_backward, "moe_experts")
