"""Fast, lean Mixture-of-Experts layers for PyTorch."""

from moefuse import compat, integrations, layouts, nn, reference
from moefuse._experts import moe_experts
from moefuse._grouped import grouped_mm

__all__ = ["compat", "grouped_mm", "integrations", "layouts", "moe_experts", "nn", "reference"]
