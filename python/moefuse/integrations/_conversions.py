"""Reads what `save_pretrained` wrote, in the published format with a key for each expert, into an existing model."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moefuse.formats import PackedWeights
from moefuse.lora._files import naming

#: The function that reads each key's tensor.
Readers = dict[str, Callable[[], Tensor]]


def open_weights(folder: Path) -> Readers:
    """Empty if the folder has no model."""
    names = [SAFE_WEIGHTS_NAME] if (folder / SAFE_WEIGHTS_NAME).exists() else []
    if not names and (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        with naming(index):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    readers: Readers = {}
    for name in names:
        with naming(folder / name):
            file = safe_open(folder / name, "pt")
        readers |= {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
    return readers


@torch.no_grad()
def load_weights(model: Any, readers: Readers) -> None:
    """It holds one stack at a time beside the model. Packed weights are frozen, and stay as they are."""
    state = model.state_dict(keep_vars=True)
    wanted = {key: tensor for key, tensor in state.items() if not isinstance(tensor, PackedWeights)}
    loaded = set()
    for name, tensor in stored_tensors(model, readers, wanted):
        if tensor.shape != wanted[name].shape:
            raise ValueError(f"{name} must be {list(wanted[name].shape)}, but is {list(tensor.shape)}")
        loaded.add(id(wanted[name].copy_(tensor)))  # Of tied weights, one is stored.
    unsaved = model._keys_to_ignore_on_save or ()
    if missing := [key for key, tensor in wanted.items() if id(tensor) not in loaded and key not in unsaved]:
        raise ValueError(f"it lacks {missing[0]}")


def stored_tensors(model: Any, readers: Readers, wanted: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Those of `wanted` that the files have, under the model's keys and in its layout."""
    # A model that was loaded is saved by the conversions that it came through, and any other by its family's.
    choices = get_model_conversion_mapping(model), getattr(model, "_weight_conversions", None) or []
    return _converted(model, max((_plan(each, readers, wanted) for each in choices), key=len))


def _plan(conversions: list[Any], readers: Readers, wanted: dict[str, Tensor]) -> dict[str, Any]:
    """For each of the model's keys, its reader or a converter that has been given those of its parts."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    plan: dict[str, Any] = {}
    for key in sorted(readers, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters)
        if target not in wanted:
            target, pattern = key, None
        if pattern is not None:
            if target not in plan:
                plan[target] = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
            plan[target].add_tensor(target, key, pattern, readers[key])
        elif target in wanted:
            plan[target] = readers[key]
    return plan


def _converted(model: Any, plan: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    while plan:
        name, source = plan.popitem()
        if not isinstance(source, WeightConverter):
            yield name, source()
            continue
        for key, value in source.convert(name, model=model, config=model.config).items():
            yield key, value[0] if isinstance(value, list) else value
