"""A kernel that does nothing but hold SMs. It is a file of its own because only a GPU's PyTorch comes with Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def _spin(nanoseconds):  # type: ignore[no-untyped-def]
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        # Without a pause, these warps would starve any CTA that shares their SM, and with it that CTA's whole kernel.
        tl.inline_asm_elementwise("nanosleep.u32 500; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        now = globaltimer()


def hold(sms: int, seconds: float) -> None:
    """On the current stream. Beside a CTA of 32 warps, a GEMM's CTA finds too few registers."""
    _spin[(sms,)](round(seconds * 1e9), num_warps=32)
