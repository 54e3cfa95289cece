"""The experts layer on sharded weights: dispatch, the fused layer on this rank's experts, combine."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from moefuse._layer import running_sums
from moefuse._layer.arguments import STACKS
from moefuse._library import autocast_type, cast_type, require_one_device, require_tensors
from moefuse.distributed._exchange import IN_PARTS, WHOLE, Link, exchange, parts_of
from moefuse.distributed._handshake import (
    FLOAT_TYPES,
    Terms,
    Wishes,
    failing_together,
    is_tracing_whole,
    may_recompute_out_of_step,
    shake_hands,
)
from moefuse.distributed._shards import expert_group, local_experts, require_even_split
from moefuse.formats.packed import PackedWeights, stored

# T · k · H · I from which a rank's tokens travel in parts. Below it, the host's time for the further calls would show.
WORK_FOR_PARTS = 10**11


def run_sharded(layer: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
    """`layer` is `moe_experts`. Every tensor among its `options` but `shared` has the experts on its first axis."""
    if torch.compiler.is_compiling() and is_tracing_whole() and not _adds_to_main_grad(options):
        return _run(layer, *inputs, **options)
    out: Tensor = _run_eagerly(layer, *inputs, **options)
    return out


def _adds_to_main_grad(options: dict[str, Any]) -> bool:
    trains = any(getattr(options.get(name), "requires_grad", False) for name in STACKS)
    return options.get("accumulate_into_main_grad", False) and trains and torch.is_grad_enabled()


@torch.compiler.disable(
    reason="sharded experts are part of a graph only if it can hold sizes that depend on the routing, as with "
    "fullgraph=True, and never with accumulate_into_main_grad"
)
def _run_eagerly(layer: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
    gate_up = stored(options["gate_up"])
    with failing_together(expert_group(gate_up), gate_up.device):
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError("torch.func cannot transform the exchange between sharded experts: use torch.autograd")
        return _run(layer, *inputs, **options)


def _run(
    layer: Callable[..., Tensor],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    shared: Tensor | None = None,
    shared_weight: float = 1.0,
    accumulate_into_main_grad: bool = False,
    max_rows: int | None = None,  # The handshake finds the exact number.
    **options: Any,
) -> Tensor:
    stacks = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    gate_up = stored(options["gate_up"])
    group, experts = expert_group(gate_up), gate_up.shape[0]
    _check_tokens(x, expert_ids, expert_weights, shared, gate_up)
    _check_weights(stacks, gate_up, options["down"])
    require_even_split(experts, group.size())
    shards = {
        name: local_experts(name, stack, gate_up, accumulate_into_main_grad and name in STACKS)
        for name, stack in stacks.items()
    }

    tokens, ids, weights = (torch.atleast_2d(each).flatten(0, -2) for each in (x, expert_ids, expert_weights))
    tokens = tokens.to(cast_type(x, autocast_type(x)))  # Before they travel, which halves the bytes.
    terms = Terms(
        num_experts=experts,
        hidden_size=tokens.shape[1],
        intermediate_size=options["down"].shape[-1],
        top_k=ids.shape[1],
        x_dtype=FLOAT_TYPES.index(tokens.dtype),
        expert_weights_dtype=FLOAT_TYPES.index(weights.dtype),
        grad_enabled=torch.is_grad_enabled(),
        trainable_weights=sum([stack.requires_grad for stack in stacks.values()]),
        the_rest=_checksum(autocast_type(x), *[_facts(name, options[name]) for name in sorted(options)]),
    )
    is_traced = torch.compiler.is_compiling()
    work = 0 if is_traced or group.size() == 1 else ids.numel() * terms.hidden_size * terms.intermediate_size
    wishes = Wishes(tokens.requires_grad, weights.requires_grad, work >= WORK_FOR_PARTS, is_traced)
    if is_traced and terms.grad_enabled and statically_known_true(tokens.shape[0] == 0):
        trains = tokens.requires_grad or weights.requires_grad or terms.trainable_weights > 0
        wishes = Wishes(*wishes[:-1], may_recompute_out_of_step(trains))
    per_rank = experts // group.size()
    wished = IN_PARTS if wishes.wants_parts else WHOLE
    # These come ahead of the wait, when the host has time.
    plan, counts = wished.plan(ids, per_rank, group.rank(), group.size())
    if wishes.wants_parts and not is_traced:
        shards = running_sums.for_several_calls(shards)
    local_layer = partial(layer, **options | shards)
    traffic, needs_grad = shake_hands(group, counts, wishes, terms)
    split = IN_PARTS if len(traffic.sent) > 1 else WHOLE
    if split.parts < wished.parts:  # Another rank is in a whole graph.
        plan, _ = split.plan(ids, per_rank, group.rank(), group.size())
    parts = parts_of(split, Link(group.group_name), traffic)
    tokens, weights = map(_joining_backward, (tokens, weights), needs_grad)

    in_fp8 = options.get("precision") == "fp8" and group.size() > 1
    out = exchange(local_layer, (tokens, ids, weights), plan, parts, per_rank, in_fp8)
    # Not a view, from which an in-place operation such as `out += x` would drop FSDP's backward hook.
    out = torch.ops.aten._unsafe_view(out, x.shape)
    return out if shared is None else out.add(shared, alpha=shared_weight).to(out.dtype)


def _facts(name: str, option: Any) -> tuple[Any, ...]:
    """As constants: a compiled graph is tied to them."""
    if isinstance(option, Tensor):
        format = option.format if isinstance(option, PackedWeights) else None
        return name, *[guard_scalar(size) for size in option.shape], option.dtype, format, option.requires_grad
    return () if option is None else (name, guard_scalar(option) if isinstance(option, float) else option)


@torch.compiler.assume_constant_result
def _checksum(autocast: torch.dtype | None, *facts: tuple[Any, ...]) -> int:
    """Of all else that the local layer checks. It must refuse on every rank or on none, for none to be left waiting."""
    return zlib.crc32(repr((autocast, *filter(None, facts))).encode())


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
    for name, stack in stacks.items():
        if isinstance(held := stored(stack), DTensor):
            fits = held.device_mesh == gate_up.device_mesh and held.placements == gate_up.placements
        else:
            fits = "lora" in name  # Adapters that were added after sharding are whole on every rank.
        if not fits or stack.shape[:1] != gate_up.shape[:1]:
            raise ValueError(f"{name} must be a DTensor with the mesh, placements and number of experts of gate_up")
