"""moefuse as an experts backend of Hugging Face Transformers."""

import importlib.util
from typing import Any

__all__ = ["quantization_config", "register"]


def register() -> None:
    """Make "moefuse" and "moefuse_fp8" valid as `experts_implementation`. A second call changes nothing."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError("moefuse's backend needs Transformers: pip install 'transformers>=5.17'") from error

    # Imported this late because it loads PyTorch's compiler, which would slow down `import moefuse`.
    from moefuse.integrations import _base_model, _checkpoints, _families, _quantized
    from moefuse.integrations._backend import experts_forward, fp8_experts_forward

    ExpertsInterface.register("moefuse", experts_forward)
    ExpertsInterface.register("moefuse_fp8", fp8_experts_forward)
    _base_model.install()
    _quantized.install()
    _checkpoints.install()  # Its `save_pretrained` calls that of `_quantized`.
    _families.install()
    if importlib.util.find_spec("peft") is not None:
        from moefuse.integrations import _peft_hooks

        _peft_hooks.install()


def quantization_config(
    format: str | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    activation_bits: int = 16,
    dequantize: bool = False,
) -> Any:
    """A `quantization_config` with which `from_pretrained` quantises float experts, one layer at a time as they load.

    The options are those of `nn.quantize_experts`. With none, it asks for a quantised checkpoint's experts as they are
    stored, or with `dequantize` as floats. It calls `register`.
    """
    register()
    from moefuse.integrations._quantized.config import Request

    return Request(dequantize, format=format, bits=bits, group_size=group_size, activation_bits=activation_bits)
