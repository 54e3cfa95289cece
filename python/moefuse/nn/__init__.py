"""Modules that own their parameters and call moefuse's operators."""

from moefuse.nn.experts import Experts
from moefuse.nn.moe import MoE
from moefuse.nn.router import Router

__all__ = ["Experts", "MoE", "Router"]
