"""Keeps track of how a base model differs from its checkpoint, so that its adapters are saved with the difference.

Each module has the checksums of its own tensors, which thus follow it through copies, wrappers and adapters.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from moefuse.formats import PackedWeights
from moefuse.lora._checksums import Checksums, has_values
from moefuse.nn.router import Router

# A module's attributes for the checksums of its tensors, and for the names of those that have changed.
_KNOWN, _CHANGED = "_checksums_of_base", "_changed_with_adapters"

#: A module has this attribute if its checkpoint has no place for one of its tensors, as it now is.
REBUILT = "_does_not_fit_checkpoint"

#: A module of experts has this attribute once it has had adapters merged into it.
MERGED = "_has_merged_adapters"


def take_as_base(model: Module, adapters: Collection[Module] = ()) -> None:
    """Later changes are those against the values that the model has now."""
    for _, module, name, tensor in _tensors(model, adapters):
        vars(module).setdefault(_KNOWN, {})
        if has_values(tensor):
            take_tensor_as_base(module, name, tensor)


def take_tensor_as_base(module: Module, name: str, values: Tensor) -> None:
    vars(module).setdefault(_KNOWN, {})[name] = Checksums.of(values)


def has_base(model: Module) -> bool:
    return any(_KNOWN in vars(module) for module in model.modules())


def note_changes(model: Module, adapters: Collection[Module] = (), state: Mapping[str, Tensor] | None = None) -> None:
    """Remembers what has changed outside `adapters`. Of a sharded model, `state` has the whole tensors."""
    merged = {id(each) for layer in model.modules() if getattr(layer, "merged", False) for each in layer.parameters()}
    new = {module for module in model.modules() if _KNOWN not in vars(module)} if has_base(model) else set()
    for key, module, name, own in _tensors(model, adapters):
        vars(module).setdefault(_KNOWN, {})
        tensor = own if has_values(own) else (state or {}).get(key, own)
        if module in new and has_values(tensor):
            remember_changed(module, [name])
        if id(own) not in merged:
            note_change(module, name, tensor)


def note_change(module: Module, name: str, values: Tensor) -> None:
    if not has_values(values):
        return
    known = vars(module).get(_KNOWN, {}).get(name)
    if known is None or known.shape != values.shape:
        vars(module)[REBUILT] = True
        take_tensor_as_base(module, name, values)
    elif name not in vars(module).get(_CHANGED, ()) and not known.match(values):
        remember_changed(module, [name])


def note_packing(experts: Module, stacks: Collection[str]) -> None:
    """Stacks that were trained and then packed cannot be loaded over the floats of their checkpoint."""
    note_changes(experts)
    if not set(stacks).isdisjoint(vars(experts).get(_CHANGED, ())):
        vars(experts)[REBUILT] = True


def remember_changed(model: Module, names: Iterable[str]) -> None:
    """Every later file of the model's adapters then has these tensors too."""
    for path, _, name in (each.rpartition(".") for each in names):
        attributes = vars(model.get_submodule(path))
        attributes[_CHANGED] = sorted({*attributes.get(_CHANGED, ()), name})


def changed_tensors(
    model: Module, adapters: Collection[Module], state: Mapping[str, Tensor] | None = None
) -> list[str]:
    """The names of all outside `adapters` that has changed or that training moves, such as biases that balance."""
    note_changes(model, adapters, state)
    return [
        key
        for key, module, name, tensor in _tensors(model, adapters)
        if tensor.requires_grad
        or (isinstance(module, (Router, _NormBase)) and name in module._buffers)
        or (name in vars(module).get(_CHANGED, ()) and not isinstance(tensor, PackedWeights))
    ]


def _tensors(model: Module, adapters: Collection[Module]) -> Iterator[tuple[str, Module, str, Tensor]]:
    """The key, module, name and value of each tensor in the state dict. Tied ones come once."""
    seen = set()
    for path, module in model.named_modules(memo=set(adapters)):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set and id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{path}.{name}".removeprefix("."), module, name, tensor
