"""The router of a Mixture-of-Experts layer, as a module."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._library import require_tensors
from moefuse._router.auxiliary import route_with_losses
from moefuse._router.losses import as_flags, balance_loss, count_experts, z_loss
from moefuse._router.route import choose, is_softmax
from moefuse.nn._initialization import uniform_
from moefuse.nn._recomputation import add_once_, is_recomputing, outside_checkpoint
from moefuse.nn._replicas import replica_groups


class _Call(NamedTuple):
    logits: Tensor
    ids: Tensor
    mask: Tensor | None
    grad_enabled: bool
    captured: bool  # in a CUDA graph


class _State:
    """What a router keeps that is no buffer. DistributedDataParallel overwrites those with the first rank's."""

    def __init__(self, num_experts: int, device: torch.device) -> None:
        self.load = torch.zeros(num_experts, device=device, dtype=torch.int64)
        self.loss_scale = torch.ones((), device=device, dtype=torch.float32)
        self.wide_bias: Tensor | None = None  # Shares the bias's memory, and keeps it if that is swapped for 16 bits.
        self.last: _Call | None = None

    def on(self, device: torch.device) -> Self:
        """FSDP and `load_state_dict(assign=True)` move parameters and buffers by hand, and nothing else."""
        if self.load.device != device:
            with torch.inference_mode(False):  # Or training could not write to them.
                source = _State(len(self.load), device) if self.load.is_meta else self
                self.load, self.loss_scale = source.load.to(device), source.loss_scale.to(device)
        return self

    def remember(self, call: _Call) -> None:
        self.last = call

    def __getstate__(self) -> dict[str, Any]:
        """Tensors inside an autograd graph can be neither copied nor pickled."""
        return vars(self) | {"last": None}


