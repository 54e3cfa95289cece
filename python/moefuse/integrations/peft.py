"""PEFT's LoRA on stacked experts, computed by moefuse."""

from typing import Any

import torch

__all__ = ["fuse_adapters"]


def fuse_adapters(model: torch.nn.Module) -> None:
    """Raises unless a PEFT model passes its experts' low-rank factors to moefuse, which then never forms their product.

    That happens without this call, which is only a check.
    """
    _install_hooks()
    from moefuse.lora._projections import require_backend, wraps_experts

    wrappers: list[Any] = list(filter(wraps_experts, model.modules()))
    if not wrappers:
        raise ValueError("model has no LoRA on its experts: name their weights in LoraConfig(target_parameters=...)")
    for wrapper in wrappers:
        require_backend(wrapper.get_base_layer())


def _install_hooks() -> None:
    _require_peft()
    from moefuse.integrations import _peft_hooks

    _peft_hooks.install()


def _require_peft() -> None:
    try:
        from peft.tuners.lora import ParamWrapper

        ParamWrapper.get_delta_factors  # noqa: B018  (new in 0.21)
    except (ImportError, AttributeError) as error:
        raise ImportError("adapters in a Transformers or PEFT model need PEFT: pip install 'peft>=0.21'") from error
