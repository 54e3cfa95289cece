"""Modules that own their parameters and call moefuse's operators."""

from moefuse.nn.block_sparse import BlockSparseLinear
from moefuse.nn.conversion import quantize_experts
from moefuse.nn.experts import Experts
from moefuse.nn.moe import MoE
from moefuse.nn.quantized import QuantizedExperts
from moefuse.nn.router import Router, set_loss_scale

__all__ = ["BlockSparseLinear", "Experts", "MoE", "QuantizedExperts", "Router", "quantize_experts", "set_loss_scale"]
