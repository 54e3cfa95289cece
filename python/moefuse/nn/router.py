"""The router of a Mixture-of-Experts layer, as a module."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._router.losses import as_flags, balance_loss, count_experts, z_loss
from moefuse._router.route import route
from moefuse.nn._recomputation import add_once_, is_recomputing


class _Call(NamedTuple):
    logits: Tensor
    ids: Tensor
    mask: Tensor | None


class Router(torch.nn.Module):
    """A linear map `weight` [E, H] to logits, and `moefuse.route`, which describes most options.

    `counts`, `balance_loss` and `z_loss` describe the last call, and cost nothing unless they are asked for.

    A `bias_rate` turns on bias-based balancing. The buffer `bias` [E] then steers the choice, `load` [E] counts each
    expert's slots over the calls in training mode, and `update_bias` moves the one by the other. With `fp32_logits`
    the linear map runs in fp32, whatever the types and autocast.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = False,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
        bias_rate: float | None = None,
        fp32_logits: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if hidden_size < 0:
            raise ValueError(f"hidden_size must not be negative, got {hidden_size}")
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, {num_experts}, got {top_k}")
        if bias_rate is not None and not bias_rate >= 0:
            raise ValueError(f"bias_rate must not be negative, got {bias_rate}")
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.top_k = top_k
        self.score = score
        self.renormalize = renormalize
        self.groups = groups
        self.top_groups = top_groups
        self.scale = scale
        self.bias_rate = bias_rate
        self.fp32_logits = fp32_logits
        self._route(torch.empty(0, num_experts, device="cpu"))  # Refuses wrong options now, not at the first batch.

        self.weight = torch.nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        bias = None if bias_rate is None else torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("bias", bias)
        # Not a buffer, which DistributedDataParallel would overwrite with the first rank's before every call.
        self.load = torch.empty(num_experts, device=device, dtype=torch.int64)
        self._last: _Call | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the weight as `torch.nn.Linear` would, and clear the bias and the load."""
        bound = max(self.hidden_size, 1) ** -0.5
        torch.nn.init.uniform_(self.weight, -bound, bound)
        self.load.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weights and ids [..., k] for x [..., H]. Where mask [...] is false, they are 0 and -1, which skips."""
        mask = checked_mask(x, mask, self.hidden_size)
        # What a recomputation makes must die with it, or the checkpoint would save no memory.
        is_new_call = torch.compiler.is_compiling() or not is_recomputing()
        if is_new_call:
            self._last = None  # A graph that lived on would tie the weight's gradient to its own stream.

        logits = self._logits(x)
        weights, ids = self._route(logits, self.bias, expert_ids)
        if mask is not None:
            weights, ids = weights.where(mask[..., None], 0), ids.where(mask[..., None], -1)

        if is_new_call:
            self._last = _Call(logits, ids, mask)
        if self.training and self.bias is not None:
            add_once_(self._load_on(ids.device), count_experts(ids, self.num_experts))
        return weights, ids

    def counts(self) -> Tensor:
        """How many slots chose each expert in the last call: int64 [E]."""
        counts: Tensor = count_experts(self._last_call().ids, self.num_experts)
        return counts

    def balance_loss(self) -> Tensor:
        """`moefuse.balance_loss` of the last call."""
        return balance_loss(*self._call_to_train())

    def z_loss(self) -> Tensor:
        """`moefuse.z_loss` of the last call."""
        call = self._call_to_train()
        return z_loss(call.logits, call.mask)

    @torch.no_grad()
    def update_bias(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Raise the bias of each expert below the mean load by `bias_rate`, lower those above, and clear the load.

        Call it once for each optimiser step. With `group`, the loads of its ranks are summed first.
        """
        if self.bias is None or self.bias_rate is None:
            raise RuntimeError("update_bias needs a router that was made with a bias_rate")
        load = self._load_on(self.bias.device)
        if group is not None:
            torch.distributed.all_reduce(load, group=group)
        self.bias.add_((load.sum() - self.num_experts * load).sign(), alpha=self.bias_rate)
        load.zero_()

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}, score={self.score!r}"
        )

    def _logits(self, x: Tensor) -> Tensor:
        if not self.fp32_logits:
            return F.linear(x, self.weight)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return F.linear(x.float(), self.weight.float())

    def _route(
        self, logits: Tensor, bias: Tensor | None = None, expert_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=bias,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
            expert_ids=expert_ids,
        )

    def _last_call(self) -> _Call:
        if self._last is None:
            raise RuntimeError("the router's counts and losses describe its last call, and there has been none")
        return self._last

    def _call_to_train(self) -> _Call:
        call = self._last_call()
        if self.training and torch.is_grad_enabled() and self.weight.requires_grad and not call.logits.requires_grad:
            warnings.warn(
                "the router last ran without gradients, so this loss trains nothing. "
                "With activation checkpointing, pass use_reentrant=False",
                stacklevel=3,
            )
        return call

    def _load_on(self, device: torch.device) -> Tensor:
        """FSDP and `load_state_dict(assign=True)` move parameters and buffers by hand, and nothing else."""
        if self.load.device != device:
            self.load = torch.zeros_like(self.load, device=device) if self.load.is_meta else self.load.to(device)
        return self.load

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `bfloat16` and the like. The bias only changes device: 16 bits would round its steps away."""
        bias = self.bias
        super()._apply(fn, recurse)
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)
        self._load_on(self.weight.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Tensors inside an autograd graph can be neither copied nor pickled."""
        return {**super().__getstate__(), "_last": None}


def checked_mask(x: Tensor, mask: Tensor | None, hidden_size: int) -> Tensor | None:
    """Checks a module's input and its padding mask, and returns the mask as bool."""
    if x.shape[-1:] != (hidden_size,):
        raise ValueError(f"x must be [..., {hidden_size}], got {list(x.shape)}")
    mask = as_flags(mask)
    if mask is not None and (mask.shape != x.shape[:-1] or mask.device != x.device):
        raise ValueError(
            f"mask must be {list(x.shape[:-1])} on {x.device}, like x's tokens, got {list(mask.shape)} on {mask.device}"
        )
    return mask
