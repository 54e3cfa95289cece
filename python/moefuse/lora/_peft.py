"""Keeps a model's adapters as PEFT's own, where Transformers and PEFT see them. `_standalone.py` is its twin."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer, cast_adapter_dtype
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor
from torch.nn import Module

from moefuse.lora._changes import as_floats, changed_tensors, make_room, remember_changed
from moefuse.lora._checksums import has_values
from moefuse.lora._files import lora_options, unsupported_options
from moefuse.lora._layout import Size, is_target, matches, plain_name
from moefuse.lora._migration import accept_other_keys
from moefuse.lora._projections import STACKS, projections_of, wraps_experts
from moefuse.lora._state import base_of, require_fit, require_whole, was_loaded
from moefuse.lora._wrappers import without_inner_names

_RESIDUAL = "_is_residual_of_adapter"


def attach(model: Any, options: Mapping[str, Any]) -> None:
    """Adds the adapters of a `LoraConfig` with these options. They become part of an adapter that the model has."""
    config = peft.LoraConfig(**lora_options(options))
    put_stacks_in_order(model)
    if getattr(model, "peft_config", None):
        name = active_adapter(model)
        present = model.peft_config[name]
        if config.target_modules:
            raise ValueError(f"the model already has an adapter, {name!r}, and this one is not on the experts alone")
        require_joinable(present, _stack_names(model))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            peft.inject_adapter_in_model(config, model, name)
        model.peft_config[name] = joined(present, model, name)
        model.peft_config[name].inference_mode = False
        for parameter in trained:
            parameter.requires_grad_()
    else:
        model.add_adapter(config, name := "default")
        vars(config).update(base_of(model))
        remember_changed(model, _task_head(model))
    cast_adapter_dtype(model, name)  # Small updates would be lost in 16 bits.
    model.register_load_state_dict_pre_hook(accept_other_keys)


def contents(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and the tensors of the model's file."""
    name = active_adapter(model)
    if not adapted_stacks(model, name):
        raise ValueError("model has no adapters on its experts")
    require_tied(model, model.peft_config[name])
    state = model.state_dict(keep_vars=True)
    others = changed_base_tensors(model, state)
    require_whole(others | {key: tensor for key, tensor in state.items() if ".lora_" in key})
    config = model.peft_config[name].to_dict() | base_of(model) | {"inference_mode": True}
    return config, peft.get_peft_model_state_dict(model, adapter_name=name) | as_floats(others)


def fill(model: Any, stored: Mapping[str, Tensor]) -> None:
    """Copies a file's tensors into the model: all of them, or none."""
    adapters = adapter_tensors(model)
    require_fit(stored, adapters, model.state_dict(keep_vars=True))
    peft.set_peft_model_state_dict(model, make_room(model, stored), active_adapter(model))
    remember_changed(model, [key for key in stored if key not in adapters])


def adapter_tensors(model: Any) -> dict[str, Tensor]:
    """Those of the active adapter, as a file has them."""
    if not getattr(model, "peft_config", None):
        return {}
    state, name = model.state_dict(keep_vars=True), active_adapter(model)
    return dict(peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=False))


def changed_base_tensors(model: Module, state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """What has changed or is trained, and PEFT would not save."""
    changed = changed_tensors(model, adapter_modules(model), state)
    # PEFT saves its own copy of a module in `modules_to_save`, but not of one that is tied to the original.
    own = {without_inner_names(key): each for key, each in model.named_parameters(remove_duplicate=False)}
    in_use = {id(each): key for key, each in own.items() if ".original_module." not in key}
    keys = {key: in_use.get(id(own.get(key))) if ".original_module." in key else key for key in changed}
    return {stored: changed[key] for key, stored in keys.items() if stored is not None}


def untied_weight(model: Module, config: Any = None) -> str | None:
    """One that its checkpoint ties to another, and that now differs from it. A file would load both into one tensor.

    The `modules_to_save` of `config` are stored apart from the base, and so do not count.
    """
    own = base_state({without_inner_names(key): each for key, each in model.named_parameters(remove_duplicate=False)})
    for pair in getattr(model, "all_tied_weights_keys", {}).items() if was_loaded(model) else ():
        first, second = (cast(Tensor, own.get(key)) for key in pair)
        copied = any(is_target(key.rpartition(".")[0], getattr(config, "modules_to_save", None) or ()) for key in pair)
        if first is second or copied or not (has_values(first) and has_values(second)):
            continue
        if not torch.equal(first, second.to(first)):
            return str(pair[0])
    return None


def require_tied(model: Module, config: Any) -> None:
    if (key := untied_weight(model, config)) is not None:
        raise ValueError(
            f"{key} is tied in the model's checkpoint but no longer in the model, which a file of adapters cannot "
            "say: save and reload the base model before adding adapters"
        )


def adapter_modules(model: Module) -> list[Module]:
    """Those that hold PEFT's own tensors."""
    layers = [module for module in model.modules() if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))]
    holders = [(layer, (*layer.adapter_layer_names, *layer.other_param_names)) for layer in layers]
    return [each for layer, names in holders for name, each in layer.named_children() if name in names]


