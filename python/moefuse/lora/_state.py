"""What a file of adapters holds beside the factors, and the checks on its way into and out of a model."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from moefuse.lora._files import USE_PEFT
from moefuse.nn.router import Router

# A module's attribute for the names of its tensors that differ from the base checkpoint's, though they may be frozen.
_CHANGED = "_changed_with_adapters"

#: A module of experts has these attributes once it has been trained without adapters, or has had some merged into it.
TRAINED, MERGED = "_trained_in_full", "_has_merged_adapters"


def changed_tensors(model: Module, adapters: Collection[Module]) -> list[str]:
    """The names of all that training moves outside `adapters`: unfrozen parameters, biases that balance, statistics."""
    own = {id(parameter) for module in adapters for parameter in module.parameters()}
    names = [name for name, each in model.named_parameters() if each.requires_grad and id(each) not in own]
    for path, module in model.named_modules(memo=set(adapters)):
        moving = dict(module.named_buffers(recurse=False)) if isinstance(module, (Router, _NormBase)) else {}
        names += [f"{path}.{name}".removeprefix(".") for name in (*moving, *vars(module).get(_CHANGED, ()))]
    return list(dict.fromkeys(names))


def remember_changed(model: Module, names: Iterable[str]) -> None:
    """Every later file of the model's adapters then has these tensors too."""
    for path, _, name in (each.rpartition(".") for each in names):
        attributes = vars(model.get_submodule(path))
        attributes[_CHANGED] = sorted({*attributes.get(_CHANGED, ()), name})


def base_of(model: Module) -> dict[str, Any]:
    """The options from which `AutoPeftModel` builds the base model."""
    if not (name := getattr(model, "name_or_path", None)):
        return {"base_model_name_or_path": None}
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    return {"base_model_name_or_path": name, "auto_mapping": kind}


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
