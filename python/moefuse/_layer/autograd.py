"""Runs the layer under autograd.

Traced code calls the operator, whose derivative is a pure function. Eager code goes through `_Eager`, which costs the
host less and can ask the running backward pass what it needs.
"""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer import casts, late_wgrad, operators, traced_main_grad
from moefuse._layer.arguments import LEAVES, PLACES, STACKS, TENSOR_PLACES, ForwardOnly, Kept, Layer, split
from moefuse._layer.main_grad import MainGrad, will_run
from moefuse._layer.running_sums import RunningSum


def run(layer: Layer, ids: Tensor | None, shared: Tensor | None, shared_weight: float, into_main_grad: bool) -> Tensor:
    is_transformed = torch._C._are_functorch_transforms_active()  # `vmap` hides `requires_grad`.
    tensors = _tensors_of(layer)
    keep_h = torch.is_grad_enabled() and (is_transformed or _trains(tensors))
    more = ForwardOnly(ids, shared, shared_weight, keep_h, torch.are_deterministic_algorithms_enabled())
    into_main_grad = into_main_grad and keep_h

    if torch.compiler.is_compiling() or is_transformed or torch.jit.is_tracing():
        if into_main_grad:
            if is_transformed or not torch.compiler.is_dynamo_compiling():
                raise RuntimeError("accumulate_into_main_grad works eagerly and under torch.compile, and nowhere else")
            return traced_main_grad.run(layer, more)
        operator = casts.traced_forward if layer.fp8 else operators.forward.having(layer.activation)
        out: Tensor = operator(*layer, *more)[0]
        return out

    operators.forward.refuse_tangents((layer, shared))
    if not keep_h and not getattr(shared, "requires_grad", False):
        return _forward(layer, more)[0]
    if ids is not None:
        tensors["expert_ids"] = ids
    if shared is not None:
        tensors["shared"] = shared
    main_grads, sums = {}, {}
    for name in STACKS:
        stack = tensors.get(name)
        if into_main_grad and stack is not None and stack.requires_grad:
            main_grads[name] = MainGrad(name, stack)
            tensors[name] = main_grads[name].owner  # Autograd need not go back through a view.
        elif isinstance(total := getattr(stack, "running_sum", None), RunningSum):
            sums[name] = total
    call = tuple(tensors), layer, more, main_grads, sums
    out = _Eager.apply(*tensors.values(), call)  # type: ignore[no-untyped-call]
    return out


def _tensors_of(layer: Layer) -> dict[str, Any]:
    """Those that are given. One that is no tensor is left for the operator's checks."""
    return {name: layer[place] for name, place in TENSOR_PLACES.items() if layer[place] is not None}


def _trains(tensors: dict[str, Any]) -> bool:
    return any(name in LEAVES and isinstance(each, Tensor) and each.requires_grad for name, each in tensors.items())


def _forward(layer: Layer, more: ForwardOnly) -> tuple[Tensor, ...]:
    if layer.fp8:
        layer = casts.cache.fill(layer, for_backward=False)
    results: tuple[Tensor, ...] = operators.forward.below_autograd(layer + more, layer.activation)
    return results


def _remember(ctx: Any, inputs: tuple[str, ...], layer: Layer, more: ForwardOnly, kept: tuple[Tensor, ...]) -> None:
    """`inputs` names the arguments that autograd was given."""
    places, fields = [place for place in TENSOR_PLACES.values() if layer[place] is not None], list(layer)
    ctx.save_for_backward(*kept, *[layer[place] for place in places])
    for place in places:
        fields[place] = None
    ctx.inputs, ctx.places, ctx.fields = inputs, places, fields
    ctx.shared_weight = more.shared_weight
    ctx.shared_type = None if more.shared is None else more.shared.dtype
    ctx.set_materialize_grads(False)


def _recall(ctx: Any) -> tuple[Layer, Kept]:
    saved, fields = ctx.saved_tensors, list(ctx.fields)
    for place, tensor in zip(ctx.places, saved[len(Kept._fields) :], strict=True):
        fields[place] = tensor
    return Layer._make(fields), Kept._make(saved[: len(Kept._fields)])


def _needed(ctx: Any) -> set[str]:
    """The inputs that required a gradient in forward."""
    return {name for name, needs in zip(ctx.inputs, ctx.needs_input_grad, strict=False) if needs}


