"""Finds out what a Transformers model's checkpoint holds, before anything else can change the model."""

import functools
import itertools
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from moefuse.integrations._conversions import open_weights, stored_tensors
from moefuse.integrations._patching import wrap_method
from moefuse.lora._changes import has_base, note_packing, remember_changed, take_as_base, take_tensor_as_base
from moefuse.lora._checksums import has_values
from moefuse.lora._projections import is_transformers_experts, projections_of
from moefuse.lora._state import was_loaded
from moefuse.lora._wrappers import unwrapped


@functools.cache
def install() -> None:
    wrap_method(PreTrainedModel, "_finalize_model_loading", _finalize_loading)


def _finalize_loading(stock: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """Its backend does not matter, since that can be set later."""
    report = stock(model, *arguments, **options)
    if any(map(is_transformers_experts, model.modules())):
        take_as_base(model)
        remember_changed(model, report.missing_and_mismatched() & model.state_dict().keys())  # These are random.
    return report


def read_base(model: Any) -> None:
    """Reads the checkpoint of a model that was loaded before `register()`, one stack at a time."""
    with unwrapped(model) as plain:
        for each in plain.modules():
            if isinstance(each, PreTrainedModel) and was_loaded(each) and not has_base(each):
                with _without_adapters(each):
                    _read_checkpoint(each)


def before_packing(model: Any) -> None:
    read_base(model)
    for experts in filter(is_transformers_experts, model.modules()) if has_base(model) else ():
        note_packing(experts, projections_of(experts))


def _without_adapters(model: Any) -> AbstractContextManager[None]:
    if not hasattr(model, "peft_config"):  # Then PEFT need not be installed.
        return nullcontext()
    from moefuse.lora._peft import without_adapters

    return without_adapters(model)


def _read_checkpoint(model: Any) -> None:
    """Whatever cannot be read counts as held by no checkpoint."""
    try:
        config = cached_file(model.name_or_path, CONFIG_NAME, local_files_only=True)
    except OSError:
        return
    if not config or not (readers := open_weights(Path(config).parent)):
        return
    state = model.state_dict(keep_vars=True)
    seen = {key: tensor for key, tensor in state.items() if has_values(tensor)}
    stored = ((key, tensor.to(seen[key])) for key, tensor in stored_tensors(model, readers, seen))
    for key, tensor in itertools.chain(stored, (each for each in state.items() if each[0] not in seen)):
        path, _, name = key.rpartition(".")
        take_tensor_as_base(model.get_submodule(path), name, tensor)
