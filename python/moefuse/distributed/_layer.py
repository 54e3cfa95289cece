"""The experts layer on sharded weights: dispatch, the fused layer on this rank's experts, combine."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moefuse._library import autocast_type, cast_type, require_one_device, require_tensors
from moefuse.distributed._exchange import Exchange, destinations
from moefuse.distributed._handshake import FLOAT_TYPES, Terms, failing_together, shake_hands
from moefuse.distributed._shards import expert_group, local_experts, require_even_split, warn_of_two_orders


@torch.compiler.disable  # The sizes of the messages depend on the routing.
def run_sharded(
    layer: Callable[..., Tensor],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    shared: Tensor | None = None,
    shared_weight: float = 1.0,
    **options: Any,
) -> Tensor:
    """`layer` is `moe_experts`. Every tensor among its `options` has the experts on its first axis."""
    stacks = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    gate_up = options["gate_up"]
    group = expert_group(gate_up)
    with failing_together(group, gate_up.device):
        _check_tokens(x, expert_ids, expert_weights, shared, gate_up)
        _check_weights(stacks, gate_up, options["down"])
        require_even_split(len(gate_up), group.size())
        warn_of_two_orders(gate_up, group)
        trains = torch.is_grad_enabled() and (gate_up.requires_grad or options["down"].requires_grad)
        if trains and options.get("accumulate_into_main_grad"):
            raise ValueError("accumulate_into_main_grad does not work with DTensor weights")

    experts, per_rank = len(gate_up), len(gate_up) // group.size()
    tokens, ids, weights = (torch.atleast_2d(each).flatten(0, -2) for each in (x, expert_ids, expert_weights))
    tokens = tokens.to(cast_type(x, autocast_type(x)))  # Before they travel, which halves the bytes.
    ids = ids.where((ids >= 0) & (ids < experts), -1).int()
    terms = Terms(
        num_experts=experts,
        hidden_size=tokens.shape[1],
        intermediate_size=options["down"].shape[-1],
        top_k=ids.shape[1],
        x_dtype=FLOAT_TYPES.index(tokens.dtype),
        expert_weights_dtype=FLOAT_TYPES.index(weights.dtype),
        grad_enabled=torch.is_grad_enabled(),
        trainable_weights=sum(stack.requires_grad for stack in stacks.values()),
        the_rest=_checksum(options, autocast_type(x)),
    )
    needs = destinations(ids, per_rank, group.size())
    sent, received, needs_grad = shake_hands(group, needs.sum(0), terms, [tokens.requires_grad, weights.requires_grad])
    tokens, weights = map(_joining_backward, (tokens, weights), needs_grad)

    exchange = Exchange(group, needs, sent, received)
    tokens, ids, weights = map(exchange.dispatch, (tokens, ids, weights))
    options |= {name: local_experts(options[name]) for name in stacks}
    # The shift puts other ranks' experts out of range, so the layer skips their slots.
    out = exchange.combine(layer(tokens, ids - group.rank() * per_rank, weights, **options))
    # Not a view, from which an in-place operation such as `out += x` would drop FSDP's backward hook.
    out = torch.ops.aten._unsafe_view(out, x.shape)
    return out if shared is None else out.add(shared, alpha=shared_weight).to(out.dtype)


def _checksum(options: dict[str, Any], autocast: torch.dtype | None) -> int:
    """Of all else that the local layer checks. It must refuse on every rank or on none, for none to be left waiting."""
    given = {name: value for name, value in options.items() if value is not None}
    facts = {
        name: (each.shape, each.dtype, each.requires_grad) if isinstance(each, Tensor) else each
        for name, each in given.items()
    }
    return zlib.crc32(repr((sorted(facts.items()), autocast)).encode())


def _joining_backward(tensor: Tensor, any_rank_needs_grad: bool) -> Tensor:
    """A gradient comes home by an exchange, in which ranks that need none must take part as well."""
    return tensor.detach().requires_grad_() if any_rank_needs_grad and not tensor.requires_grad else tensor


def _check_tokens(x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None, gate_up: Tensor) -> None:
    tensors = {"x": x, "expert_ids": ids, "expert_weights": weights} | ({} if shared is None else {"shared": shared})
    require_tensors(**tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            raise TypeError(f"{name} must be a plain tensor of this rank's tokens, but is a DTensor")
        types = (torch.int32, torch.int64) if name == "expert_ids" else FLOAT_TYPES
        if tensor.dtype not in types:
            raise TypeError(f"{name} must have one of the types {types}, but has {tensor.dtype}")
    require_one_device(gate_up=gate_up, **tensors)
    if min(x.dim(), ids.dim()) == 0 or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise ValueError(
            "x must be [..., H], and expert_ids and expert_weights both [..., k], "
            f"but they are {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        )
    if shared is not None and shared.shape != x.shape:
        raise ValueError(f"shared must have the shape of x, {list(x.shape)}, but has {list(shared.shape)}")


def _check_weights(stacks: dict[str, Tensor], gate_up: DTensor, down: Tensor) -> None:
    require_tensors(down=down)
    layout = (gate_up.device_mesh, gate_up.placements, len(gate_up))
    for name, stack in stacks.items():
        if not isinstance(stack, DTensor) or (stack.device_mesh, stack.placements, len(stack)) != layout:
            advice = ". Add adapters before sharding the experts" if "lora" in name else ""
            raise ValueError(
                f"{name} must be a DTensor with the mesh, placements and number of experts of gate_up{advice}"
            )
