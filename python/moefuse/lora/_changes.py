"""Keeps track of how a base model differs from its checkpoint, so that its adapters are saved with the difference.

Each module has the checksums of its own tensors, which thus follow it through copies, wrappers and adapters.
Nothing here talks to other ranks, so one rank may save alone.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _NormBase

from moefuse.formats import PackedWeights
from moefuse.lora._checksums import Checksums, has_values, shape_of
from moefuse.lora._wrappers import without_inner_names
from moefuse.nn._packed_modules import unpack_weights
from moefuse.nn.router import Router

# A module's attributes for the checksums of its tensors, and for the names of those that have changed.
_KNOWN, _CHANGED = "_checksums_of_base", "_changed_with_adapters"

#: A module has this attribute if its checkpoint has no place for one of its tensors, as it now is.
REBUILT = "_does_not_fit_checkpoint"

#: A module has this attribute once it has had adapters merged into it.
MERGED = "_has_merged_adapters"


def take_as_base(model: Module, adapters: Collection[Module] = ()) -> None:
    """Later changes are those against the values that the model has now."""
    for module in model.modules():
        vars(module).setdefault(_KNOWN, {})
    for _, module, name, tensor in _tensors(model, adapters, with_tied=True):
        take_tensor_as_base(module, name, tensor)


def take_tensor_as_base(module: Module, name: str, values: Tensor) -> None:
    vars(module).setdefault(_KNOWN, {})[name] = Checksums.of(values)
    if isinstance(values, Parameter) and values.requires_grad and not has_values(values):
        values.register_post_accumulate_grad_hook(partial(_note_training, weakref.ref(module), name))


def _note_training(owner: "weakref.ref[Module]", name: str, _parameter: Tensor) -> None:
    """A shard has no checksum, so it counts as changed once it has had a gradient."""
    if (module := owner()) is not None:
        remember_changed(module, [name])


def has_base(model: Module) -> bool:
    return any(_KNOWN in vars(module) for module in model.modules())


def note_changes(model: Module, adapters: Collection[Module] = (), state: Mapping[str, Tensor] | None = None) -> None:
    """Remembers what has changed outside `adapters`. Of a sharded model, `state` may have the whole tensors."""
    if not has_base(model):
        take_as_base(model, adapters)
        vars(model)[REBUILT] = True
        return
    merged = _merged(model)
    for key, module, name, own in _tensors(model, adapters):
        if id(own) not in merged:
            note_change(module, name, own, (state or {}).get(key))


def note_change(module: Module, name: str, own: Tensor, gathered: Tensor | None = None) -> None:
    """Values that were packed, sharded or offloaded count as the base's when they are first seen."""
    known = vars(module).get(_KNOWN, {}).get(name)
    values = own if has_values(own) or gathered is None or not gathered.numel() else gathered
    if known is None and not has_values(values):  # Another library has quantised it.
        return
    if known is None or len({known.shape, shape_of(own)} - {None}) > 1:
        vars(module)[REBUILT] = True
        remember_changed(module, [name])
    elif has_values(values) and name not in vars(module).get(_CHANGED, ()):
        if not known.sums:
            take_tensor_as_base(module, name, values)
        elif not known.match(values):
            remember_changed(module, [name])


def note_packing(experts: Module, stacks: Collection[str]) -> None:
    """Notes whether the stacks were trained, while that shows. Their rounding is no change."""
    note_changes(experts)
    for name in stacks:
        take_tensor_as_base(experts, name, getattr(experts, name).to("meta"))


def unpack_as_base(module: Module, trainable: bool) -> None:
    """Gives a module floats for its packed weights, and notes them before anything can change them."""
    packed = [name for name, each in module.named_parameters(recurse=False) if isinstance(each, PackedWeights)]
    unpack_weights(module, trainable)
    for name in packed if has_base(module) else ():
        note_change(module, name, getattr(module, name))


def remember_changed(model: Module, names: Iterable[str]) -> None:
    """Every later file of the model's adapters then has these tensors too."""
    for path, _, name in (each.rpartition(".") for each in names):
        attributes = vars(model.get_submodule(path))
        attributes[_CHANGED] = sorted({*attributes.get(_CHANGED, ()), name})


def changed_tensors(
    model: Module, adapters: Collection[Module], state: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """All outside `adapters` that has changed or that training moves, such as biases that balance.

    The values are those of `state`, where it has them.
    """
    state = {without_inner_names(key): tensor for key, tensor in (state or {}).items()}
    note_changes(model, adapters, state)
    merged, changed = _merged(model), {}
    for key, module, name, own in _tensors(model, adapters):
        moves = own.requires_grad or (isinstance(module, (Router, _NormBase)) and name in module._buffers)
        if moves or name in vars(module).get(_CHANGED, ()):
            if id(own) in merged and own.dim() > 1:
                raise ValueError(f"{key} has changed, and would be saved with adapters merged in: unmerge them first")
            changed[key] = state.get(key, own)
    return changed


def as_floats(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stacks that were trained and then packed are stored as the floats they stand for, which any loader can read."""
    return {key: each.dequantize().cpu() if isinstance(each, PackedWeights) else each for key, each in tensors.items()}


def make_room(model: Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What is left to load of a file. A packed stack stays if it has the file's values, and else becomes floats."""
    left = dict(stored)
    for key, module, _, own in list(_tensors(model, ())):
        if key in stored and isinstance(own, PackedWeights):
            if torch.equal(own.dequantize(stored[key].dtype), stored[key].to(own.device)):
                del left[key]
            else:
                unpack_as_base(module, trainable=False)
    return left


def _merged(model: Module) -> set[int]:
    return {id(each) for layer in model.modules() if getattr(layer, "merged", False) for each in layer.parameters()}


def _tensors(
    model: Module, adapters: Collection[Module], with_tied: bool = False
) -> Iterator[tuple[str, Module, str, Tensor]]:
    """The key, module, name and value of each tensor in the state dict. Tied ones come once, unless `with_tied`."""
    seen = set()
    for path, module in model.named_modules(memo=set(adapters)):
        absent = {"_flat_param", *module._non_persistent_buffers_set}  # The first FSDP adds that parameter.
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in absent and (with_tied or id(tensor) not in seen):
                seen.add(id(tensor))
                yield without_inner_names(f"{path}.{name}".removeprefix(".")), module, name, tensor