def _for_inputs(ctx: Any, needed: set[str], grad: Tensor, gradients: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """A gradient for each input, with that of `shared`."""
    if "shared" in needed:
        gradients["shared"] = grad if ctx.shared_weight == 1 else ctx.shared_weight * grad.to(ctx.shared_type)
    return tuple([gradients.get(name) if name in needed else None for name in ctx.inputs])


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layer, more = split(inputs)
    _remember(ctx, tuple(PLACES), layer, ForwardOnly(*more), output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, *_unused: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.inputs)
    needed, gradients = _needed(ctx), {}
    if any(wanted := [name in needed for name in LEAVES]):
        layer, kept = _recall(ctx)
        operator = casts.traced_backward if layer.fp8 else operators.backward.having(layer.activation)
        gradients = dict(zip(LEAVES, operator(*layer, grad, *kept, *wanted), strict=True))
    return _for_inputs(ctx, needed, grad, gradients)


def _set_up_with_owners(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _set_up(ctx, inputs[: -len(STACKS)], output[:-1])
    ctx.notes, ctx.owner_shapes = output[-1], [None if each is None else each.shape for each in inputs[-len(STACKS) :]]


def _differentiate_with_owners(ctx: Any, grad: Tensor, *_unused: None) -> tuple[Tensor | None, ...]:
    shapes = {name: shape for name, shape in zip(STACKS, ctx.owner_shapes, strict=True) if shape is not None}
    needed = _needed(ctx)
    wanted = [name in shapes or name in needed for name in LEAVES]
    layer, kept = _recall(ctx)
    gradients = dict(zip(LEAVES, traced_main_grad.backward(*layer, grad, *kept, *wanted, ctx.notes), strict=True))
    zeros = [gradients[name].expand(shapes[name]) if name in shapes else None for name in STACKS]
    return *_for_inputs(ctx, needed, grad, gradients), *zeros


traced_main_grad.forward.register_autograd(_differentiate_with_owners, setup_context=_set_up_with_owners)
operators.forward.register_autograd(_differentiate, setup_context=_set_up)
casts.traced_forward.register_autograd(_differentiate, setup_context=_set_up)


class _Eager(torch.autograd.Function):
    """Takes the tensors for autograd to see, and then the call. Autograd spends time on each argument, even on None."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, layer, more, ctx.main_grads, ctx.sums = arguments[-1]
        results = _forward(layer, more)
        _remember(ctx, inputs, layer, more, results[1:])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.main_grads and torch.is_grad_enabled():
            raise RuntimeError("accumulate_into_main_grad does not work with create_graph=True")
        if grad is None or (not ctx.main_grads and _is_observed(grad)):
            return *_differentiate(ctx, grad), None
        needed = _needed_by_this_pass(ctx)
        gradients = {} if needed.isdisjoint(LEAVES) else _backward(ctx, needed, grad)
        return *_for_inputs(ctx, needed, grad, gradients), None


def _backward(ctx: Any, needed: set[str], grad: Tensor) -> dict[str, Tensor | None]:
    layer, (h, *kept) = _recall(ctx)
    if layer.fp8:
        layer = casts.cache.fill(layer, for_backward=True)
    wanted = [name in needed for name in LEAVES]
    targets = {name: each for name, each in (ctx.main_grads | ctx.sums).items() if name in needed}
    buffers = [targets[name].buffer() if name in targets else None for name in STACKS]
    if late_wgrad.is_due(ctx, wanted):
        results = late_wgrad.run(ctx, layer, grad, h, kept, wanted, buffers)
    else:
        kept_h, spent_h = (None, h) if _is_last_use(grad) else (h, None)
        arguments = (*layer, grad, kept_h, *kept, *wanted, *buffers, spent_h, None)
        results = operators.backward_into.below_autograd(arguments, layer.activation)
    gradients = dict(zip(LEAVES, results, strict=True))
    return gradients | {name: each.finish(gradients[name]) for name, each in targets.items()}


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


def _needed_by_this_pass(ctx: Any) -> set[str]:
    """`needs_input_grad` is fixed in forward. A zero-bubble schedule asks for inputs and weights in two passes."""
    if torch.autograd._is_checkpoint_valid():  # which says that the pass names no inputs
        return _needed(ctx)
    edges = zip(ctx.inputs, ctx.next_functions, strict=True)
    return {name for name, (node, _) in edges if node is not None and will_run(node)}


def _is_last_use(grad: Tensor) -> bool:
    """Whether dh may take the place of h."""
    is_captured = grad.is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_captured and not torch._C._autograd._get_current_graph_task_keep_graph()
