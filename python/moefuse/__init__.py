"""Fast, lean Mixture-of-Experts layers for PyTorch."""

import importlib
from typing import Any

from moefuse import _flops, compat, formats, fp8, integrations, jit, layouts, lora, nn, quant, reference
from moefuse._layer.experts import grouped_experts, moe_experts
from moefuse._products.addmm import grouped_addmm, grouped_addmm_
from moefuse._products.finalize import grouped_matmul_finalize_routing
from moefuse._products.grouped import grouped_mm
from moefuse._report import report
from moefuse._router.losses import balance_loss, z_loss
from moefuse._router.route import route
from moefuse._router.softmax_grad import softmax_grad, softmax_grad_front
from moefuse._sparse.layout import BlockSparseLayout
from moefuse._sparse.matmul import block_sparse_matmul, block_sparse_weight_grad
from moefuse.formats import PackedWeights

__all__ = [
    "GEMM_OPERATORS",
    "BlockSparseLayout",
    "PackedWeights",
    "balance_loss",
    "block_sparse_matmul",
    "block_sparse_weight_grad",
    "compat",
    "formats",
    "fp8",
    "grouped_addmm",
    "grouped_addmm_",
    "grouped_experts",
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
    "report",
    "route",
    "softmax_grad",
    "softmax_grad_front",
    "z_loss",
]


def __getattr__(name: str) -> Any:
    if name == "GEMM_OPERATORS":  # What a selective checkpoint should save. `jit.load` adds to them.
        return [operator for primitive in _flops.FORWARD for operator in primitive.overloads()]
    if name == "distributed":  # It loads PyTorch's DTensor, which would slow down `import moefuse`.
        return importlib.import_module("moefuse.distributed")
    raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
