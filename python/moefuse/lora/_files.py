"""Adapters on disk, as PEFT keeps those of `LoraConfig(target_parameters=...)`.

PEFT stores the factors of all experts as two matrices: A [E * rank, in], with the expert varying slowest, and
B [out, rank * E], with the expert varying fastest. Their keys do not name the adapted parameter. PEFT wraps a module
once for each one, in the order of its parameters, and the depth of wrapping tells them apart.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from moefuse.lora._adapters import Adapter, LoraExperts, find_experts, install
from moefuse.lora._projections import Projection, projections_of

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"

_USE_PEFT = "Load it with PEFT, and call moefuse.integrations.peft.fuse_adapters."


def save_adapters(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the model's adapters for `load_adapters` or `peft.PeftModel.from_pretrained`. Replaces no file."""
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}
    adapters: dict[str, Adapter] = {}
    for path, module in model.named_modules():
        if path and isinstance(module, LoraExperts):
            for name, (key_a, key_b) in _keys(path, list(module.adapters)).items():
                adapter = adapters[f"{path}.{name}"] = cast(Adapter, module.adapters[name])
                if hasattr(adapter.a, "device_mesh"):
                    raise ValueError(
                        f"the adapters of {path} are sharded over ranks: save them with torch.distributed.checkpoint, "
                        "or load the full state dict into a model that is not sharded, and pass that"
                    )
                tensors[key_a] = adapter.a.detach().flatten(0, 1).cpu().contiguous()
                tensors[key_b] = adapter.b.detach().permute(1, 2, 0).flatten(1).cpu().contiguous()
    if not adapters:
        raise ValueError("model has no LoraExperts among its submodules")

    first = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "target_modules": [],
        "target_parameters": list(adapters),
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {f"^{name}": each.rank for name, each in adapters.items() if each.rank != first.rank},
        "alpha_pattern": {f"^{name}": each.alpha for name, each in adapters.items() if each.alpha != first.alpha},
    }
    folder = Path(directory)
    for file in folder / CONFIG_FILE, folder / TENSOR_FILE:
        if file.exists():
            raise FileExistsError(f"{file} exists: save to another directory, or delete it first")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / TENSOR_FILE, metadata={"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def load_adapters(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Like `add_adapters`, with what `save_adapters` or PEFT wrote. After an error the model is as it was."""
    from safetensors.torch import load_file

    folder = Path(directory)
    config = json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8"))
    if config.get("peft_type") != "LORA" or not config.get("target_parameters"):
        raise ValueError(f"{folder / CONFIG_FILE} does not describe LoRA with target_parameters. {_USE_PEFT}")
    tensors = load_file(folder / TENSOR_FILE)

    experts = find_experts(model)
    loaded: dict[str, dict[str, Adapter]] = {}
    for path, module in experts.items():
        projections = projections_of(module)
        names = [name for name in projections if _is_target(f"{path}.{name}", config["target_parameters"])]
        for name, keys in _keys(path, names).items():
            adapter = _new_adapter(config, f"{path}.{name}", projections[name])
            _fill(adapter, tensors, *keys)
            loaded.setdefault(path, {})[name] = adapter
    if tensors or not loaded:
        raise ValueError(f"{folder} adapts other things than this model's experts: {list(tensors)[:3]}. {_USE_PEFT}")

    replacements = {path: LoraExperts(experts[path], rank=1) for path in loaded}
    for path, replacement in replacements.items():
        replacement.adapters = torch.nn.ModuleDict(loaded[path])
    install(model, replacements)


def _keys(path: str, names: Collection[str]) -> dict[str, tuple[str, str]]:
    """The keys of A and B for each adapted parameter of the module at `path`. The first is wrapped deepest."""
    stems = [f"base_model.model.{path}{'.base_layer' * depth}" for depth in reversed(range(len(names)))]
    return {name: (f"{stem}.lora_A.weight", f"{stem}.lora_B.weight") for name, stem in zip(names, stems, strict=True)}


def _is_target(parameter: str, targets: Collection[str]) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def _new_adapter(config: Mapping[str, Any], parameter: str, projection: Projection) -> Adapter:
    def setting(default: str, exceptions: str) -> Any:
        patterns = (config.get(exceptions) or {}).items()
        return next((value for key, value in patterns if re.match(rf"(.*\.)?({key})$", parameter)), config[default])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    # Rank-stabilised LoRA scales by alpha / sqrt(rank).
    return Adapter(projection, rank, alpha * rank**0.5 if config.get("use_rslora") else alpha)


@torch.no_grad()
def _fill(adapter: Adapter, tensors: dict[str, Tensor], key_a: str, key_b: str) -> None:
    """Moves the adapter's two tensors out of `tensors`."""
    (experts, rank, inputs), outputs = adapter.a.shape, adapter.b.shape[1]
    for key, shape in (key_a, [experts * rank, inputs]), (key_b, [outputs, rank * experts]):
        if key not in tensors:
            raise ValueError(f"{TENSOR_FILE} lacks {key}")
        if list(tensors[key].shape) != shape:
            raise ValueError(f"{key} must have shape {shape} for this model, but has {list(tensors[key].shape)}")
    adapter.a.copy_(tensors.pop(key_a).view(experts, rank, inputs))
    adapter.b.copy_(tensors.pop(key_b).view(outputs, rank, experts).permute(2, 0, 1))
