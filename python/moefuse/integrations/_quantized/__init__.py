"""Quantised checkpoints in Transformers, whose experts stay in their format.

`config` decides whether a load is moefuse's. `schemes` knows how each maker stores a matrix, `plan` finds and checks
every matrix of a checkpoint, `stored` reads and writes them, and `loading` and `quantizer` are what Transformers calls.
"""

import functools
from contextlib import nullcontext
from typing import Any

from transformers import modeling_utils

from moefuse.formats import PackedWeights
from moefuse.integrations._patching import wrap_method
from moefuse.integrations._quantized.config import choose, own_config
from moefuse.integrations._quantized.quantizer import Quantizer
from moefuse.lora._layout import plain_name
from moefuse.lora._projections import on_backend
from moefuse.nn._packed_modules import stacks_of


@functools.cache
def install() -> None:
    # Transformers' registry has one quantiser for each method, whatever the backend, and takes no second one.
    wrap_method(modeling_utils, "get_hf_quantizer", _get_quantizer)
    wrap_method(modeling_utils.PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap_method(modeling_utils.PreTrainedModel, "get_memory_footprint", _memory_footprint)


def _get_quantizer(stock: Any, config: Any, given: Any, device_map: Any, *arguments: Any, **options: Any) -> Any:
    if (chosen := choose(config, given)) is None:
        return stock(config, given, device_map, *arguments, **options)
    quantizer = Quantizer(*chosen)
    quantizer.validate_environment(device_map=device_map)
    config.quantization_config = quantizer.quantization_config
    return quantizer, config, device_map


def _save_pretrained(
    stock: Any,
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *more: Any,
    **options: Any,
) -> None:
    """Transformers' own saves what a quantiser gives it, in place of the caller's state dict."""
    require_known_stacks(model)
    is_ours = isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer)
    with quantizer.saving(state_dict) if is_ours else nullcontext():  # type: ignore[union-attr]
        stock(model, save_directory, is_main_process, state_dict, *more, **options)


def _memory_footprint(stock: Any, model: Any, *arguments: Any, **options: Any) -> int:
    """Transformers' own counts the floats that packed weights stand for."""
    packed = [each for each in model.parameters() if isinstance(each, PackedWeights)]
    excess = sum(each.numel() * each.element_size() - each.nbytes for each in packed)
    return int(stock(model, *arguments, **options)) - excess


def require_known_stacks(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    known = quantizer.stacks if isinstance(quantizer, Quantizer) else ()
    for name, parameter in () if model._hf_peft_config_loaded else model.named_parameters():
        if isinstance(parameter, PackedWeights) and plain_name(name) not in known:
            raise ValueError(
                f"{type(model).__name__} cannot save its packed {name}. It can if quantize_experts is given the whole "
                "model, and no other library has quantised it."
            )


def adopt(model: Any, options: dict[str, Any]) -> None:
    """Has the Transformers models in `model`, whose experts were just packed, run them and save them."""
    for stack in stacks_of(model).values():
        if not on_backend(stack.module.config):
            stack.module.config._experts_implementation = "moefuse"
    for owner in _outermost_models(model):
        if (other := getattr(owner, "hf_quantizer", None)) is not None and not isinstance(other, Quantizer):
            continue
        if other is not None:
            other.remove_quantization_config(owner)
        quantizer = Quantizer(own_config(options), "quantize")
        quantizer.describe_own(owner)
        quantizer.attach(owner)


def _outermost_models(module: Any) -> list[Any]:
    if isinstance(module, modeling_utils.PreTrainedModel):
        return [module] if stacks_of(module) else []
    return [model for child in module.children() for model in _outermost_models(child)]
