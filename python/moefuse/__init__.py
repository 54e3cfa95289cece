"""Fast, lean Mixture-of-Experts layers for PyTorch."""

from moefuse import compat, integrations, nn, reference
from moefuse._experts import moe_experts
from moefuse._grouped import grouped_mm

__all__ = ["compat", "grouped_mm", "integrations", "moe_experts", "nn", "reference"]
