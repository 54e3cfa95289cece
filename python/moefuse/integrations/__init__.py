"""moefuse inside other libraries. None of them is imported until its integration is used."""

import importlib
from types import ModuleType

from moefuse.integrations import peft, transformers

__all__ = ["peft", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name in ("deepspeed", "megatron", "torchtitan"):  # Each imports its trainer.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
