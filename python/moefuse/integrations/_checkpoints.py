"""Makes `save_pretrained` and `Trainer` keep all that was trained in a model on the backend, and bring it back."""

import dataclasses
import functools
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torch.nn import Parameter
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import id_tensor_storage
from transformers.utils import is_accelerate_available

from moefuse.formats import PackedWeights
from moefuse.integrations._base_model import read_base
from moefuse.integrations._conversions import load_weights, open_weights
from moefuse.integrations._patching import wrap_method
from moefuse.integrations._quantized import require_known_stacks
from moefuse.lora import _files
from moefuse.lora._adapters import LoraExperts
from moefuse.lora._changes import MERGED, REBUILT, as_floats, has_base, note_changes, remember_changed
from moefuse.lora._checksums import has_values
from moefuse.lora._projections import has_lora_on_moefuse, runs_on_moefuse, wraps_experts
from moefuse.lora._state import require_whole
from moefuse.lora._wrappers import innermost, unwrapped, without_inner_names


@functools.cache
def install() -> None:
    wrap_method(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap_method(PreTrainedModel, "get_adapter_state_dict", _adapter_state)
    wrap_method(PreTrainedModel, "load_adapter", _load_adapter)
    if not is_accelerate_available():  # Then there is no Trainer.
        return
    from transformers import Trainer

    wrap_method(Trainer, "train", _train)
    wrap_method(Trainer, "_load_from_checkpoint", _resume)
    wrap_method(Trainer, "_load_best_model", _load_best)
    wrap_method(Trainer, "_load_optimizer_and_scheduler", _resume_optimizer)


def _save_pretrained(
    stock: Any,
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *more: Any,
    **options: Any,
) -> None:
    """Adapters are saved alone, with their base's name. A base that no checkpoint holds is saved beside them."""
    _require_visible_adapters(model)
    if (
        _is_marked(model, MERGED)
        and not model._hf_peft_config_loaded
        and Path(save_directory, _files.CONFIG_FILE).exists()
    ):
        raise FileExistsError(
            f"{save_directory} holds adapters, which from_pretrained would add to the merged model a second time: "
            "save it to another directory"
        )
    save = functools.partial(stock, model, save_directory, is_main_process)
    if model._hf_peft_config_loaded:
        as_it_is = not _saves_changes(model) or _fits_checkpoint(model)
    else:
        as_it_is = not _has_adapters(model)
    if as_it_is:
        save(state_dict, *more, **options)
        return
    from moefuse.lora._peft import base_state, note_residuals, with_base, without_adapters

    with without_adapters(model):
        save(state_dict and base_state(state_dict), *more, **options)
    if model._hf_peft_config_loaded:  # Deleted adapters leave their empty layers.
        note_residuals(model)
        with with_base(model, str(Path(save_directory).absolute())):
            save(state_dict, *more, **options)


def _fits_checkpoint(model: Any) -> bool:
    """Whether its checkpoint and a file of adapters, with the tensors that have changed, make up the whole model."""
    from moefuse.lora._peft import adapter_modules, untied_weight

    read_base(model)
    note_changes(model, adapter_modules(model))
    return bool(model.name_or_path) and not _is_marked(model, REBUILT) and untied_weight(model) is None


def _is_marked(model: Any, mark: str) -> bool:
    return any(mark in vars(module) for module in model.modules())


def _train(stock: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
    model = innermost(trainer.model)
    if trainer.args.save_strategy != "no":
        _require_savable(model)
    _require_gathered(trainer, model)
    if has_base(model):  # Once they are sharded, the weights' values cannot tell that they were trained.
        with unwrapped(model):
            remember_changed(model, [name for name, each in model.named_parameters() if each.requires_grad])
    return stock(trainer, *arguments, **options)


def _require_savable(model: Any) -> None:
    if isinstance(model, PreTrainedModel):
        _require_visible_adapters(model)
        require_known_stacks(model)
    elif not hasattr(model, "peft_config") and any(isinstance(each, PackedWeights) for each in model.parameters()):
        raise ValueError(
            f"Trainer would save {type(model).__name__} with safetensors, which cannot store packed experts. "
            "Give it the Transformers or PEFT model, or use save_strategy='no' and moefuse.lora.save_adapters"
        )


def _require_gathered(trainer: Any, model: Any) -> None:
    """Under ZeRO-3, `Trainer` gathers only those parameters of a `PeftModel` that train."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if getattr(plugin, "zero_stage", None) != 3 or not hasattr(model, "get_base_model") or not _saves_changes(model):
        return
    from moefuse.lora._peft import changed_base_tensors

    for key, tensor in changed_base_tensors(model.get_base_model()).items():
        if isinstance(tensor, Parameter) and not tensor.requires_grad:
            raise ValueError(
                f"{key} differs from the checkpoint's, and Trainer saves no frozen parameter under ZeRO-3: "
                "unfreeze it, or save and reload the base model before adding adapters"
            )


def _require_visible_adapters(model: Any) -> None:
    for name, module in model.named_modules():
        unknown = wraps_experts(module) and module.lora_A and not model._hf_peft_config_loaded
        if unknown or isinstance(module, LoraExperts):
            raise ValueError(
                f"{type(model).__name__} does not know of the adapters at {name}, and would save a checkpoint that "
                "loads with random experts. Give this whole model to add_adapters, or save the PeftModel around it, "
                "or use moefuse.lora.save_adapters"
            )


def _adapter_state(stock: Any, model: Any, adapter_name: Any = None, state_dict: Any = None) -> Any:
    """Transformers' own leaves out the parameters that were unfrozen, and keeps wrappers' names in the keys."""
    if not _saves_changes(model):
        return stock(model, adapter_name, state_dict)
    from moefuse.lora._peft import changed_base_tensors

    state = model.state_dict() if state_dict is None else state_dict
    state = {without_inner_names(key): tensor for key, tensor in state.items()}
    with unwrapped(model):
        changed = changed_base_tensors(model, state) if state else {}  # Ranks that do not write may get an empty one.
        require_whole({key: tensor for key, tensor in changed.items() if key not in state})
        tensors = stock(model, adapter_name, state) | as_floats(changed)
    # PEFT stores an adapted embedding or head too, and safetensors refuses a tied weight under both of its names.
    uses = Counter(map(id_tensor_storage, tensors.values()))
    return {key: each.clone() if uses[id_tensor_storage(each)] > 1 else each for key, each in tensors.items()}


def _load_adapter(
    stock: Any, model: Any, peft_model_id: Any = None, adapter_name: Any = None, *more: Any, **options: Any
) -> Any:
    """Transformers' own adds the adapter's layers and then reads its file, which is the step to amend."""
    model._load_pretrained_model = functools.partial(_read_adapter, type(model)._load_pretrained_model, adapter_name)
    try:
        return stock(model, peft_model_id, adapter_name, *more, **options)
    finally:
        del model._load_pretrained_model


def _read_adapter(stock: Any, adapter: str | None, *, model: Any, load_config: Any, **options: Any) -> Any:
    """Transformers' own passes over `modules_to_save` and trained tokens, and unties and unfreezes what it loads."""
    if not has_base(model):
        return stock(model=model, load_config=load_config, **options)
    from moefuse.lora._peft import keys_of_copies

    keys = keys_of_copies(model, adapter or "default")
    renamings = [WeightRenaming(f"^{stored}$", own) for stored, own in keys.items()]
    load_config = dataclasses.replace(load_config, weight_mapping=[*load_config.weight_mapping, *renamings])
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            places[parameter].append((module, name))
    report = stock(model=model, load_config=load_config, **options)
    for before, tied in places.items():
        if (loaded := next((each for place in tied if (each := getattr(*place)) is not before), None)) is None:
            continue
        for module, name in tied:
            setattr(module, name, loaded.requires_grad_(before.requires_grad))
            if not has_values(before):  # There is no checksum to show the change.
                remember_changed(module, [name])
    return report


def _resume(stock: Any, trainer: Any, resume_from_checkpoint: str, *arguments: Any, **options: Any) -> None:
    if not _restore(trainer, Path(resume_from_checkpoint)):
        stock(trainer, resume_from_checkpoint, *arguments, **options)


def _load_best(stock: Any, trainer: Any) -> None:
    if not _restore(trainer, Path(trainer.state.best_model_checkpoint)):
        stock(trainer)


def _resume_optimizer(stock: Any, trainer: Any, checkpoint: str | None) -> None:
    stock(trainer, checkpoint)
    if checkpoint is not None and not _is_sharded(trainer) and _has_adapters(trainer.model):
        from moefuse.lora._migration import pack_moments

        pack_moments(trainer.model, trainer.optimizer)


def _restore(trainer: Any, folder: Path) -> bool:
    """Loads a checkpoint that `Trainer` would not load rightly. False if it is not one of those."""
    if _is_sharded(trainer) or not isinstance(innermost(trainer.model), PreTrainedModel):
        return False
    with unwrapped(trainer.model) as model:
        if not _has_adapters(model) and not any(map(runs_on_moefuse, model.modules())):
            return False
        restore = _restore_adapters if _has_adapters(model) or model._hf_peft_config_loaded else _restore_converted
        return restore(model, folder)


def _restore_adapters(model: Any, folder: Path) -> bool:
    """`Trainer` saves the adapters of any model, but loads only those of a `PeftModel`."""
    if not (file := _files.tensor_file(folder)).exists():
        return False
    from moefuse.lora._peft import fill, without_adapters

    tensors = _files.read_tensors(folder)
    if base := open_weights(folder):
        with without_adapters(model), _files.naming(folder):
            load_weights(model, base)
    with _files.naming(file):
        fill(model, tensors)
    return True


def _restore_converted(model: Any, folder: Path) -> bool:
    """`save_pretrained` converts to the published format, with a key for each expert. `Trainer` does not convert back.

    It calls `load_state_dict(strict=False)`, which passes over those keys.
    """
    if not (readers := open_weights(folder)) and _files.tensor_file(folder).exists():
        raise ValueError(f"{folder} holds adapters, but the model has none: add them as that run did, and then resume")
    if readers.keys() <= model.state_dict().keys():
        return False
    with _files.naming(folder):
        load_weights(model, readers)
    return True


def _is_sharded(trainer: Any) -> bool:
    """FSDP and DeepSpeed resume from files of their own, which have the model's keys."""
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def _saves_changes(model: Any) -> bool:
    """Whether its file of adapters holds the changes to its base too."""
    return _has_adapters(model) or has_lora_on_moefuse(model)


def _has_adapters(model: Any) -> bool:
    return any(map(wraps_experts, model.modules()))