class Router(torch.nn.Module):
    """A linear map `weight` [E, H] to logits, and `moefuse.route`, which describes most options.

    In training mode, backward through a call's weights also gives the gradient of `balance_coefficient` times its
    balance loss and `z_coefficient` times its z-loss. `set_loss_scale` makes these follow a scaled loss.
    `counts`, `balance_loss` and `z_loss` describe the last call, and cost nothing unless they are asked for.

    A `bias_rate` turns on bias-based balancing. The buffer `bias` [E] then steers the choice, `load` [E] counts each
    expert's slots over the calls in training mode, and `update_bias` moves the one by the other. With `fp32_logits`
    the linear map runs in fp32, whatever the types and autocast.
    """

    bias: Tensor | None
    _mesh: Any = None  # The ranks of an `ExpertParallel` around it.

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
        balance_coefficient: float = 0.0,
        z_coefficient: float = 0.0,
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
        for name, coefficient in ("balance_coefficient", balance_coefficient), ("z_coefficient", z_coefficient):
            if not 0 <= coefficient < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {coefficient}")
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
        self.balance_coefficient = balance_coefficient
        self.z_coefficient = z_coefficient
        choose(torch.empty(0, num_experts, device="cpu"), *self._options())  # Refuses wrong options now.

        self.weight = torch.nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        bias = None if bias_rate is None else torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("bias", bias)
        self._state = _State(num_experts, self.weight.device)
        self.reset_parameters()

    @property
    def load(self) -> Tensor:
        return self._state.load

    @load.setter
    def load(self, load: Tensor) -> None:
        self._state.load = load

    def reset_parameters(self) -> None:
        """Initialise the weight as `torch.nn.Linear` would, and clear the bias and the load."""
        uniform_(self.weight, max(self.hidden_size, 1) ** -0.5)
        self.load.zero_()
        if self.bias is not None:
            self._widen_bias(self.bias).zero_()

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weights and ids [..., k] for x [..., H]. Where mask [...] is false, they are 0 and -1, which skips."""
        mask = checked_mask(x, mask, self.hidden_size)
        state, bias, compiling = self._state, self.bias, torch.compiler.is_compiling()
        # What a recomputation makes must die with it, or the checkpoint would save no memory.
        is_new_call = not compiling and not is_recomputing()
        if is_new_call:
            state.last = None  # A graph that lived on would tie the weight's gradient to its own stream.
        if bias is not None and bias.dtype.itemsize < 4 and not compiling:
            bias = self._widen_bias(bias)

        logits, options = self._logits(x), self._options(bias, expert_ids)
        if self.training and (self.balance_coefficient or self.z_coefficient) and logits.requires_grad:
            losses = state.on(logits.device).loss_scale, self.balance_coefficient, self.z_coefficient
            weights, ids = route_with_losses(logits, mask, *losses, *options)
        else:
            weights, ids = choose(logits, *options)
        if mask is not None:
            weights, ids = weights.where(mask[..., None], 0), ids.where(mask[..., None], -1)

        counts_load = self.training and bias is not None
        if compiling:
            # A checkpoint hands out only tensors that are an operator's whole result, hence the copy.
            outside_checkpoint(state.remember, _Call(logits, ids.clone(), mask, torch.is_grad_enabled(), False))
            if counts_load:
                outside_checkpoint(state.on, ids.device)
                add_once_(state.load, count_experts(ids, self.num_experts))
        elif counts_load and torch._C._are_functorch_transforms_active():
            raise RuntimeError("under torch.func a router cannot count the load for its bias: call its eval() first")
        elif is_new_call:
            state.last = _Call(logits, ids, mask, torch.is_grad_enabled(), _is_capturing(logits))
            if counts_load:
                state.on(ids.device).load.add_(count_experts(ids, self.num_experts))
        return weights, ids

    def counts(self) -> Tensor:
        """How many slots chose each expert in the last call: int64 [E]."""
        counts: Tensor = count_experts(self._last_call().ids, self.num_experts)
        return counts

    def balance_loss(self) -> Tensor:
        """`moefuse.balance_loss` of the last call."""
        call = self._call_to_train()
        return balance_loss(call.logits, call.ids, call.mask, score=self.score)

    def z_loss(self) -> Tensor:
        """`moefuse.z_loss` of the last call."""
        call = self._call_to_train()
        return z_loss(call.logits, call.mask)

    @torch.no_grad()
    def update_bias(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Raise the bias of each expert below the mean load by `bias_rate`, lower those above, and clear the load.

        Call it once for each optimiser step. The loads are first summed over `group`. By default that is all ranks
        over which DDP, FSDP or `ExpertParallel` has spread this router.
        """
        if self.bias is None or self.bias_rate is None:
            raise RuntimeError("update_bias needs a router that was made with a bias_rate")
        bias = self._widen_bias(self.bias) if self.bias.dtype.itemsize < 4 else self.bias
        load = self._state.on(bias.device).load
        for each in self._replica_groups() if group is None else [group]:
            torch.distributed.all_reduce(load, group=each)
        bias.add_((load.sum() - self.num_experts * load).sign(), alpha=self.bias_rate)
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

    def _options(self, bias: Tensor | None = None, expert_ids: Tensor | None = None) -> tuple[Any, ...]:
        """The arguments of `choose` after the logits."""
        weighting = self.top_k, is_softmax(self.score), self.renormalize, self.scale
        return *weighting, bias, self.groups, self.top_groups, expert_ids

    def _replica_groups(self) -> list[Any]:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return []
        return list(replica_groups(self)) or ([] if self._mesh is None else self._mesh.get_all_groups())

    def _last_call(self) -> _Call:
        if self._state.last is None:
            raise RuntimeError("the router's counts and losses describe its last call, and there has been none")
        return self._state.last

    def _call_to_train(self) -> _Call:
        call = self._last_call()
        is_cut_off = not call.grad_enabled or (call.captured and not _is_capturing(call.logits))
        if is_cut_off and self.training and torch.is_grad_enabled():
            raise RuntimeError(
                "this loss would have no gradient: the router last ran under no_grad, in a reentrant checkpoint or "
                "in a CUDA graph. To train with it, give the router a balance_coefficient or z_coefficient, or the "
                "checkpoint use_reentrant=False. To log it, ask under torch.no_grad()"
            )
        return call

    def _widen_bias(self, bias: Tensor) -> Tensor:
        """16 bits would round its steps away. Where it is the rounding of what it was, it gets those values back."""
        if bias.dtype.itemsize < 4:
            with torch.inference_mode(False):
                before, narrow, bias = self._state.wide_bias, bias, bias.float()
                if before is not None and not before.is_meta:
                    before = before.to(bias.device)
                    bias = before.where(before.to(narrow.dtype) == narrow, bias)
            self.bias = bias
        self._state.wide_bias = bias.detach()
        return bias

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `bfloat16` and the like. The bias only changes device."""
        bias = self.bias
        super()._apply(fn, recurse)
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)
        self._settle()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._settle()
        super()._load_from_state_dict(*arguments, **options)
        self._state.wide_bias = None
        self._settle()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier pickles hold the load itself, and no coefficients."""
        if (load := state.pop("load", None)) is not None:
            state |= {"_state": _State(len(load), load.device), "balance_coefficient": 0.0, "z_coefficient": 0.0}
            state["_state"].load = load
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _settle(self) -> None:
        self._state.on(self.weight.device)
        if self.bias is not None:
            self._widen_bias(self.bias)


def set_loss_scale(model: torch.nn.Module, scale: float | Tensor) -> None:
    """Tells the routers in `model` by what the loss is multiplied before backward, for their own losses to follow.

    Call it before the forward pass. It reaches compiled code and CUDA graphs too, and does not wait for a tensor.
    """
    routers = [module for module in model.modules() if isinstance(module, Router)]
    if not routers:
        raise ValueError(f"model must contain a moefuse.nn.Router, but {type(model).__name__} has none")
    if any(router.weight.is_meta for router in routers):
        raise ValueError("model is on the meta device, where its routers cannot keep a scale")
    value = scale.detach().reshape(()) if isinstance(scale, Tensor) else scale
    for router in routers:
        router._state.on(router.weight.device).loss_scale.fill_(value)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def checked_mask(x: Tensor, mask: Tensor | None, hidden_size: int) -> Tensor | None:
    """Checks a module's input and its padding mask, and returns the mask as bool."""
    require_tensors(x=x)
    if x.shape[-1:] != (hidden_size,):
        raise ValueError(f"x must be [..., {hidden_size}], got {list(x.shape)}")
    mask = as_flags(mask)
    if mask is not None and (mask.shape != x.shape[:-1] or mask.device != x.device):
        raise ValueError(
            f"mask must be {list(x.shape[:-1])} on {x.device}, like x's tokens, got {list(mask.shape)} on {mask.device}"
        )
    return mask
