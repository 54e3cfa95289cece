"""PEFT's LoRA on stacked experts, computed by moefuse."""

import torch

__all__ = ["fuse_adapters"]


def fuse_adapters(model: torch.nn.Module) -> None:
    """Has a PEFT model pass its experts' low-rank factors to moefuse, where it would add their product to the weights.

    The model stays a PEFT model, with the same parameters and files. A second call changes nothing.
    """
    try:
        from moefuse.integrations._param_wrapper import ParamWrapper, fusable_wrappers
    except ImportError as error:
        raise ImportError("fuse_adapters needs PEFT: pip install 'peft>=0.21'") from error

    if not (wrappers := fusable_wrappers(model)):
        raise ValueError("model has no LoRA on its experts: name their weights in LoraConfig(target_parameters=...)")
    for wrapper, role in wrappers:
        wrapper.__class__, wrapper.role = ParamWrapper, role
