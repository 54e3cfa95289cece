"""What a checkpoint and the caller of `from_pretrained` say about quantisation."""

import copy
import json
from pathlib import Path
from typing import Any, Literal

from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefuse.lora._projections import on_backend

#: What to do with the experts: round float ones, keep quantised ones as they are, or decode them.
Task = Literal["quantize", "keep", "decode"]


class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """What `quantization_config` returns."""

    def __init__(self, dequantize: bool, **options: Any) -> None:
        self.quant_method, self.dequantize, self.options = "moefuse", dequantize, options
        if dequantize and self.rounds():
            raise ValueError("dequantize=True takes no other option")

    def rounds(self) -> bool:
        return any(value != (16 if name == "activation_bits" else None) for name, value in self.options.items())


class StoredConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The `quantization_config` of config.json, which is saved as it was read."""

    quant_method = "moefuse"  # So that no library looks for its own quantised modules.

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.entries)


def own_config(options: dict[str, Any]) -> StoredConfig:
    return StoredConfig({"quant_method": "moefuse", **options})


def choose(config: Any, given: Any) -> tuple[StoredConfig, Task] | None:
    """How moefuse loads this model, or None if Transformers does. It may turn `config` to moefuse's backend."""
    text, ours = config.get_text_config(decoder=True), isinstance(given, Request)
    stored = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    stored = stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
    if stored is not None and not isinstance(stored, dict):
        raise ValueError(f"the quantization_config of config.json must be an object, but is {stored!r}")
    needed = ours or (stored or {}).get("quant_method") == "moefuse"
    if not needed and not on_backend(text):
        return None
    stored = stored or _modelopt_file(config)
    if stored is not None and "quant_algo" in stored:  # ModelOpt does not always name itself.
        stored = {"quant_method": "modelopt"} | stored
    rounds = ours and given.rounds()

    task: Task
    if stored is None:
        if not ours:
            return None
        if not rounds:
            raise ValueError("the checkpoint is not quantised, so quantization_config() needs a format or bits")
        chosen, task = own_config(given.options), "quantize"
    elif stored.get("quant_method") == "bitsandbytes" and not ours:  # It leaves stacked experts as floats.
        return None
    elif rounds:
        raise ValueError(
            f"the checkpoint is already quantised, by {stored.get('quant_method')}: pass no format or bits"
        )
    else:
        chosen, task = StoredConfig(stored), "decode" if getattr(given, "dequantize", False) else "keep"

    if task != "decode" and not on_backend(text):
        if text._experts_implementation is not None:
            raise ValueError(
                f"experts that moefuse quantises need experts_implementation='moefuse', not "
                f"{text._experts_implementation!r}. For floats, pass moefuse's quantization_config(dequantize=True)."
            )
        config._experts_implementation = "moefuse"
    return chosen, task


def _modelopt_file(config: Any) -> dict[str, Any] | None:
    """Some of NVIDIA's checkpoints have their scheme in a file of its own."""
    name, revision = config.name_or_path, getattr(config, "_commit_hash", None)
    if not name or not (revision or Path(name).is_dir()):
        return None
    quiet = {f"_raise_exceptions_for_{each}": False for each in ("missing_entries", "connection_errors", "gated_repo")}
    if (file := cached_file(name, "hf_quant_config.json", revision=revision, **quiet)) is None:
        return None
    try:
        entries = dict(json.loads(Path(file).read_bytes())["quantization"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} must be JSON with the object 'quantization': {error!r}") from error
    return entries if entries.get("quant_algo") else None  # Without one, it is about the cache alone.
