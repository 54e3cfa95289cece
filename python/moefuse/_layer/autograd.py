"""Runs the layer under autograd.

Traced code calls the operator, whose derivative is a pure function. Eager code goes through `_Eager`, which costs the
host less and can ask the running backward pass what it needs.
"""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer import casts, late_wgrad, operators, traced_main_grad
from moefuse._layer.arguments import LEAVES, PLACES, STACKS, ForwardOnly, Kept, Layer, split
from moefuse._layer.main_grad import MainGrad, will_run

_LEAF_PLACES = [PLACES[name] for name in LEAVES]


def run(layer: Layer, ids: Tensor | None, shared: Tensor | None, shared_weight: float, into_main_grad: bool) -> Tensor:
    is_transformed = torch._C._are_functorch_transforms_active()  # `vmap` hides `requires_grad`.
    leaves = [layer[place] for place in _LEAF_PLACES]
    trains = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
    keep_h = torch.is_grad_enabled() and (trains or is_transformed)
    more = ForwardOnly(ids, shared, shared_weight, keep_h, torch.are_deterministic_algorithms_enabled())
    into_main_grad = into_main_grad and more.keep_h

    if torch.compiler.is_compiling() or is_transformed or torch.jit.is_tracing():
        if into_main_grad:
            if is_transformed or not torch.compiler.is_dynamo_compiling():
                raise RuntimeError("accumulate_into_main_grad works eagerly and under torch.compile, and nowhere else")
            return traced_main_grad.run(layer, more)
        operator = casts.traced_forward if layer.fp8 else operators.forward.having(layer.activation)
        out: Tensor = operator(*layer, *more)[0]
        return out

    operators.forward.refuse_tangents(*layer, shared)
    if not more.keep_h and (shared is None or not shared.requires_grad):
        return _forward(layer, more)[0]
    main_grads, arguments = {}, [*layer, *more]
    for name in STACKS if into_main_grad else ():
        if (weight := getattr(layer, name)) is not None and weight.requires_grad:
            main_grads[name] = MainGrad(name, weight)
            arguments[PLACES[name]] = main_grads[name].owner  # Autograd need not go back through a view.
    out = _Eager.apply(*arguments, layer, main_grads)  # type: ignore[no-untyped-call]
    return out


def _forward(layer: Layer, more: ForwardOnly) -> tuple[Tensor, ...]:
    if layer.fp8:
        layer = casts.cache.fill(layer, for_backward=False)
    with torch._C._AutoDispatchBelowAutograd():
        results: tuple[Tensor, ...] = operators.forward.having(layer.activation)(*layer, *more)
    return results


def _remember(ctx: Any, layer: Layer, more: ForwardOnly, kept: Any) -> None:
    ctx.places = [place for place, value in enumerate(layer) if isinstance(value, Tensor)]
    ctx.save_for_backward(*kept, *[layer[place] for place in ctx.places])
    ctx.fields = list(layer)
    for place in ctx.places:
        ctx.fields[place] = None
    ctx.shared_weight = more.shared_weight
    ctx.shared_type = None if more.shared is None else more.shared.dtype
    ctx.set_materialize_grads(False)


def _recall(ctx: Any) -> tuple[Layer, Kept]:
    saved, fields = ctx.saved_tensors, list(ctx.fields)
    for place, tensor in zip(ctx.places, saved[len(Kept._fields) :], strict=True):
        fields[place] = tensor
    return Layer._make(fields), Kept._make(saved[: len(Kept._fields)])


def _in_places(ctx: Any, grad: Tensor | None, gradients: dict[str, Tensor | None]) -> tuple[Tensor | None, ...]:
    """A gradient for each argument, with that of `shared`."""
    if grad is not None and ctx.needs_input_grad[PLACES["shared"]]:
        gradients["shared"] = grad if ctx.shared_weight == 1 else ctx.shared_weight * grad.to(ctx.shared_type)
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for name, gradient in gradients.items():
        results[PLACES[name]] = gradient
    return tuple(results)


