"""torchao's FP8 grouped product, which scales rows and columns and casts with Triton kernels."""

import importlib
from collections.abc import Callable
from functools import partial

from torch import Tensor

from .layers import peer

PACKAGE = "torchao.prototype.moe_training"
TUNING_MS = 4  # for each variant; Triton's own 125 ms would take longer than all of the suite's timing


def product(variants: slice | None = None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Its casts choose among some 40 variants. A process that only compiles can take a slice of those, for good."""
    multiply, triton = peer(PACKAGE)._to_fp8_rowwise_then_scaled_grouped_mm, peer("triton")
    for module in "float8_rowwise", "jagged_float8_scales":
        for kernel in vars(importlib.import_module(f"{PACKAGE}.kernels.{module}")).values():
            if isinstance(kernel, triton.runtime.Autotuner):
                kernel.do_bench = partial(peer("triton.testing").do_bench, warmup=0, rep=TUNING_MS)
                if variants is not None:
                    kernel.configs = kernel.configs[variants] or kernel.configs[:1]
    return partial(multiply, pad_token_groups_for_grouped_mm=False)
