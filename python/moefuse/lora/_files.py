"""A folder of adapters as PEFT writes it: a configuration, and a file of tensors."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

CONFIG_FILE, TENSOR_FILE, PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"

#: Every key in the file of tensors starts with this.
PREFIX = "base_model.model."

USE_PEFT = "Load it with PEFT, whose adapters moefuse's backend runs too."

#: The options that give an adapter its rank and scale, with PEFT's defaults.
_SIZES = {"r": 8, "lora_alpha": 8, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}

#: The options that say what is adapted.
TARGETING = (
    *("target_parameters", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices"),
)

# These change no result, or none without an option that is refused.
_NOTES = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
)

# PEFT's other ways to initialise, such as PiSSA, rewrite the base weights.
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def unsupported_options(config: Mapping[str, Any]) -> list[str]:
    """Those that are on, and that adapters on experts cannot follow. An unknown one may change the result too."""
    return [
        f"{name}={value!r}"
        for name, value in config.items()
        if value and name not in (*_SIZES, *TARGETING, *_NOTES) and value not in _HARMLESS.get(name, ())
    ]


def lora_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `LoraConfig` that computes the same."""
    return {name: config[name] for name in (*_SIZES, *TARGETING, "task_type", "revision") if name in config}


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Reports whatever goes wrong with a file's contents as a ValueError that names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{file}: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    with naming(folder / CONFIG_FILE):
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it must hold a JSON object")
        if (method := stored.get("peft_type", "LORA")) != "LORA":
            raise ValueError(f"it does not describe LoRA: peft_type is {method!r}, not 'LORA'. {USE_PEFT}")
        if not isinstance(targets := stored.get("target_parameters"), list) or not targets:
            raise ValueError(f"it does not describe LoRA with a list of target_parameters. {USE_PEFT}")
        if options := unsupported_options(stored):
            raise ValueError(f"moefuse cannot follow {', '.join(options)}. {USE_PEFT}")
        # PEFT takes null for an option that is off, but not for a number.
        unset = [name for name, default in _SIZES.items() if not default and stored.get(name) is None]
        config = _SIZES | {name: value for name, value in stored.items() if name not in unset}
        config["target_modules"] = stored.get("target_modules") or []
        for name in "rank_pattern", "alpha_pattern", "use_rslora":
            if not isinstance(config[name], kind := type(_SIZES[name])):
                raise ValueError(f"{name} must be a {kind.__name__}, got {config[name]!r}")
        return config


def tensor_file(folder: Path) -> Path:
    pickled = (folder / PICKLE_FILE).exists() and not (folder / TENSOR_FILE).exists()
    return folder / (PICKLE_FILE if pickled else TENSOR_FILE)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """By their keys, without PREFIX."""
    from safetensors.torch import load_file

    with naming(file := tensor_file(folder)):
        stored = load_file(file) if file.name == TENSOR_FILE else torch.load(file, "cpu", weights_only=True)
        return {key.removeprefix(PREFIX): tensor for key, tensor in stored.items()}


def write(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Writes both files or nothing, and replaces none."""
    from safetensors.torch import save_file

    for name in CONFIG_FILE, TENSOR_FILE, PICKLE_FILE:
        if (folder / name).exists():
            raise FileExistsError(f"{folder / name} exists: save to another directory, or delete it first")
    text = json.dumps(config, indent=2, default=sorted) + "\n"  # PEFT keeps lists of names as sets.
    on_host = {PREFIX + key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}

    with ExitStack() as undo:
        for directory in *reversed(folder.parents), folder:
            if not directory.exists():
                directory.mkdir(exist_ok=True)
                undo.callback(directory.rmdir)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            save_file(on_host, Path(scratch, TENSOR_FILE), metadata={"format": "pt"})
            Path(scratch, CONFIG_FILE).write_text(text, encoding="utf-8")
            for name in TENSOR_FILE, CONFIG_FILE:
                os.rename(Path(scratch, name), folder / name)
                undo.callback((folder / name).unlink)
        undo.pop_all()
