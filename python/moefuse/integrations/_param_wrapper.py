"""The layer with which PEFT adapts one parameter, with another forward."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from moefuse.lora._projections import factor_arguments, projections_of

if not hasattr(getattr(lora, "ParamWrapper", None), "get_delta_factors"):
    raise ImportError("this PEFT is too old to keep the factors of a parameter's adapter apart")


class ParamWrapper(lora.ParamWrapper):
    """PEFT knows its wrappers by the name of their class, so this one has the same."""

    role: str

    def forward(self, *arguments: Any, **options: Any) -> Any:
        active = [name for name in self.active_adapters if name in self.lora_A]
        if not active or self.disable_adapters or self.merged or "adapter_names" in options:
            return super().forward(*arguments, **options)
        a, b = zip(*map(self._factors, active), strict=True)
        # A sum of adapters is one adapter of all their ranks.
        joined = (a[0], b[0]) if len(active) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        return self.base_layer(*arguments, **options, **factor_arguments(self.role, *joined))

    def _factors(self, adapter: str) -> tuple[Tensor, Tensor]:
        left, right, scale = self.get_delta_factors(adapter)
        a, b = (left.mT, right.mT) if getattr(self.get_base_layer(), "is_transposed", False) else (right, left)
        return scale * a, b


def fusable_wrappers(model: torch.nn.Module) -> list[tuple[Any, str]]:
    """The wrappers of experts' weights, each with the role of its weights."""
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, lora.ParamWrapper)]
    projections = [projections_of(each.get_base_layer()).get(each.parameter_name) for each in wrappers]
    return [(wrapper, found.role) for wrapper, found in zip(wrappers, projections, strict=True) if found]
