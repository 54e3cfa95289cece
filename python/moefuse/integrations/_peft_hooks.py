"""Has PEFT hand the experts their low-rank factors, and keep the adapters that a model already has on them."""

import functools
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import Embedding, Linear, ParamWrapper
from torch import Tensor

from moefuse.integrations._backend import warn_once
from moefuse.integrations._base_model import read_base
from moefuse.integrations._patching import wrap_method
from moefuse.lora import _peft
from moefuse.lora._adapters import LoraExperts
from moefuse.lora._changes import (
    MERGED,
    as_floats,
    has_base,
    make_room,
    note_change,
    note_changes,
    remember_changed,
    take_as_base,
    take_tensor_as_base,
    unpack_as_base,
)
from moefuse.lora._files import PREFIX
from moefuse.lora._layout import is_target, unpack
from moefuse.lora._plan import make_equal, own_share
from moefuse.lora._projections import (
    STACKS,
    call_with_factors,
    factor_arguments,
    has_lora_on_moefuse,
    runs_on_moefuse,
    takes_factors,
    wraps_experts,
)
from moefuse.lora._state import require_whole, was_loaded
from moefuse.lora._wrappers import without_inner_names
from moefuse.nn.quantized import QuantizedExperts
from moefuse.nn.router import Router

_FROZEN = "PEFT would freeze the model's LoraExperts: call get_peft_model first, and add_adapters then"


@functools.cache
def install() -> None:
    wrap_method(ParamWrapper, "update_layer", _add_adapter)
    wrap_method(ParamWrapper, "forward", _forward)
    for layer in ParamWrapper, Linear, Embedding:
        wrap_method(layer, "merge", _note_before_merge)
        wrap_method(layer, "unmerge", _unmerge)
    wrap_method(ParamWrapper, "merge", _merge)  # Its floats are there for `_note_before_merge`.
    wrap_method(peft.PeftModel, "__init__", _wrap_model)
    wrap_method(peft.peft_model, "get_peft_model_state_dict", _adapter_state)
    wrap_method(peft.peft_model, "set_peft_model_state_dict", _load_adapter_state)
    wrap_method(peft.LoraModel, "inject_adapter", _inject)


def _inject(stock: Any, tuner: Any, model: Any, adapter_name: str, *arguments: Any, **options: Any) -> Any:
    """PEFT's own passes over a target that is no parameter, as long as it finds any other."""
    targets = getattr(tuner.peft_config[adapter_name], "target_parameters", None) or ()
    for path, module in model.named_modules():
        if isinstance(module, LoraExperts):
            raise ValueError(_FROZEN)
        if isinstance(module, QuantizedExperts) and any(is_target(f"{path}.{name}", targets) for name in STACKS):
            raise ValueError(f"PEFT cannot adapt {path}, a QuantizedExperts: use moefuse.lora.add_adapters")
    if not has_base(model) and not any(runs_on_moefuse(each) or isinstance(each, Router) for each in model.modules()):
        return stock(tuner, model, adapter_name, *arguments, **options)
    read_base(model)
    note_changes(model, _peft.adapter_modules(model))
    _peft.note_residuals(model)
    config = tuner.peft_config[adapter_name]
    if config.base_model_name_or_path == getattr(model, "name_or_path", "") and not was_loaded(model):
        config.base_model_name_or_path = ""  # That checkpoint has other weights. PEFT would fill in a None.
    result = stock(tuner, model, adapter_name, *arguments, **options)
    if not isinstance(getattr(config, "init_lora_weights", True), bool):
        take_as_base(model, _peft.adapter_modules(model))
        _peft.mark_residuals(model, adapter_name, config)
    return result


def _add_adapter(stock: Any, wrapper: Any, adapter_name: str, *arguments: Any, **options: Any) -> None:
    stock(wrapper, adapter_name, *arguments, **options)
    if wraps_experts(wrapper) and runs_on_moefuse(experts := wrapper.get_base_layer()):
        make_equal([wrapper.lora_A[adapter_name].weight, wrapper.lora_B[adapter_name].weight], experts)


