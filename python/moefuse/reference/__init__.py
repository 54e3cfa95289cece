"""Each operator in plain eager PyTorch: its definition, and what the kernels are tested against.

These take the operators' arguments, in any float type and on any device. They are slow, they read indices back to the
host, and they leave the checking of arguments to PyTorch.
"""

from ._block_sparse import block_sparse_matmul, block_sparse_weight_grad
from ._experts import grouped_experts, moe_experts
from ._finalize import grouped_matmul_finalize_routing
from ._grouped import grouped_addmm, grouped_addmm_, grouped_mm
from ._router import balance_loss, route, z_loss
from ._softmax_grad import softmax_grad, softmax_grad_front

__all__ = [
    "balance_loss",
    "block_sparse_matmul",
    "block_sparse_weight_grad",
    "grouped_addmm",
    "grouped_addmm_",
    "grouped_experts",
    "grouped_matmul_finalize_routing",
    "grouped_mm",
    "moe_experts",
    "route",
    "softmax_grad",
    "softmax_grad_front",
    "z_loss",
]
