"""Describes stacked parameters to Megatron's distributed checkpoints as the stock experts' separate ones.

There each of `experts.linear_fc1.weight` and its kin has an axis of all ranks' experts or, with
`singleton_local_shards`, a key for each expert. Gate and up are sharded apart, for any tensor parallelism to load.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor


@dataclass(frozen=True)
class Placement:
    """Where a rank's experts lie in the whole model. `outer` has Megatron's triples of axis, index and count."""

    outer: tuple[tuple[int, int, int], ...]
    experts: range
    all_experts: int
    tp_rank: int
    tp_size: int
    dp_rank: int
    singleton: bool

    def of_expert(self, key: str, expert: int) -> tuple[str, tuple[tuple[int, int, int], ...]]:
        """The key and the leading axes. Optimisers put their own prefixes before a parameter's key."""
        if not self.singleton:
            return key, (*self.outer, (len(self.outer), expert, self.all_experts))
        head, _, tail = key.rpartition("experts.")
        return f"{head}experts.{expert}.{tail}", self.outer

    def stack(self, key: str, parameter: Tensor, split_axis: int | None, gated: bool) -> ShardedTensorFactory:
        """`split_axis` is the axis of one expert's tensor that tensor parallelism splits."""
        halves = ("_w", "_v") if gated else ("",)

        def build(key: str, stack: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
            if flattened_range is not None:
                raise ValueError("moefuse's experts cannot be saved as flattened ranges")
            shards = []
            for expert, tensor in zip(self.experts, stack.detach(), strict=True):
                name, leading = self.of_expert(key, expert)
                for half, (suffix, part) in enumerate(zip(halves, tensor.chunk(len(halves)), strict=True)):
                    place = (half * self.tp_size + self.tp_rank, len(halves) * self.tp_size)
                    place = (self.tp_rank, self.tp_size) if self.singleton else place
                    split = () if split_axis is None else ((len(leading) + split_axis, *place),)
                    options = {"replica_id": replica_id, "prepend_axis_num": len(leading)}
                    own = name + suffix if self.singleton else name
                    shards.append(ShardedTensor.from_rank_offsets(own, part, *leading, *split, **options))
            return shards

        def merge(parts: list[Tensor]) -> Tensor:
            # On the host: the GPU may have no room for a second copy of all experts.
            return torch.cat([part.cpu() for part in parts]).view(parameter.shape)

        return ShardedTensorFactory(
            key, parameter, build, merge, (0, self.tp_rank * (split_axis is None), self.dp_rank)
        )

    def no_state(self, key: str, expert: int) -> ShardedObject:
        """The `_extra_state` that the stock linear layers look for."""
        name, leading = self.of_expert(key, expert)
        shape, offset = tuple(count for *_, count in leading), tuple(index for _, index, _ in leading)
        return ShardedObject(name, None, shape or (1,), offset or (0,), (0, self.tp_rank, self.dp_rank))
