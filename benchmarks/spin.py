"""A kernel that does nothing but hold SMs. It is a file of its own because only a GPU's PyTorch comes with Triton."""

import triton
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def _spin(nanoseconds):  # type: ignore[no-untyped-def]
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()


def hold(sms: int, seconds: float) -> None:
    """On the current stream. Beside a CTA of 32 warps, a GEMM's CTA finds too few registers."""
    _spin[(sms,)](round(seconds * 1e9), num_warps=32)