def _by_name(wanted: list[bool], gradients: Any) -> dict[str, Tensor | None]:
    return {name: gradient for name, wants, gradient in zip(LEAVES, wanted, gradients, strict=True) if wants}


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layer, more = split(inputs)
    _remember(ctx, layer, ForwardOnly(*more), output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Tensor | None, ...]:
    wanted = [ctx.needs_input_grad[place] for place in _LEAF_PLACES]
    if grad is None or not any(wanted):
        return _in_places(ctx, grad, {})
    layer, kept = _recall(ctx)
    operator = casts.traced_backward if layer.fp8 else operators.backward.having(layer.activation)
    return _in_places(ctx, grad, _by_name(wanted, operator(*layer, grad, *kept, *wanted)))


def _set_up_with_owners(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _set_up(ctx, inputs[: -len(STACKS)], output[:-1])
    ctx.notes, ctx.owner_shapes = output[-1], [None if each is None else each.shape for each in inputs[-len(STACKS) :]]


def _differentiate_with_owners(ctx: Any, grad: Tensor, *_unused: None) -> tuple[Tensor | None, ...]:
    shapes = {name: shape for name, shape in zip(STACKS, ctx.owner_shapes, strict=True) if shape is not None}
    wanted = [name in shapes or ctx.needs_input_grad[PLACES[name]] for name in LEAVES]
    layer, kept = _recall(ctx)
    gradients: Any = _by_name(wanted, traced_main_grad.backward(*layer, grad, *kept, *wanted, ctx.notes))
    zeros = [gradients.pop(name).expand(shapes[name]) if name in shapes else None for name in STACKS]
    return *_in_places(ctx, grad, gradients)[: len(PLACES)], *zeros


traced_main_grad.forward.register_autograd(_differentiate_with_owners, setup_context=_set_up_with_owners)
operators.forward.register_autograd(_differentiate, setup_context=_set_up)
casts.traced_forward.register_autograd(_differentiate, setup_context=_set_up)


class _Eager(torch.autograd.Function):
    """Takes the operator's arguments for autograd to see, then the layer to run and its `MainGrad`s by name."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        layer, ctx.main_grads = arguments[-2:]
        more = ForwardOnly._make(arguments[len(layer) : -2])
        out, *kept = _forward(layer, more)
        _remember(ctx, layer, more, kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.main_grads and torch.is_grad_enabled():
            raise RuntimeError("accumulate_into_main_grad does not work with create_graph=True")
        if grad is None or (not ctx.main_grads and _is_observed(grad)):
            return _differentiate(ctx, grad)
        wanted = _wanted_by_this_pass(ctx)
        if not any(wanted):
            return _in_places(ctx, grad, {})

        layer, kept = _recall(ctx)
        if layer.fp8:
            layer = casts.cache.fill(layer, for_backward=True)
        main_grads = {name: each for name, each in ctx.main_grads.items() if wanted[LEAVES.index(name)]}
        buffers = [main_grads[name].buffer() if name in main_grads else None for name in STACKS]
        if late_wgrad.is_due(ctx, wanted):
            results = late_wgrad.run(ctx, layer, grad, kept, wanted, buffers)
        else:
            h, spent_h = (None, kept.h) if _is_last_use(grad) else (kept.h, None)
            arguments = (*layer, grad, h, *kept[1:], *wanted, *buffers, spent_h, None)
            with torch._C._AutoDispatchBelowAutograd():
                results = operators.backward_into.having(layer.activation)(*arguments)
        finished = {name: each.finish() for name, each in main_grads.items()}
        return _in_places(ctx, grad, _by_name(wanted, results) | finished)


def _is_observed(grad: Tensor) -> bool:
    """Whether this backward is itself being traced, batched or differentiated."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(grad) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def _wanted_by_this_pass(ctx: Any) -> list[bool]:
    """`needs_input_grad` is fixed in forward. A zero-bubble schedule asks for inputs and weights in two passes."""
    wanted = [ctx.needs_input_grad[place] for place in _LEAF_PLACES]
    if torch.autograd._is_checkpoint_valid():  # which says that the pass names no inputs
        return wanted
    nodes = dict(zip(ctx.places, ctx.next_functions, strict=False))  # one for each tensor
    return [wants and will_run(nodes[place][0]) for wants, place in zip(wanted, _LEAF_PLACES, strict=True)]


def _is_last_use(grad: Tensor) -> bool:
    """Whether dh may take the place of h."""
    is_captured = grad.is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_captured and not torch._C._autograd._get_current_graph_task_keep_graph()
