"""Fast, lean Mixture-of-Experts layers for PyTorch."""

import importlib
from types import ModuleType

from moefuse import compat, integrations, jit, layouts, lora, nn, quant, reference
from moefuse._addmm import grouped_addmm, grouped_addmm_
from moefuse._block_layout import BlockSparseLayout
from moefuse._block_sparse import block_sparse_matmul, block_sparse_weight_grad
from moefuse._experts import moe_experts
from moefuse._finalize import grouped_matmul_finalize_routing
from moefuse._grouped import grouped_mm
from moefuse._route import route
from moefuse._router_losses import balance_loss, z_loss
from moefuse._softmax_grad import softmax_grad, softmax_grad_front

__all__ = [
    "BlockSparseLayout",
    "balance_loss",
    "block_sparse_matmul",
    "block_sparse_weight_grad",
    "compat",
    "grouped_addmm",
    "grouped_addmm_",
    "grouped_matmul_finalize_routing",
    "grouped_mm",
    "integrations",
    "jit",
    "layouts",
    "lora",
    "moe_experts",
    "nn",
    "quant",
    "reference",
    "route",
    "softmax_grad",
    "softmax_grad_front",
    "z_loss",
]


def __getattr__(name: str) -> ModuleType:
    if name == "distributed":  # It loads PyTorch's DTensor, which would slow down `import moefuse`.
        return importlib.import_module("moefuse.distributed")
    raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
