"""Says how each experts module of a model runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse._kernels import kernels_for
from moefuse._library import autocast_type, cast_type
from moefuse.formats import PackedWeights
from moefuse.lora._adapters import LoraExperts
from moefuse.lora._projections import (
    is_ours,
    is_transformers_experts,
    on_backend,
    projections_of,
    takes_factors,
    wraps_experts,
)

#: How the names of other libraries' classes of experts end, and what brings each library's onto moefuse.
_FOREIGN = ("Experts", "SequentialMLP", "GroupedMLP")
_REMEDIES = {
    "torchtitan": "pass --override moefuse.integrations.torchtitan.fuse_experts",
    "megatron": "build the model from moefuse.integrations.megatron.fuse_experts(spec)",
    "deepspeed": "call moefuse.integrations.deepspeed.fuse_experts(engine)",
}


class Row(NamedTuple):
    """One module of experts. `reasons` is empty if nothing keeps it from the fastest path on its device."""

    name: str
    kernel: str
    format: str
    precision: str
    adapters: str
    reasons: tuple[str, ...]


class Report(list[Row]):
    """It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no experts modules"
        table = [("module", *Row._fields[1:-1], "slower because")]
        table += [(row.name or "(the model)", *row[1:-1], "; ".join(row.reasons)) for row in self]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def report(model: torch.nn.Module) -> Report:
    """Lists each experts module with its kernel, format, precision and adapters, and the reasons for a slower path.

    It runs nothing. Call it where the model will run: on its device, and under autocast if you use that.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    return Report(_rows("", model, []))


def _rows(name: str, module: Any, adapters: list[Any]) -> Iterator[Row]:
    """`adapters` are the modules that wrap this one to adapt it."""
    if is_ours(module) or hasattr(module, "_fused_down") or is_transformers_experts(module):
        yield _row(name, module, adapters)
    elif isinstance(module, LoraExperts) or wraps_experts(module):
        yield from _rows(name, module.base_layer, [*adapters, module])
    else:
        children = [(f"{name}.{key}".removeprefix("."), child) for key, child in module.named_children()]
        inside = [row for path, child in children for row in _rows(path, child, adapters)]
        yield from inside
        if not inside and type(module).__name__.endswith(_FOREIGN):
            remedy = _REMEDIES.get(type(module).__module__.partition(".")[0])
            yield _stock(name, module, "-", f"{type(module).__name__} runs its own code" + f": {remedy}" * bool(remedy))


def _row(name: str, module: Any, adapters: list[Any]) -> Row:
    described, reasons = _describe(adapters), []
    fp8 = getattr(module, "precision", None) == "fp8"
    if is_transformers_experts(module):
        backend = module.config._experts_implementation
        if not on_backend(module.config):
            return _stock(name, module, described, f"experts_implementation is {backend!r}")
        fp8, reasons = backend == "moefuse_fp8", _reasons_in_transformers(module)
    if described != "-" and not takes_factors(module):
        reasons.append("other code has replaced its forward, so PEFT adds the adapters to a copy of the weights")

    down, hidden, inner, dtype = _down_of(module)
    kernel, slower = kernels_for(down, hidden, inner, dtype, fp8)
    int8 = isinstance(down, PackedWeights) and down.activation_bits == 8
    precision = "fp8" if fp8 else "int8" if int8 else _name_of(dtype)
    return Row(name, kernel, _format_of(down), precision, described, (*reasons, *slower))


def _down_of(module: Any) -> tuple[Tensor, int, int, torch.dtype]:
    """The down projection's weights, H, I, and the products' type."""
    if hasattr(module, "_fused_down"):  # a trainer's
        down, dtype = module._fused_down()
        _experts, hidden, inner = getattr(down, "ds_shape", down.shape)
    elif projection := projections_of(module).get("down_proj"):
        down, dtype, hidden, inner = module.down_proj, None, projection.outputs, projection.inputs
    else:
        down, dtype = module._operands()["down"], None
        _experts, hidden, inner = down.shape
    return down, hidden, inner, dtype or cast_type(down, autocast_type(down))


def _reasons_in_transformers(module: Any) -> list[str]:
    # Imported this late because it loads PyTorch's compiler, which would slow down `import moefuse`.
    from moefuse.integrations._gating import norm_after_experts, recognise_gating

    if recognise_gating(module) is None:
        return ["its activation is not fused, and runs between two grouped GEMMs"]
    return ["a norm follows each expert, so the weighted sum is not fused"] * (norm_after_experts(module) is not None)


def _describe(adapters: list[Any]) -> str:
    ranks = []
    for each in adapters:
        if isinstance(each, LoraExperts):
            ranks += [(stack, adapter.rank) for stack, adapter in each.adapters.items()]
        elif not each.disable_adapters and not each.merged:
            ranks += [(each.parameter_name, each.r[key]) for key in each.active_adapters if key in each.r]
    return ", ".join(f"{stack} r={rank}" for stack, rank in sorted(ranks, reverse=True)) or "-"


def _stock(name: str, module: Any, adapters: str, reason: str) -> Row:
    weights = next(module.parameters(), None)
    return Row(name, "not moefuse", "-" if weights is None else _format_of(weights), "-", adapters, (reason,))


def _format_of(weights: Tensor) -> str:
    return weights.describe() if isinstance(weights, PackedWeights) else _name_of(weights.dtype)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
