"""Lets a model with PEFT's adapters on its experts load state that was stored under other names.

A state dict of the base model has `experts.down_proj`. One of moefuse 0.1, which put `LoraExperts` into Transformers
models too, has `experts.base_layer.down_proj` and `experts.adapters.down_proj.a`, with the factors unpacked.
"""

from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor

from moefuse.lora._layout import pack_a, pack_b, plain_name

_FACTORS = {"a": ("lora_A", pack_a), "b": ("lora_B", pack_b)}


def accept_other_keys(model: Any, state: dict[str, Tensor], prefix: str, *_rest: Any) -> None:
    """A hook that runs before `load_state_dict`."""
    known = model.state_dict().keys()
    unknown = [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in known]
    if not unknown:
        return
    aliases: dict[str, tuple[str, Any]] = {plain_name(key): (key, None) for key in known if ".lora_" not in key}
    for path, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            stem = f"{plain_name(path)}.adapters.{module.parameter_name}"
            for factor, (holder, pack) in _FACTORS.items():
                aliases[f"{stem}.{factor}"] = f"{path}.{holder}.{module.active_adapters[0]}.weight", pack

    for key, name in zip(unknown, _names_in_memory(model, [key.removeprefix(prefix) for key in unknown]), strict=True):
        if (alias := aliases.get(plain_name(name))) is not None:
            place, pack = alias
            state[prefix + place] = state.pop(key) if pack is None else pack(state.pop(key))


def pack_moments(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Gives the optimiser state of unpacked factors, just loaded, the layout of the model's."""
    for name, parameter in model.named_parameters():
        for holder, pack in _FACTORS.values():
            if f".{holder}." in name and parameter.dim() == 2:
                moments = optimizer.state.get(parameter, {})
                for key, value in moments.items():
                    if isinstance(value, Tensor) and value.dim() == 3:
                        moments[key] = pack(value).contiguous()


def _names_in_memory(model: Any, keys: list[str]) -> list[str]:
    """Undoes the renaming by `save_pretrained`, such as that of Mixtral's `mlp` to `block_sparse_moe`."""
    if not hasattr(model, "save_pretrained"):
        return keys
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    return [rename_source_key(key, renamings, [])[0] for key in keys]
