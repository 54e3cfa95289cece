"""Finds a checkpoint's quantised matrices, the parameters that they become, and any fault, before a tensor is read."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from moefuse.integrations._quantized.schemes import Config, scheme_of
from moefuse.integrations._quantized.storage import Header, Storage
from moefuse.integrations._quantized.stored import Stored
from moefuse.nn._packed_modules import Stack, stacks_of

_STACKED = re.compile(r"(.*\.(?:gate_up|up|down)_proj)((?!_bias)(?:_\w+)?)")
_OF_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)")
_WIDE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Found = dict[str, Header]  # by suffix


class Dense(NamedTuple):
    """The matrices, outside the experts, that are decoded into one parameter or by one of the model's converters."""

    #: Each with the source pattern of the converter that it matches.
    matrices: list[tuple[Stored, str | None]]
    converter: Any


class Plan:
    """`stacks` and `dense` are by parameter. `routes` has that of each key, by the name that converters see."""

    def __init__(self, model: Any, conversions: list[Any], headers: dict[str, Header], config: Config) -> None:
        self.stacks: dict[str, Stored] = {}
        self.dense: dict[str, Dense] = {}
        self.routes: dict[str, str] = {}
        self._config, self._scheme, self._storages = copy.deepcopy(config), scheme_of(config), {}  # type: ignore[var-annotated]
        self._state, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._experts, self._found = stacks_of(model), self._group(headers)

        separate: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        for stem, found in self._found.items():
            stacked = not any(suffix.startswith(".") for suffix in found)
            target, pattern = self._convert(stem if stacked else stem + ".weight")
            if not stacked and (place := self._place_among_experts(stem, target, pattern)):
                separate[place[0]][place[1:]] = stem
            elif not _is_quantized(found):
                continue
            elif target in self._experts and stacked:
                self._add_stacked(target, stem, pattern)
            elif target in self._state:
                self._add_dense(target, stem, pattern)
        for target, stems in separate.items():
            if any(_is_quantized(self._found[stem]) for stem in stems.values()):
                self._add_separate(target, stems)
        for key in (key for key, header in headers.items() if header.dtype not in _WIDE):
            taken = self._rename(key) in self.routes or (tensor := self._state.get(self._convert(key)[0])) is None
            if not taken and tensor.is_floating_point():
                raise ValueError(f"moefuse cannot read {key}, which is {headers[key].dtype} and has no known scale")

    def _rename(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [])[0])

    def _convert(self, key: str) -> tuple[str, str | None]:
        target, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self._state)
        return (key, None) if target not in self._state and key in self._state else (target, pattern)

    def _converter(self, pattern: str | None) -> Any:
        return next((each for each in self._converters if pattern in each.source_patterns), None)

    def _group(self, headers: dict[str, Header]) -> dict[str, Found]:
        """The tensors by the name of their matrix. Biases and the like, which the model has too, are left out."""
        groups: dict[str, Found] = defaultdict(dict)
        for key in sorted(headers, key=dot_natural_key):
            stem, suffix = match.groups() if (match := _STACKED.fullmatch(key)) else _split_last(key)
            own = rename_source_key(key, self._renamings, [], self._prefix, self._state)[0] in self._state
            if suffix in ("", ".weight") or not own:
                groups[stem][suffix] = headers[key]
        return groups

    def _place_among_experts(self, stem: str, target: str, pattern: str | None) -> tuple[str, int, int] | None:
        """The stack, the expert and the part of a matrix that is one expert's."""
        if not (match := _OF_EXPERT.fullmatch(self._rename(stem + ".weight").removesuffix(".weight"))):
            return None
        module, expert, name = match.groups()
        if target in self._experts and (converter := self._converter(pattern)):
            merges = all(
                isinstance(each, MergeModulelist) or (isinstance(each, Concatenate) and each.dim == 1)
                for each in converter.operations
            )
            if not merges and _is_quantized(self._found[stem]):
                raise ValueError(f"moefuse cannot keep {stem} quantised, since its model rearranges it on loading")
            return target, int(expert), converter.source_patterns.index(pattern)
        # Some families have stacks in their float checkpoints, and so no converter.
        for stack, parts in ("gate_up_proj", ("gate_proj", "up_proj")), (name, (name,)):
            if name in parts and (target := self._convert(f"{module}.{stack}")[0]) in self._state:
                if target not in self._experts:
                    raise ValueError(f"moefuse cannot read {stem}: {target} is not on Transformers' experts interface")
                return target, int(expert), parts.index(name)
        return None

    def _add_separate(self, target: str, stems: dict[tuple[int, int], str]) -> None:
        stack = self._experts[target]
        experts, rows, columns = stack.shape
        parts = 2 if target.endswith("gate_up_proj") else 1
        if parts != stack.parts:
            raise ValueError(f"moefuse cannot read {target} from separate matrices, since its gate and up alternate")
        places = [(expert, part) for expert in range(experts) for part in range(parts)]
        if extra := stems.keys() - set(places):
            raise ValueError(f"the checkpoint has {stems[min(extra)]}, but the model has {experts} experts")
        for expert, part in (place for place in places if place not in stems):
            sibling = next((stem for place, stem in stems.items() if place[1] == part), None)
            name = _OF_EXPERT.sub(rf"\1.{expert}.\3", sibling) if sibling else f"half of {target}"
            raise ValueError(f"the checkpoint lacks {name}")
        self._add_stack(target, self._describe([stems[place] for place in places], (experts, rows, columns), parts))

    def _add_stacked(self, target: str, stem: str, pattern: str | None) -> None:
        stack = self._experts[target]
        if "" in self._found[stem] and self._config["quant_method"] != "moefuse" and (pattern or stack.transposed):
            raise ValueError(f"moefuse cannot read {stem}, a quantised stack that may be [experts, inputs, outputs]")
        self._add_stack(target, self._describe([stem], stack.shape, stacked=stack.parts))

    def _add_stack(self, target: str, stored: Stored) -> None:
        if stored.layout.block_columns % 16 and stored.layout.block_columns < stored.shape[2]:
            raise ValueError(f"{target} has blocks of {stored.layout.block_columns} inputs, which is no multiple of 16")
        self.stacks[target] = stored
        self._route(target, stored)

    def _add_dense(self, target: str, stem: str, pattern: str | None) -> None:
        shapes: list[Any] = (
            [tuple(self._state[target].shape)] if pattern is None else list(_possible_shapes(self._found[stem]))
        )
        if not shapes or len(shapes[0]) != 2:
            raise ValueError(f"moefuse cannot read {stem}: it is quantised, and neither experts nor a matrix")
        shape = min(shapes, key=lambda shape: len(self._closest(stem, self._found[stem], shape[0], shape[1], 0, ())[1]))
        stored = self._describe([stem], (1, *shape))
        self.dense.setdefault(target, Dense([], self._converter(pattern))).matrices.append((stored, pattern))
        self._route(target, stored)

    def _route(self, target: str, stored: Stored) -> None:
        self.routes |= {self._rename(key): target for key in stored.keys()}  # noqa: SIM118

    def _closest(self, stem: str, found: Found, n: int, k: int, stacked: int, lead: Any) -> tuple[int, list[str]]:
        """Which of the scheme's storages has the fewest faults, and those."""
        if (n, k, stacked) not in self._storages:
            self._storages[n, k, stacked] = list(self._scheme(n, k, stacked))
        faults = [storage.faults(stem, found, lead) for storage in self._storages[n, k, stacked]]
        unknown = (0, [f"{stem} is not stored as {self._config['quant_method']} stores such a matrix"])
        return min(enumerate(faults), key=lambda each: len(each[1]), default=unknown)

    def _describe(self, stems: list[str], shape: Any, parts: int = 1, stacked: int = 0) -> Stored:
        form, first = (shape[1] // parts, shape[2], stacked), self._found[stems[0]]
        index, faults = self._closest(stems[0], first, *form, shape[:1] if stacked else ())
        _raise_any(faults)
        storage: Storage = self._storages[form][index]
        headers = {suffix: first[suffix] for suffix in storage.fields}
        exact = {
            suffix: each._replace(dtypes=(headers[suffix].dtype,), shapes=(headers[suffix].shape,))  # type: ignore[arg-type]
            for suffix, each in storage.fields.items()
        }
        for stem in stems[1:]:
            _raise_any(storage._replace(fields=exact).faults(stem, self._found[stem]))
        others = dict.fromkeys(stem + suffix for stem in stems for suffix in self._found[stem] if suffix not in headers)
        layout = storage.layout if stacked else storage.layout._replace(parts=parts)
        return Stored(
            stems, shape, layout, headers, partial(_storage, self._config, form, index), bool(stacked), others
        )


def own_stored(name: str, stack: Stack, config: Config) -> Stored:
    """How moefuse's own scheme stores a stack."""
    experts, rows, columns = stack.shape
    storage = partial(_storage, config, (rows, columns, stack.parts), 0)
    headers = {suffix: Header(each.dtypes[0], (experts, *each.shapes[0])) for suffix, each in storage().fields.items()}
    return Stored([name], stack.shape, storage().layout, headers, storage, stacked=True)


def _storage(config: Config, form: tuple[int, int, int], index: int) -> Storage:
    return list(scheme_of(config)(*form))[index]


def _split_last(key: str) -> tuple[str, str]:
    stem, _, last = key.rpartition(".")
    return stem, "." + last


def _is_quantized(found: Found) -> bool:
    """Codes, or a scale, say so: one without the other is a fault, and not a float matrix."""
    marks = (".weight_", ".qweight", ".qzeros", ".scale", "_blocks", "_scale")
    main = found.get(".weight") or found.get("")
    return (main is not None and main.dtype not in _WIDE) or any(suffix.startswith(marks) for suffix in found)


def _possible_shapes(found: Found) -> Iterator[tuple[int, int]]:
    """Those that a matrix can have with these codes, where the model does not tell."""
    for suffix in ".weight", ".weight_packed", ".qweight":
        if suffix in found and len(found[suffix].shape) == 2:
            rows, columns = found[suffix].shape
            for codes in 1, 2, 4, 8:
                yield from ((rows, columns * codes), (columns, rows * codes), (columns * codes, rows))


def _raise_any(faults: list[str]) -> None:
    if faults:
        raise ValueError(f"moefuse cannot read this checkpoint: {'; '.join(faults)}")
