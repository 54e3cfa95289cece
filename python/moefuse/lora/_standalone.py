"""Keeps a model's adapters in `LoraExperts`, with no other library. `_peft.py` has the same public functions."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from moefuse.lora._adapters import Adapter, LoraExperts
from moefuse.lora._changes import as_floats, changed_tensors, note_changes, remember_changed
from moefuse.lora._layout import PEFT_VERSION, Size, is_target, keys_of, options_for, pack_a, pack_b, size_in, unpack
from moefuse.lora._plan import make_equal
from moefuse.lora._projections import projections_of
from moefuse.lora._state import base_of, require_fit, require_whole


def attach(model: Module, options: Mapping[str, Any]) -> None:
    """Adds the adapters of a `LoraConfig` with these options, and freezes everything else."""
    note_changes(model)
    replacements = {}
    for path, module in model.named_modules():
        adapters = {
            name: Adapter(projection, *size_in(options, f"{path}.{name}"))
            for name, projection in projections_of(module).items()
            if is_target(f"{path}.{name}", options["target_parameters"])
        }
        if adapters:
            make_equal([adapter.a for adapter in adapters.values()], module)
            replacements[module] = LoraExperts(module, rank=1)
            replacements[module].adapters = torch.nn.ModuleDict(adapters).train(module.training)
    model.requires_grad_(False)
    # Layers may share a module of experts, and then share its adapters.
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(path, replacements[module])


def contents(model: Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and the tensors of the model's file."""
    if not (adapters := _adapters(model)):
        raise ValueError("model has no adapters on its experts")
    others = changed_tensors(model, [each for each, _ in adapters.values()], model.state_dict(keep_vars=True))
    require_whole(others)
    sizes = {name: Size(adapter.rank, adapter.alpha) for name, (adapter, _) in adapters.items()}
    config = {"peft_type": "LORA", "peft_version": PEFT_VERSION} | base_of(model) | options_for(sizes)
    return config, adapter_tensors(model) | as_floats(others)


@torch.no_grad()
def fill(model: Module, stored: Mapping[str, Tensor]) -> None:
    """Copies a file's tensors into the model: all of them, or none."""
    factors, state = adapter_tensors(model), model.state_dict(keep_vars=True)
    require_fit(stored, factors, state)
    for adapter, (key_a, key_b) in _adapters(model).values():
        a, b = unpack(stored[key_a], stored[key_b], len(adapter.a))
        adapter.a.copy_(a)
        adapter.b.copy_(b)
    remember_changed(model, others := [key for key in stored if key not in factors])
    for key in others:
        state[key].copy_(stored[key])


def adapter_tensors(model: Module) -> dict[str, Tensor]:
    """The factors, as a file has them."""
    tensors: dict[str, Tensor] = {}
    for name, (adapter, (key_a, key_b)) in _adapters(model).items():
        require_whole({f"the adapter of {name}": adapter.a})
        tensors |= {key_a: pack_a(adapter.a.detach()), key_b: pack_b(adapter.b.detach())}
    return tensors


def _adapters(model: Module) -> dict[str, tuple[Adapter, tuple[str, str]]]:
    """Each adapter and its two keys, by the name of the weights that it adapts."""
    return {
        f"{path}.{name}": (cast(Adapter, module.adapters[name]), keys)
        for path, module in model.named_modules()
        if path and isinstance(module, LoraExperts)
        for name, keys in keys_of(path, list(module.adapters)).items()
    }