def _forward(stock: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """PEFT's own adds B·A to a copy of the weights. That stays the way for everything but moefuse's experts."""
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    plain = active and not wrapper.disable_adapters and not wrapper.merged and "adapter_names" not in options
    if not plain or not wraps_experts(wrapper):
        return stock(wrapper, *arguments, **options)
    experts = wrapper.get_base_layer()
    if not runs_on_moefuse(experts):
        return stock(wrapper, *arguments, **options)
    if not takes_factors(experts):
        warn_once(
            f"moefuse cannot fuse the adapters of {type(experts).__name__}, whose forward other code has replaced, "
            "so PEFT adds them to a copy of the weights, which takes more time and memory."
        )
        return stock(wrapper, *arguments, **options)

    a, b = zip(*(_factors(wrapper, experts, name) for name in active), strict=True)
    # A sum of adapters is one adapter of all their ranks.
    joined = (a[0], b[0]) if len(active) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
    options |= factor_arguments(STACKS[wrapper.parameter_name], *(own_share(each, experts) for each in joined))
    return call_with_factors(wrapper.base_layer, experts, arguments, options)


def _merge(stock: Any, wrapper: Any, *arguments: Any, **options: Any) -> None:
    """Quantised experts become floats, since rounding the sum again would lose most of what was trained."""
    unpack_as_base(wrapper.get_base_layer(), trainable=False)
    stock(wrapper, *arguments, **options)


def _note_before_merge(stock: Any, layer: Any, *arguments: Any, **options: Any) -> None:
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if has_base(base) and not layer.merged:
        note_change(base, name, getattr(base, name))
        vars(base)[MERGED] = True
    stock(layer, *arguments, **options)


def _unmerge(stock: Any, layer: Any) -> None:
    """What it leaves of rounding errors is no change to save."""
    was_merged = layer.merged
    stock(layer)
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if was_merged and has_base(base):
        take_tensor_as_base(base, name, getattr(base, name))


def _factors(wrapper: Any, experts: Any, adapter: str) -> tuple[Tensor, Tensor]:
    a, b = unpack(wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts)
    if a.is_meta and hasattr(experts, "_hf_hook"):
        raise ValueError(f"the adapters of {type(experts).__name__} are offloaded: use a device_map that holds them")
    if getattr(wrapper, "_did_swap_in_out_features", False) == getattr(experts, "is_transposed", False):
        a, b = b.mT, a.mT  # Before 0.19.1, PEFT took the outputs for the inputs.
    scale = wrapper.scaling[adapter]
    return a if scale == 1 else scale * a, b


def _wrap_model(
    stock: Any, self: Any, model: Any, peft_config: Any, adapter_name: str = "default", *arguments: Any, **options: Any
) -> None:
    """PEFT's own replaces the configuration that a model has, so that its adapters would be frozen or not saved."""
    if any(isinstance(module, LoraExperts) for module in model.modules()):
        raise ValueError(_FROZEN)
    is_trained = isinstance(peft_config, peft.LoraConfig) and not peft_config.inference_mode
    if is_trained and any(map(runs_on_moefuse, model.modules())):
        _peft.require_tied(model, peft_config)
    _peft.put_stacks_in_order(model)
    if not any(map(wraps_experts, model.modules())) or not getattr(model, "_hf_peft_config_loaded", False):
        stock(self, model, peft_config, adapter_name, *arguments, **options)
        return

    name = _peft.active_adapter(model)
    present, stacks = model.peft_config[name], list(_peft.adapted_stacks(model, name))
    if adapter_name != name or present.target_modules or getattr(peft_config, "target_parameters", None):
        raise ValueError(
            f"the model already has the adapter {name!r} on its experts. PEFT can add to it only under the same "
            "adapter_name, only once, and without target_parameters"
        )
    _peft.require_joinable(peft_config, stacks)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        stock(self, model, peft_config, adapter_name, *arguments, **options)
    model.peft_config[name] = _peft.joined(model.peft_config[name], model, name)
    model._hf_peft_config_loaded = False  # The PeftModel saves them now, and a merged model is saved whole.


def _adapter_state(stock: Any, model: Any, state_dict: Any = None, *arguments: Any, **options: Any) -> Any:
    """What a `PeftModel` saves. PEFT's own leaves out balancing biases, and parameters that were unfrozen."""
    tensors = stock(model, state_dict, *arguments, **options)
    if not _is_ours_to_save(model) or state_dict == {}:  # Ranks that do not write may get an empty one.
        return tensors
    read_base(model)
    state = model.state_dict() if state_dict is None else state_dict
    state = {without_inner_names(key).removeprefix(PREFIX): tensor for key, tensor in state.items()}
    changed = _peft.changed_base_tensors(model.get_base_model(), state)
    require_whole(others := {PREFIX + key: each for key, each in changed.items() if PREFIX + key not in tensors})
    return tensors | as_floats(others)


def _load_adapter_state(stock: Any, model: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
    """The base model's tensors that a file brings go into the next file too."""
    if _is_ours_to_save(model):
        remember_changed(model, tensors.keys() & model.state_dict().keys())
        tensors = make_room(model, tensors)
    return stock(model, tensors, *arguments, **options)


def _is_ours_to_save(model: Any) -> bool:
    return has_lora_on_moefuse(model) or any(isinstance(each, Router) for each in model.modules())
