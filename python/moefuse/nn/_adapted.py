"""What the modules do about adapters that are put around them, with no call from the user."""

from typing import Any

import torch

_WRAPPED = "base_layer."


def accept_wrapped_keys(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """Before `load_state_dict`: adapters rename the weights under them, which `strict=False` would then pass over."""
    if wrapped := [key for key in state if key.startswith(prefix) and _WRAPPED in key.removeprefix(prefix)]:
        known = module.state_dict().keys()
        for key in wrapped:
            own = key.removeprefix(prefix)
            if own not in known and (plain := own.replace(_WRAPPED, "")) in known:
                state[prefix + plain] = state.pop(key)


def _meet_peft(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """PEFT takes a model in before it adapts it. One that has our modules needs the hooks from then on."""
    if name != "model" or child is None or not type(parent).__module__.startswith("peft."):
        return
    from moefuse.nn import Experts, QuantizedExperts, Router

    if any(isinstance(each, (Experts, QuantizedExperts, Router)) for each in child.modules()):
        from moefuse.integrations.peft import _install_hooks

        _install_hooks()


torch.nn.modules.module.register_module_module_registration_hook(_meet_peft)
