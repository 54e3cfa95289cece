"""`python -m moefuse`: says what is installed, and checks the layer on every device."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import moefuse
from moefuse._kernels import CPU, HOPPER, kernels_on
from moefuse._library import native

TOLERANCE = 1.5e-2  # about twice bfloat16's epsilon


def outcome(layer: Callable[..., Tensor], device: str, dtype: torch.dtype) -> list[Tensor]:
    """The output and every gradient, for the same small problem each time."""
    tokens, hidden, intermediate, experts, top_k = 300, 264, 136, 5, 2
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        return (std * torch.randn(shape, generator=generator)).bfloat16().to(device, dtype).requires_grad_()

    ids = torch.randint(experts, (tokens, top_k), generator=generator).to(device)
    x, weights = normal(tokens, hidden), normal(tokens, top_k)
    gate_up = normal(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    down = normal(experts, hidden, intermediate, std=intermediate**-0.5)
    out = layer(x, ids, weights, gate_up, down)
    gradients = torch.autograd.grad(out, (x, weights, gate_up, down), x.detach())
    return [tensor.detach().cpu().double() for tensor in (out, *gradients)]


def path_on(device: str) -> str:
    kernels, reasons = kernels_on(torch.device(device))
    has_fp8 = kernels in (HOPPER, CPU)
    return "; ".join([f"{kernels} kernels, {'with' if has_fp8 else 'without'} FP8", *reasons])


def check(device: str) -> tuple[bool, str]:
    """Whether the layer is right there, and a line about it."""
    try:
        got = outcome(moefuse.moe_experts, device, torch.bfloat16)
    except (RuntimeError, ValueError) as failure:
        return False, f"FAILED: {failure}"
    want = outcome(moefuse.reference.moe_experts, "cpu", torch.float64)
    error = (
        torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in zip(got, want, strict=True)]).max().item()
    )
    return (
        error < TOLERANCE,
        f"{'ok' if error < TOLERANCE else 'FAILED'}, relative error {error:.1e}; {path_on(device)}",
    )


def version() -> str:
    try:
        return importlib.metadata.version("moefuse")
    except importlib.metadata.PackageNotFoundError:
        return "from a checkout"


def main() -> int:
    print(f"moefuse {version()}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"Installed in {Path(moefuse.__file__).parent}; torch's CUDA: {torch.version.cuda or 'none'}")
    try:
        print(f"CUDA architectures compiled: {' '.join(native().cuda_architectures) or 'none'}")
    except RuntimeError as not_built:
        print(not_built)
        return 1
    devices = {"cpu": "cpu"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"cuda:{index}, {gpu.name}, architecture {gpu.major}.{gpu.minor}"
    failures = 0
    for device, name in devices.items():
        right, verdict = check(device)
        failures += not right
        print(f"{name}: {verdict}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
