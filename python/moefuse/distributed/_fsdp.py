"""What the layer has to know of FSDP2. PyTorch has no public way to ask, so this file alone reads its state."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


def mesh_that_shards(module: torch.nn.Module) -> DeviceMesh | None:
    """The mesh over which FSDP2 reduces the gradients of the module's own parameters."""
    units = (unit for unit in _units() if any(each._module_info.module is module for each in unit.fsdp_params))
    return next((unit.mesh_info.mesh for unit in units), None)


def sharded_stacks() -> list[Any]:
    """FSDP2's records of all stacks of matrices. Each has the `sharded_param` that an update goes to."""
    return [each for unit in _units() for each in unit.fsdp_params if len(each._orig_size) >= 3]


def gradient_divisor(ranks: list[int], shard: Tensor | None) -> float:
    """Within a backward pass: what to divide the sum of these ranks' gradients of a stack of experts by.

    That is their number, unless the FSDP2 units around the experts have been told to divide by something else. The
    experts then end up divided like the rest of the model, whether or not they have a unit to themselves.

    The `shard` of the stack's parameter tells these units from another model's that a failed backward left open.
    """
    own = outer = None
    for unit in _units():
        if outer is not None:
            break
        if unit._training_state.name != "PRE_BACKWARD" or (shard is not None and not _surrounds(unit, shard)):
            continue
        if any(each.is_dtensor and len(each._orig_size) == 3 for each in unit.fsdp_params):
            own = own or unit
        elif set(ranks) <= set(unit.mesh_info.mesh.mesh.flatten().tolist()):
            outer = unit
    if outer is None:
        return len(ranks)
    if (everyone := outer.mesh_info.mesh.size()) > len(ranks) * (1 if own is None else own.mesh_info.mesh.size()):
        raise RuntimeError(
            f"FSDP spans {everyone} ranks, but nothing averages the experts of ranks {ranks} with their copies on the "
            "others. Give ExpertParallel a 2-D mesh of all ranks, or fully_shard the experts along the other axis"
        )
    return len(ranks) * _divisor_over_mean(outer) / (1 if own is None else _divisor_over_mean(own))


@torch.compiler.disable
def spare_routing_weights(experts: Any) -> None:
    """FSDP2 casts all of a unit's inputs to its parameters' type. From now on it leaves out the routing weights."""
    state = experts._get_fsdp_state()
    policy = state._mp_policy
    if policy.cast_forward_inputs and policy.param_dtype is not None:
        state._mp_policy = dataclasses.replace(policy, cast_forward_inputs=False)
        for module in state._modules:
            spared = (2, "weights") if module is experts else ()
            module.register_forward_pre_hook(partial(_cast_inputs, policy.param_dtype, spared), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, spared: tuple[Any, ...], _module: object, arguments: Any, options: Any) -> Any:
    def cast(key: int | str, value: Any) -> Any:
        if key in spared:
            return value
        return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, value)

    return tuple(cast(*each) for each in enumerate(arguments)), {key: cast(key, options[key]) for key in options}


def _surrounds(unit: Any, shard: Tensor) -> bool:
    stacks = (each for module in unit.modules for each in module.parameters() if isinstance(each, DTensor))
    return any(torch._C._is_alias_of(each._local_tensor, shard) for each in stacks)  # type: ignore[attr-defined]


def _divisor_over_mean(unit: Any) -> float:
    factor = unit.gradient_divide_factor
    return 1.0 if factor is None else float(factor / unit.mesh_info.mesh.size())


def _units() -> Iterator[Any]:
    """The parameter groups of this process, inner before outer, which is the order in which they are made."""
    for reference in list(_module_state_mapping.values()):
        state = getattr(reference(), "__dict__", {})
        yield from filter(None, state.get("_fsdp_param_groups", [state.get("_fsdp_param_group")]))
