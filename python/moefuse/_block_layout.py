"""Stored data: pickled layouts find their class under this module's name."""

from moefuse._sparse.layout import BlockSparseLayout

__all__ = ["BlockSparseLayout"]
