"""Lets PyTorch's optimisers, `clip_grad_norm_` and `GradScaler` take plain parameters beside sharded ones.

They hand lists of tensors to operators, and DTensor refuses a list that mixes it with plain tensors or with another
mesh. The rules here make one call for each mesh instead. They decline all other calls, which DTensor serves as ever.
One more rule serves anomaly detection, for whose operator DTensor has none.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

_LIST_OPERATORS = re.compile(
    r"aten::(_foreach_\w+|_fused_(adamw?|adagrad|sgd)_|_amp_foreach_non_finite_check_and_unscale_)(\.\w+)?(?<!out)"
)


def _mesh_of(tensors: Sequence[object]) -> object:
    return next((each.device_mesh for each in tensors if isinstance(each, DTensor)), None)


def _places_by_mesh(*lists: Sequence[object]) -> dict[object, list[int]]:
    """The plain ones come first, so that an overflow in them is among what the meshes' ranks then tell each other."""
    places: dict[object, list[int]] = defaultdict(list, {None: []})
    for place, tensors in enumerate(zip(*lists, strict=True)):
        places[_mesh_of(tensors)].append(place)
    return {mesh: each for mesh, each in places.items() if each}


def _once_for_each_mesh(_cls: type, operator: Any, _types: Any, arguments: Any, options: Any) -> Any:
    def is_list(argument: object) -> bool:
        return isinstance(argument, list | tuple) and len(argument) == len(arguments[0])

    if not isinstance(arguments[0], list | tuple):
        return NotImplemented
    places_by_mesh = _places_by_mesh(*filter(is_list, arguments))
    if len(places_by_mesh) < 2:
        return NotImplemented
    results: dict[int, Tensor] = {}
    for places in places_by_mesh.values():
        part = [[each[place] for place in places] if is_list(each) else each for each in arguments]
        if operator._opname in ("_fused_sgd_", "_fused_adagrad_") and _lie_alike(*part[:2]):
            part = tree_map_only(DTensor, DTensor.to_local, part)  # DTensor does not know these two.
        if (result := operator(*part, **options or {})) is not None:
            results.update(zip(places, result, strict=True))
    return [results[place] for place in sorted(results)] or None


def _lie_alike(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    pairs = zip(parameters, gradients, strict=True)
    return all(getattr(a, "placements", None) == getattr(b, "placements", None) for a, b in pairs)


def _stack_norms(_cls: type, operator: Any, _types: Any, arguments: Any, options: Any) -> Any:
    """Scalars of which some are still spread over ranks become a plain tensor, which can scale any gradient."""
    norms, *rest = arguments
    places_by_mesh = _places_by_mesh(norms)
    is_spread = any(isinstance(norm, DTensor) and any(each.is_partial() for each in norm.placements) for norm in norms)
    if len(places_by_mesh) < 2 or not is_spread or any(norm.dim() or norm.requires_grad for norm in norms):
        return NotImplemented
    wholes: dict[int, Tensor] = {}
    for places in places_by_mesh.values():
        stacked = torch.stack([norms[place] for place in places])
        wholes.update(zip(places, stacked.full_tensor() if isinstance(stacked, DTensor) else stacked, strict=True))
    return operator([wholes[place] for place in sorted(wholes)], *rest, **options or {})


def _ask_own_shard(_cls: type, operator: Any, _types: Any, arguments: Any, _options: Any) -> Any:
    """Anomaly detection asks whether a gradient has any NaN. As for a plain one, each rank answers for its own."""
    return operator(arguments[0]._local_tensor)


def _refuse_local_norms(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
    """PyTorch's Adafactor reads norms with `item`, which gives that of the rank's own shard."""
    if isinstance(optimizer, torch.optim.Adafactor):
        stacks = (each for group in optimizer.param_groups for each in group["params"] if each.dim() == 3)
        if any(isinstance(each, DTensor) and each.to_local().shape != each.shape for each in stacks):
            raise RuntimeError(
                "torch.optim.Adafactor would scale the step of sharded experts by one shard's norm: "
                "use another optimiser"
            )


def register() -> None:
    register_optimizer_step_pre_hook(_refuse_local_norms)
    for name in filter(_LIST_OPERATORS.fullmatch, torch._C._dispatch_get_all_op_names()):
        torch.library.register_torch_dispatch(name, DTensor, _once_for_each_mesh)
    torch.library.register_torch_dispatch("aten::stack", DTensor, _stack_norms)
    torch.library.register_torch_dispatch("aten::_is_any_true", DTensor, _ask_own_shard)
