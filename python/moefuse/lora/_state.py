"""What a file of adapters says of its base, and the checks on its way into and out of a model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from moefuse.lora._files import USE_PEFT


def base_of(model: Module) -> dict[str, Any]:
    """The options from which `AutoPeftModel` builds the base model."""
    if not (name := getattr(model, "name_or_path", None)) or not was_loaded(model):
        return {"base_model_name_or_path": None}
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    return {"base_model_name_or_path": name, "auto_mapping": kind}


def was_loaded(model: Module) -> bool:
    """`from_config` gives a model the name of its configuration's checkpoint too, but no conversions."""
    conversions = getattr(model, "_weight_conversions", None)
    return getattr(getattr(model, "hf_quantizer", None), "conversions", conversions) is not None


def require_whole(tensors: Mapping[str, Any]) -> None:
    """Raises unless this process holds all the values of each tensor."""
    for name, tensor in tensors.items():
        flattened = getattr(tensor, "_fsdp_flattened", False) and tensor.dim() == 1
        if flattened or hasattr(tensor, "device_mesh") or getattr(tensor, "ds_shape", tensor.shape) != tensor.shape:
            raise ValueError(
                f"{name} is sharded over ranks: use torch.distributed.checkpoint or your trainer's checkpoints, "
                "or move the full state dict through a model that is not sharded"
            )
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, which holds no values")


def require_fit(stored: Mapping[str, Tensor], adapters: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> None:
    """Raises unless a file holds all of `adapters`, and beside them only tensors of `base`."""
    if missing := [key for key in adapters if key not in stored]:
        raise ValueError(f"it lacks {missing[0]}")
    places = {**base, **adapters}
    if unknown := [key for key in stored if key not in places]:
        raise ValueError(f"it adapts other things than this model has: {unknown[:3]}. {USE_PEFT}")
    require_whole({key: places[key] for key in stored})
    for key, tensor in stored.items():
        if tensor.shape != places[key].shape:
            raise ValueError(
                f"{key} must have shape {list(places[key].shape)} for this model, but has {list(tensor.shape)}"
            )
