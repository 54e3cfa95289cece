"""How PEFT lays out and names the adapters of `LoraConfig(target_parameters=...)`.

It stores the factors of all experts as two matrices: A [E * rank, in], with the expert varying slowest, and
B [out, rank * E], with the expert varying fastest. Their keys do not name the adapted parameter. PEFT wraps a module
once for each one, in the order of its parameters, and the depth of wrapping tells them apart.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moefuse.lora._adapters import check_size
from moefuse.lora._projections import Projection
from moefuse.lora._wrappers import without_inner_names

#: The version of PEFT whose layout this is.
PEFT_VERSION = "0.21.0"


class Size(NamedTuple):
    """Of an adapter that adds `alpha / rank * b @ a`."""

    rank: int
    alpha: float


def pack_a(a: Tensor) -> Tensor:
    return a.flatten(0, 1)


def pack_b(b: Tensor) -> Tensor:
    return b.permute(1, 2, 0).flatten(1)


def unpack(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Views [E, rank, in] and [E, out, rank] of PEFT's two matrices."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def keys_of(path: str, names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The keys of A and B for each adapted parameter of the module at `path`. The first is wrapped deepest."""
    stems = [path + ".base_layer" * depth for depth in reversed(range(len(names)))]
    return {name: (f"{stem}.lora_A.weight", f"{stem}.lora_B.weight") for name, stem in zip(names, stems, strict=True)}


def plain_name(name: str) -> str:
    """The name that a module or a parameter has in the model without adapters."""
    return name.replace(".base_layer", "")


def is_target(parameter: str, targets: Collection[str]) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def matches(pattern: str, parameter: str) -> bool:
    return re.match(rf"(.*\.)?({pattern})$", parameter) is not None


def size_in(config: Mapping[str, Any], parameter: str) -> Size:
    def setting(default: str, exceptions: str) -> Any:
        return next((value for key, value in config[exceptions].items() if matches(key, parameter)), config[default])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    try:
        check_size(rank, alpha)
    except ValueError as error:
        raise ValueError(f"by r, lora_alpha and their patterns, {parameter}'s {error}") from None
    # Rank-stabilised LoRA scales by alpha / sqrt(rank).
    return Size(rank, alpha * rank**0.5 if config["use_rslora"] else alpha)


def options_for(sizes: Mapping[str, Size]) -> dict[str, Any]:
    """The options of a `LoraConfig` that adapts just these parameters."""
    rank, alpha = next(iter(sizes.values()))
    return {
        "target_modules": [],
        "target_parameters": list(sizes),
        "r": rank,
        "lora_alpha": float(alpha),
        "rank_pattern": {f"^{name}": each.rank for name, each in sizes.items() if each.rank != rank},
        "alpha_pattern": {f"^{name}": float(each.alpha) for name, each in sizes.items() if each.alpha != alpha},
    }


def without_wrappers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], parameters: Collection[str]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Takes the names of wrappers, around the saved model or inside it, out of a file for these parameters."""
    first = without_inner_names(config["target_parameters"][0])
    outer = [first.removesuffix(name) for name in parameters if first.endswith(f".{name}")]
    prefix = "" if any(is_target(name, [first]) for name in parameters) else min(outer, key=len, default="")

    def clean(name: str) -> str:
        return re.sub(rf"^(\^?){re.escape(prefix)}", r"\1", without_inner_names(name))

    cleaned: dict[str, Any] = {"target_parameters": list(map(clean, config["target_parameters"]))}
    for name in "rank_pattern", "alpha_pattern":
        cleaned[name] = {clean(pattern): value for pattern, value in config[name].items()}
    return {**config, **cleaned}, {clean(key): tensor for key, tensor in tensors.items()}


def possible_layouts(config: Mapping[str, Any], transposed: bool) -> tuple[bool, ...]:
    """Whether the file's A and B may have changed places, each transposed, as PEFT had them before 0.19.1."""
    if (version := config.get("peft_version")) is None:
        # PEFT has recorded its version since 0.18, and inference_mode always. moefuse 0.1 recorded neither.
        return (False,) if transposed or "inference_mode" not in config else (False, True)
    if (parts := re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev)?", version)) is None:
        return False, True
    release = tuple(map(int, parts.groups()[:3]))
    if release > (0, 19, 1):
        return (False,)
    if parts[4]:
        return False, True
    return (release == (0, 19, 0) or (release < (0, 19, 0) and not transposed),)


def rearranged(
    tensors: Mapping[str, Tensor], path: str, stacks: Mapping[str, tuple[Projection, int]], layouts: Sequence[bool]
) -> dict[str, Tensor]:
    """The factors of one module's `stacks`, each with its rank, as today's PEFT stores them for a fresh model."""
    keys = keys_of(path, list(stacks))
    if missing := [key for pair in keys.values() for key in pair if key not in tensors]:
        raise ValueError(f"it lacks {missing[0]}")

    def misfit(order: Sequence[str], flipped: bool) -> str | None:
        for name, (key_a, key_b) in keys_of(path, order).items():
            projection, rank = stacks[name]
            inputs, outputs = (projection.inputs, projection.outputs)[:: -1 if flipped else 1]
            for key, shape in (
                (key_a, [projection.experts * rank, inputs]),
                (key_b, [outputs, rank * projection.experts]),
            ):
                if list(tensors[key].shape) != shape:
                    return f"{key} must have shape {shape} for this model, but has {list(tensors[key].shape)}"
                if not tensors[key].is_floating_point():
                    return f"{key} must have a float type, but has {tensors[key].dtype}"
        return None

    # A parameter that was once parametrised, as by PEFT's own forward, has moved to the end of the order.
    for order in itertools.permutations(stacks):
        if fitting := [flipped for flipped in layouts if misfit(order, flipped) is None]:
            break
    else:
        raise ValueError(misfit(list(stacks), layouts[0]))
    if len(fitting) > 1:
        raise ValueError(
            f"the factors of {path} fit the layouts from before and after PEFT 0.19.1: "
            "set peft_version in its configuration to the release that wrote it"
        )

    found: dict[str, Tensor] = {}
    for name, (key_a, key_b) in keys_of(path, order).items():
        a, b = unpack(tensors[key_a], tensors[key_b], stacks[name][0].experts)
        a, b = (b.mT, a.mT) if fitting[0] else (a, b)
        found |= dict(zip(keys[name], (pack_a(a), pack_b(b)), strict=True))
    return found
