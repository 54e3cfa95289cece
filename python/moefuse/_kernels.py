"""Says which kernels a layer gets, without running it. It follows csrc/cuda/product.cu, packed.cu and fp8.cu,
and csrc/ops/layer/torch_products.cpp.
"""

import torch

from moefuse._layer.padding import MULTIPLE
from moefuse._library import native
from moefuse.formats import PackedWeights

HOPPER, PORTABLE, PYTORCH, PLAIN, CPU, NONE = "Hopper", "portable", "PyTorch", "plain", "CPU", "none"


def kernels_on(device: torch.device) -> tuple[str, list[str]]:
    """The best kernels that this build has for the device, and why it misses better ones."""
    if device.type == "cpu":
        return CPU, []
    if device.type != "cuda":
        return NONE, [f"the weights are on the {device.type} device"]
    if not native().cuda_architectures:
        return NONE, ["this build has no CUDA kernels"]
    if (major := torch.cuda.get_device_capability(device)[0]) not in (9, 10):
        return PORTABLE, []
    if native().portable_is_forced():
        return PORTABLE, ["MOEFUSE_PORTABLE forces the portable kernels"]
    if major == 10:
        return PYTORCH, []
    if "9.0a" not in native().cuda_architectures:
        return PORTABLE, ["this build has no Hopper kernels: reinstall with 9.0 in TORCH_CUDA_ARCH_LIST"]
    return HOPPER, []


def kernels_for(down: torch.Tensor, hidden: int, inner: int, dtype: torch.dtype, fp8: bool) -> tuple[str, list[str]]:
    """The same for a layer with these weights and widths, whose products have this type."""
    kernels, reasons = kernels_on(down.device)
    if fp8 and (hidden % 16 or inner % 16):
        return NONE, ["precision='fp8' needs widths that are multiples of 16"]
    if kernels not in (HOPPER, PORTABLE, PYTORCH):
        return kernels, reasons
    if fp8:
        return (HOPPER, []) if kernels == HOPPER else (NONE, [*reasons, "precision='fp8' needs the Hopper kernels"])
    if dtype.itemsize != 2:
        kernels, reasons = PORTABLE, ["fp32 is several times slower than bfloat16: cast the model, or use autocast"]
    if kernels == PYTORCH and (dtype != torch.bfloat16 or isinstance(down, PackedWeights) or len(down) >= 1024):
        kernels, reasons = PORTABLE, ["PyTorch's grouped GEMM needs bfloat16 weights, and fewer than 1024 experts"]
    if hidden % MULTIPLE or inner % MULTIPLE:
        if isinstance(down, PackedWeights):
            return PLAIN, [f"the tensor cores need widths that are multiples of {MULTIPLE}"]
        return kernels, [*reasons, f"each call copies the weights, to pad their widths to multiples of {MULTIPLE}"]
    if kernels == HOPPER and isinstance(down, PackedWeights):
        if down.activation_bits == 8 and (hidden % 16 or inner % 16):
            return PORTABLE, ["the Hopper kernel for int8 activations needs widths that are multiples of 16"]
        if down.activation_bits == 16 and (down.zero is not None or hidden % 64 or inner % 64):
            reasons.append(
                "with zero points, or a width that is no multiple of 64, weights are decoded before the GEMM"
            )
    return kernels, reasons
