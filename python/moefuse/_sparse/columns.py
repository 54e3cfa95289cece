"""Sums over the blocks of each block column, in a fixed order and in memory that is linear in the layout's size.

To add straight into a column's total would leave the order of the terms, and so the last bits, to chance. Instead each
term gets a place of its own in a stack, padded with zeros, and the stacks are summed. One tall column would make all
stacks as tall, so it is cut into several, whose sums are the terms of a further round.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moefuse._sparse.constants import Constant, as_constant, on_device


@dataclass(frozen=True)
class _Round:
    height: int
    stacks: int
    places: Constant  # [2, terms]: each term's depth and stack

    def places_beside(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return on_device(self.places, tensor.device).unbind()


class ColumnSums:
    """For a layout of `count` block columns, whose block i lies in `columns[i]`."""

    def __init__(self, columns: NDArray[np.int64], count: int) -> None:
        self._rounds: list[_Round] = []
        while True:
            depths = _earlier_equals(columns)
            tallest = int(depths.max(initial=0)) + 1
            height = 4 + 2 * len(columns) // max(count, 1)  # An even layout takes one round.
            if tallest <= height:
                break
            pieces, stacks = np.unique(columns * tallest + depths // height, return_inverse=True)
            self._rounds.append(_Round(height, len(pieces), as_constant(np.stack([depths % height, stacks]))))
            columns = pieces // tallest
        self._rounds.append(_Round(tallest, count, as_constant(np.stack([depths, columns]))))

    def sum(self, values: Tensor) -> Tensor:
        """From [blocks, b] to [count, b]."""
        for each in self._rounds:
            stacks = values.new_zeros(each.height, each.stacks, values.shape[1])
            values = stacks.index_put(each.places_beside(values), values).sum(0)
        return values

    def spread(self, values: Tensor) -> Tensor:
        """From [count, b] to [blocks, b]: each block gets its column's row. Its gradient is `sum`, in that order."""
        for each in reversed(self._rounds):
            values = values.expand(each.height, -1, -1)[each.places_beside(values)]
        return values


def _earlier_equals(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many times each value has come before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return counts
