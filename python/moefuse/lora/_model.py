"""Adds, saves and loads the adapters of a whole model, through the library that manages it."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.nn import Module

from moefuse.lora import _files, _layout, _standalone
from moefuse.lora._adapters import LoraExperts, check_size, check_targets
from moefuse.lora._projections import ROLES, Projection, projections_of, require_backend, wraps_experts
from moefuse.lora._wrappers import averages_gradients, unwrapped


def add_adapters(model: Module, rank: int, *, alpha: float | None = None, targets: Collection[str] = ROLES) -> None:
    """Gives each of the model's experts a low-rank adapter, and freezes all but the adapters.

    In a Transformers or a PEFT model they are PEFT's adapters. In any other, a `LoraExperts` takes the place of each
    module of experts. It describes the arguments.
    """
    size = _layout.Size(rank, rank if alpha is None else alpha)
    check_size(*size)
    check_targets(targets)
    with _adapting(model) as (keeper, host, experts):
        sizes = {
            f"{path}.{name}": size
            for path, projections in experts.items()
            for name, projection in projections.items()
            if projection.role in targets
        }
        keeper.attach(host, _layout.options_for(sizes) | {"use_rslora": False})


def save_adapters(model: Module, directory: str | os.PathLike[str]) -> None:
    """Writes the adapters, and whatever else training moves, for `load_adapters` or PEFT. Replaces no file."""
    with unwrapped(model) as plain:
        keeper, host = _keeper_of(plain)
        _files.write(Path(directory), *keeper.contents(host))


def load_adapters(model: Module, directory: str | os.PathLike[str]) -> None:
    """Like `add_adapters`, with what `save_adapters` or PEFT wrote. After an error the model is as it was."""
    folder = Path(directory)
    config, tensors = _files.read_config(folder), _files.read_tensors(folder)
    in_config, in_tensors = folder / _files.CONFIG_FILE, _files.tensor_file(folder)

    with _adapting(model) as (keeper, host, experts):
        stacks = {f"{path}.{name}": each for path, found in experts.items() for name, each in found.items()}
        if absent := [name for name, projection in stacks.items() if projection.device.type == "meta"]:
            raise ValueError(f"{absent[0]} is on the meta device, where adapters hold no values: load it first")
        with _files.naming(in_config):
            config, tensors = _layout.without_wrappers(config, tensors, stacks)
            targets = [name for name in stacks if _layout.is_target(name, config["target_parameters"])]
            if not targets:
                raise ValueError(f"its target_parameters name none of this model's experts. {_files.USE_PEFT}")
            ranks = {name: _layout.size_in(config, name).rank for name in targets}
            layouts = _layout.possible_layouts(config, stacks[targets[0]].transposed)
        with _files.naming(in_tensors):
            for path, found in experts.items():
                adapted = {
                    name: (each, ranks[key]) for name, each in found.items() if (key := f"{path}.{name}") in ranks
                }
                if adapted:
                    tensors |= _layout.rearranged(tensors, path, adapted, layouts)
        with _files.naming(in_config):
            present = keeper.adapter_tensors(host)
            keeper.attach(host, config)
        with _files.naming(in_tensors):
            keeper.fill(host, present | tensors)


@contextmanager
def _adapting(model: Module) -> Iterator[tuple[Any, Module, dict[str, dict[str, Projection]]]]:
    """Checks that the model can take adapters, and undoes the block's changes to it if that raises."""
    for name, module in model.named_modules():
        if averages_gradients(module):
            raise ValueError(
                f"{type(module).__name__} would not average the gradients of new parameters: add adapters before it"
            )
        if vars(module).get("_is_prompt_learning"):
            raise ValueError("model has one of PEFT's prompt adapters, which cannot be saved together with LoRA")
        if name.endswith("._orig_mod") and projections_of(module):
            raise ValueError(f"{name} is compiled on its own, and would run without adapters: add them first")

    with unwrapped(model) as plain, _undone_on_error(plain):
        keeper, host = _keeper_of(plain)
        experts = _find_experts(host)
        if keeper is _standalone and getattr(host, "peft_config", None):
            raise ValueError("PEFT cannot adapt this model's experts, and LoraExperts would freeze PEFT's adapters")
        outside = set(plain.parameters()) - set(host.parameters())
        yield keeper, host, experts
        for parameter in outside:
            parameter.requires_grad_(False)
    if sys.modules.get("peft"):  # So that get_peft_model does not freeze these adapters.
        from moefuse.integrations import _peft_hooks

        _peft_hooks.install()


def _keeper_of(model: Module) -> tuple[Any, Module]:
    """`_peft` and the Transformers or PEFT model that holds the experts, or else `_standalone` and the model."""
    experts = {module for module in model.modules() if projections_of(module)}
    hosts = [module for module in model.modules() if _is_managed(module) and not experts.isdisjoint(module.modules())]
    if not hosts:
        return _standalone, model
    if not experts <= set(hosts[0].modules()):
        raise ValueError(f"model has experts both in a {type(hosts[0]).__name__} and beside it: pass each on its own")
    # PEFT adapts parameters only.
    as_parameters = all(name in module._parameters for module in experts for name in projections_of(module))
    if not as_parameters or any(isinstance(module, LoraExperts) for module in model.modules()):
        return _standalone, hosts[0]

    from moefuse.integrations.peft import _require_peft
    from moefuse.integrations.transformers import register

    _require_peft()
    if hasattr(hosts[0], "save_pretrained"):
        register()
        from moefuse.integrations._base_model import read_base

        read_base(hosts[0])
    from moefuse.lora import _peft

    return _peft, hosts[0]


def _is_managed(module: Module) -> bool:
    is_tuner = hasattr(type(module), "inject_adapter")  # It stands between a PeftModel and the model.
    return hasattr(type(module), "_hf_peft_config_loaded") or ("peft_config" in vars(module) and not is_tuner)


def _find_experts(model: Module) -> dict[str, dict[str, Projection]]:
    """The stacks of each module to adapt, by its name."""
    experts = {}
    for name, module in model.named_modules():
        if isinstance(module, LoraExperts) or wraps_experts(module):
            raise ValueError(f"model already has adapters, at {name!r}")
        if projections := projections_of(module):
            require_backend(module)
            if hasattr(module, "_hf_hook") and any(each.device.type == "meta" for each in projections.values()):
                raise ValueError(f"{name} is offloaded, and cannot take adapters: use a device_map that holds it")
            experts[name] = projections
    if not experts:
        raise ValueError(
            "model has neither moefuse's experts nor any on Transformers' experts interface, where DBRX's are not"
        )
    if "" in experts:
        raise ValueError("model is itself a module of experts and cannot be replaced: wrap it in LoraExperts")
    return experts


@contextmanager
def _undone_on_error(model: Module) -> Iterator[None]:
    # Adding adapters changes nothing but these dictionaries, and which parameters train.
    attributes = [vars(module) for module in model.modules()]
    inner = ("_modules", "_load_state_dict_pre_hooks", "peft_config")
    dictionaries = attributes + [each[name] for each in attributes for name in inner if name in each]
    copies = [dict(each) for each in dictionaries]
    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    except BaseException:
        for dictionary, copy in zip(dictionaries, copies, strict=True):
            dictionary.clear()
            dictionary.update(copy)
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)
        raise
