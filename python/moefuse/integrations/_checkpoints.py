"""Makes `save_pretrained` and `Trainer` keep all that was trained in a model on the backend, and bring it back."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, is_accelerate_available

from moefuse.integrations._patching import wrap_method
from moefuse.lora import _files
from moefuse.lora._adapters import LoraExperts
from moefuse.lora._projections import runs_on_moefuse, wraps_experts
from moefuse.lora._wrappers import innermost, unwrapped, without_inner_names


@functools.cache
def install() -> None:
    wrap_method(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap_method(PreTrainedModel, "get_adapter_state_dict", _adapter_state)
    if not is_accelerate_available():  # Then there is no Trainer.
        return
    from transformers import Trainer

    wrap_method(Trainer, "train", _train)
    wrap_method(Trainer, "_load_from_checkpoint", _resume)
    wrap_method(Trainer, "_load_best_model", _load_best)
    wrap_method(Trainer, "_load_optimizer_and_scheduler", _resume_optimizer)


def _save_pretrained(stock: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    _require_visible_adapters(model)
    return stock(model, *arguments, **options)


def _train(stock: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
    if trainer.args.save_strategy != "no" and isinstance(model := innermost(trainer.model), PreTrainedModel):
        _require_visible_adapters(model)
    return stock(trainer, *arguments, **options)


def _require_visible_adapters(model: Any) -> None:
    for name, module in model.named_modules():
        if isinstance(module, LoraExperts) or (wraps_experts(module) and not model._hf_peft_config_loaded):
            raise ValueError(
                f"{type(model).__name__} does not know of the adapters at {name}, and would save a checkpoint that "
                "loads with random experts. Give this whole model to add_adapters, or save the PeftModel around it, "
                "or use moefuse.lora.save_adapters"
            )


def _adapter_state(stock: Any, model: Any, adapter_name: Any = None, state_dict: Any = None) -> Any:
    """Transformers' own leaves out the parameters that were unfrozen, and keeps wrappers' names in the keys."""
    if not _has_adapters(model):
        return stock(model, adapter_name, state_dict)
    from moefuse.lora._peft import changed_base_tensors

    state = model.state_dict() if state_dict is None else state_dict
    state = {without_inner_names(key): tensor for key, tensor in state.items()}
    with unwrapped(model):
        return stock(model, adapter_name, state) | {
            key: state[key] for key in changed_base_tensors(model) if key in state
        }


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
        if _has_adapters(model):
            return _restore_adapters(model, folder)
        return any(map(runs_on_moefuse, model.modules())) and _restore_converted(model, folder)


def _restore_adapters(model: Any, folder: Path) -> bool:
    """`Trainer` saves the adapters of any model, but loads only those of a `PeftModel`."""
    if not (file := _files.tensor_file(folder)).exists():
        return False
    from moefuse.lora._peft import fill

    tensors = _files.read_tensors(folder)
    with _files.naming(file):
        fill(model, tensors)
    return True


def _restore_converted(model: Any, folder: Path) -> bool:
    """`save_pretrained` converts to the published format, with a key for each expert. `Trainer` does not convert back.

    It calls `load_state_dict(strict=False)`, which passes over those keys. So `from_pretrained` reads them here.
    """
    if _stored_keys(folder) <= model.state_dict().keys():
        return False
    widest = functools.reduce(torch.promote_types, {each.dtype for each in model.parameters()})
    stored, report = type(model).from_pretrained(
        folder, dtype=widest, experts_implementation=model.get_experts_implementation(), output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {min(report['missing_keys'])}")
    model.load_state_dict(stored.state_dict())
    return True


def _stored_keys(folder: Path) -> set[str]:
    if (file := folder / SAFE_WEIGHTS_NAME).exists():
        with _files.naming(file), safe_open(file, "pt") as tensors:
            return set(tensors.keys())
    if (file := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        with _files.naming(file):
            return set(json.loads(file.read_bytes())["weight_map"])
    return set()


def _is_sharded(trainer: Any) -> bool:
    """FSDP and DeepSpeed resume from files of their own, which have the model's keys."""
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def _has_adapters(model: Any) -> bool:
    return any(map(wraps_experts, model.modules()))
