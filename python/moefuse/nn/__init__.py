"""Modules that own their parameters and call moefuse's operators."""

from moefuse.nn.experts import Experts

__all__ = ["Experts"]
