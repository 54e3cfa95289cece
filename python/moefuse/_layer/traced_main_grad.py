"""`accumulate_into_main_grad` inside a compiled graph.

A graph cannot hold the buffers: trainers replace them, and those of all layers share one version counter. So forward
notes where each weight lies in which parameter, and backward finds that parameter's `main_grad` when it runs. The
parameter's gradient in the graph is a zero that backward returns, which keeps compilers from dropping the call.
"""

import weakref
from typing import Any, get_type_hints

import torch
from torch import Tensor

from moefuse._layer import casts, operators
from moefuse._layer.arguments import LEAVES, STACKS, ForwardOnly, Kept, Layer, split
from moefuse._layer.main_grad import MainGrad, owner_of, will_run
from moefuse._library import define, publish, refuse_second_derivative

_NOTE = 8  # a parameter's id, and a weight's offset, shape and strides in it
_owners: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def run(layer: Layer, more: ForwardOnly) -> Tensor:
    stacks = {name: getattr(layer, name) for name in STACKS}
    trained = {name: each for name, each in stacks.items() if each is not None and each.requires_grad}
    owners = [_traced_owner_of(trained[name]) if name in trained else None for name in STACKS]
    layer = layer._replace(**{name: each.detach() for name, each in trained.items()})
    out: Tensor = forward(*layer, *more, *owners)[0]
    return out


def _traced_owner_of(weight: Tensor) -> Any:
    """An operator finds the base, so that each stage of the compiler looks anew: the later ones see no input's base."""
    return weight if hasattr(weight, "main_grad") else torch.ops.moefuse._main_grad_owner(weight)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, rest = split(arguments)
    notes = [[0] * _NOTE for _ in STACKS]
    for name, owner, note in zip(STACKS, rest[-len(STACKS) :], notes, strict=True):
        if owner is not None:
            weight, owner = getattr(layer, name), owner_of(owner)  # The graph's input may be a view itself.
            if weight.untyped_storage() is not owner.untyped_storage():
                raise RuntimeError(
                    f"the compiler copied {name}, so its main_grad is unknown: pass the parameter itself"
                )
            MainGrad(name, weight, owner)
            _owners[id(owner)] = owner
            note[:] = id(owner), weight.storage_offset() - owner.storage_offset(), *weight.shape, *weight.stride()
    layer = casts.cache.fill(layer, for_backward=False, only_parameters=True) if layer.fp8 else layer
    results = operators.forward.having(layer.activation)(*layer, *rest[: -len(STACKS)])
    return *results, torch.tensor(notes, device="cpu")


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, (*rest, notes) = split(arguments)
    kept, wanted = rest[: -len(LEAVES)], dict(zip(LEAVES, rest[-len(LEAVES) :], strict=True))
    main_grads, zeros = {}, {}
    for name, (key, offset, *geometry) in zip(STACKS, notes.tolist(), strict=True):
        if wanted[name]:
            owner = _owners[key]
            zeros[name], nodes = getattr(layer, name).new_zeros(()), _nodes_of(owner)
            # A zero-bubble schedule runs the graph twice: for the inputs, and for the weights.
            wanted[name] = not nodes or torch.autograd._is_checkpoint_valid() or any(map(will_run, nodes))
            if wanted[name]:
                weight = owner.as_strided(geometry[:3], geometry[3:], owner.storage_offset() + offset)
                main_grads[name] = MainGrad(name, weight, owner)
                for node in () if hasattr(owner, "grad_added_to_main_grad") else nodes:
                    _withhold(node, zeros[name])

    layer = casts.cache.fill(layer, for_backward=True, only_parameters=True) if layer.fp8 else layer
    buffers = [main_grads[name].buffer() if name in main_grads else None for name in STACKS]
    results = operators.backward_into.having(layer.activation)(*layer, *kept, *wanted.values(), *buffers, None)
    for each in main_grads.values():
        each.finish()
    results = [kept[-1].new_empty(0) if result is None else result for result in results]
    return tuple(zeros.get(name, result) for name, result in zip(LEAVES, results, strict=True))


def _nodes_of(owner: Tensor) -> list[Any]:
    """Where the running graph sends the parameter's gradient."""
    edges = getattr(torch._C._current_autograd_node(), "next_functions", ())
    return [node for node, _ in edges if _leads_to(node, owner)]


def _leads_to(node: Any, owner: Tensor) -> bool:
    """Directly, or through views."""
    while node is not None and node is not owner.grad_fn and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return node is not None and (node is owner.grad_fn or getattr(node, "variable", None) is owner)


def _withhold(node: Any, zero: Tensor) -> None:
    """Keeps the zero from becoming a `.grad` of full size, unless another gradient has been added to it."""

    def once(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        handle.remove()
        return tuple(None if each is None or each.data_ptr() == zero.data_ptr() else each for each in gradients)

    handle = node.register_prehook(once)


publish(owner_of, "(Tensor(a) weight) -> Tensor(a)", "_main_grad_owner")
_OWNERS = {f"{name}_owner": Tensor | None for name in STACKS}
forward = define(
    "_experts_main_grad", casts.signature(get_type_hints(ForwardOnly) | _OWNERS, 2 + len(Kept._fields)), _forward
)
backward = define(
    "_experts_backward_main_grad", casts.signature(casts.BACKWARD_ONLY | {"notes": Tensor}, len(LEAVES)), _backward
)
refuse_second_derivative(backward, "moe_experts")


@forward.register_fake
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    notes = torch.empty(len(STACKS), _NOTE, dtype=torch.int64, device="cpu")
    return *operators.fake_forward(*arguments[: -len(STACKS)]), notes


@backward.register_fake
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, wanted = split(arguments)[0], arguments[-1 - len(LEAVES) : -1]
    results = zip(LEAVES, wanted, operators.fake_backward(*arguments[:-1]), strict=True)
    return tuple(
        getattr(layer, name).new_empty(()) if wants and name in STACKS else each for name, wants, each in results
    )
