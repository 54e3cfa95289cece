"""Brings the families that are not on Transformers' experts interface onto the backend, or says that it cannot."""

import functools
import importlib
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel

from moefuse.integrations._backend import warn_once
from moefuse.integrations._patching import wrap_method
from moefuse.lora._projections import is_ours, is_transformers_experts, on_backend
from moefuse.nn._adapted import accept_wrapped_keys

#: By `model_type`, the module whose `adopt(module, config)` puts moefuse's subclass in the place of a stock class.
_FAMILIES = {"llama4_text": "moefuse.integrations._llama4", "dbrx": "moefuse.integrations._dbrx"}

_NAMES_OF_EXPERTS = ("Experts", "Expert", "MoE", "Moe", "MoeBlock", "SparseMLP")


@functools.cache
def install() -> None:
    wrap_method(PreTrainedModel, "post_init", _post_init)
    wrap_method(PreTrainedModel, "set_experts_implementation", _set_implementation)


def _post_init(stock: Any, model: Any) -> None:
    stock(model)
    if on_backend(model.config):
        _adopt(model)
        _report_if_out_of_reach(model, [model.config._experts_implementation])


def _set_implementation(stock: Any, model: Any, experts_implementation: Any) -> None:
    """Transformers' own passes over the models that are not on its interface."""
    stock(model, experts_implementation)
    configs = {"": model.config} | {key: getattr(model.config, key) for key in model.config.sub_configs}
    choices = experts_implementation
    if not isinstance(choices, dict):
        choices = dict.fromkeys(configs, choices)
    for key, config in configs.items():
        if key in choices and getattr(config, "model_type", None) in _FAMILIES:
            config._experts_implementation = model.get_correct_experts_implementation(choices[key])
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and on_backend(part.config):
            _adopt(part)
    if any(name and name.startswith("moefuse") for name in choices.values()):
        _report_if_out_of_reach(model, choices.values())


def _adopt(model: Any) -> None:
    if accept_wrapped_keys not in [getattr(each, "hook", None) for each in model._load_state_dict_pre_hooks.values()]:
        model.register_load_state_dict_pre_hook(accept_wrapped_keys)
    if (name := _FAMILIES.get(model.config.model_type)) is not None:
        family = importlib.import_module(name)
        for module in model.modules():
            family.adopt(module, model.config)


def _report_if_out_of_reach(model: Any, backends: Collection[str | None]) -> None:
    if any(is_ours(module) or is_transformers_experts(module) for module in model.modules()):
        return
    names = [type(module).__name__ for module in model.modules()]
    if (name := next((each for each in names if each.endswith(_NAMES_OF_EXPERTS)), None)) is not None:
        if "moefuse_fp8" in backends:
            raise ValueError(f"moefuse cannot run {name} in FP8, since it is not on Transformers' experts interface")
        warn_once(f"moefuse cannot run {name}, which is not on Transformers' experts interface: it runs its own code.")
