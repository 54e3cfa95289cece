"""Each operator in plain eager PyTorch: its definition, and what the kernels are tested against.

These take the operators' arguments, in any float type and on any device. They are slow, they read indices back to the
host, and they leave the checking of arguments to PyTorch.
"""

from ._experts import moe_experts
from ._grouped import grouped_mm

__all__ = ["grouped_mm", "moe_experts"]