def keys_of_copies(model: Module, adapter: str) -> dict[str, str]:
    """The model's key for each key in a file of what this adapter trains whole: `modules_to_save`, and tokens."""
    wrappers = {path: each for path, each in model.named_modules() if isinstance(each, AuxiliaryTrainingWrapper)}
    maps = {path: wrapper.adapter_state_dict_load_map(adapter) for path, wrapper in wrappers.items()}
    return {f"{path}.{stored}": f"{path}.{own}" for path, keys in maps.items() for stored, own in keys.items()}


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Within it, a Transformers model is as it was before it had adapters."""
    places = [(parent, *child) for parent in model.modules() for child in parent._modules.items()]
    had_adapters, model._hf_peft_config_loaded = model._hf_peft_config_loaded, False
    for parent, name, child in places:
        if isinstance(child, BaseTunerLayer):
            parent._modules[name] = child.get_base_layer()
        elif isinstance(child, AuxiliaryTrainingWrapper):
            parent._modules[name] = child.original_module
    try:
        yield
    finally:
        model._hf_peft_config_loaded = had_adapters
        for parent, name, child in places:
            parent._modules[name] = child


def mark_residuals(model: Module, adapter: str, config: Any) -> None:
    """PiSSA and its like change the base again at each load, so their own file need not hold that change."""
    if unsupported_options({"init_lora_weights": getattr(config, "init_lora_weights", True)}):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer) and adapter in layer.r:
                vars(layer.get_base_layer())[_RESIDUAL] = True


def note_residuals(model: Module) -> None:
    """Another adapter's file must hold them, and so must one whose base is saved with the change already made."""
    for module in model.modules():
        if _RESIDUAL in vars(module):
            remember_changed(module, ["weight"])


@contextmanager
def with_base(model: Any, name: str) -> Iterator[None]:
    """Within it, the configurations of the model's adapters name this checkpoint as their base."""
    configs = model.peft_config
    model.peft_config = copy.deepcopy(configs)
    for config in model.peft_config.values():
        config.base_model_name_or_path = name
    try:
        yield
    finally:
        model.peft_config = configs


def base_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a state dict is `without_adapters`."""
    keys = [key for key in state if not _is_adapters(key)]
    return {plain_name(key).replace(".original_module", "").replace(".token_adapter", ""): state[key] for key in keys}


def active_adapter(model: Module) -> str:
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if len(names := {name for layer in layers for name in layer.active_adapters}) != 1:
        raise ValueError(f"the model must have one active PEFT adapter, but has {sorted(names)}: see set_adapter")
    return str(names.pop())


def adapted_stacks(model: Module, adapter: str) -> dict[str, Size]:
    """The experts' weights that have this adapter, by name."""
    return {
        f"{plain_name(path)}.{module.parameter_name}": _size(module, adapter)
        for path, module in model.named_modules()
        if wraps_experts(module) and adapter in module.lora_A
    }


def require_joinable(config: Any, stacks: list[str]) -> None:
    """Raises unless adapters on these stacks can be written into `config`, and read back from it."""
    if not isinstance(config, peft.LoraConfig) or config.peft_type != "LORA":
        obstacles = [f"peft_type={config.peft_type.value!r}"]
    else:
        patterns = [*config.rank_pattern, *config.alpha_pattern]
        obstacles = unsupported_options(config.to_dict() | {"bias": "none"})
        obstacles += [f"the pattern {each!r}" for each in patterns if any(matches(each, name) for name in stacks)]
    if obstacles:
        raise ValueError(
            "the adapters on the experts and PEFT's others are saved under one LoraConfig, "
            f"which then cannot have {', '.join(obstacles)}"
        )


def joined(config: Any, model: Module, adapter: str) -> Any:
    """A copy of `config` that also describes the adapters which the model has on its experts."""
    config, sizes = copy.deepcopy(config), adapted_stacks(model, adapter)
    config.target_parameters = [*(config.target_parameters or ()), *sizes]
    for name, (rank, alpha) in sizes.items():
        if rank != config.r:
            config.rank_pattern[f"^{name}"] = rank
        if (stored := alpha / rank**0.5 if config.use_rslora else alpha) != config.lora_alpha:
            config.alpha_pattern[f"^{name}"] = stored
    return config


def put_stacks_in_order(model: Module) -> None:
    """PEFT's keys follow the order of a module's parameters, which its own forward changes."""
    for module in model.modules():
        if projections_of(module) and "down_proj" in module._parameters:
            names = list(module._parameters)
            if any(name in STACKS for name in names[names.index("down_proj") + 1 :]):
                module._parameters["down_proj"] = module._parameters.pop("down_proj")


def _task_head(model: Any) -> list[str]:
    """The parameters of a classifier's head or the like, which a language model's checkpoint leaves random."""
    if model.get_output_embeddings() is not None:
        return []
    body = set(model.base_model.parameters())
    names = [name for name, each in model.named_parameters() if each not in body]
    return [] if any(map(_is_adapters, names)) else names


def _is_adapters(key: str) -> bool:
    return any(part in key for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))


def _stack_names(model: Module) -> list[str]:
    return [f"{path}.{name}" for path, module in model.named_modules() for name in projections_of(module)]


def _size(wrapper: Any, adapter: str) -> Size:
    rank, alpha = wrapper.r[adapter], wrapper.lora_alpha[adapter]
    return Size(rank, alpha * rank**0.5 if wrapper.use_rslora[adapter] else alpha)
