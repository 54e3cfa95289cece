"""Low-rank adapters on stacked experts, which never form a full-size weight, and their files in PEFT's format."""

from moefuse.lora._adapters import LoraExperts
from moefuse.lora._model import add_adapters, load_adapters, save_adapters

__all__ = ["LoraExperts", "add_adapters", "load_adapters", "save_adapters"]
