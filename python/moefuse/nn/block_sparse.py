"""A linear layer with a block-sparse weight."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from moefuse._sparse import state as stored
from moefuse._sparse.checks import check_shape
from moefuse._sparse.initialization import INITIALISERS, default_bias_, sharded_like
from moefuse._sparse.layout import BlockSparseLayout
from moefuse._sparse.loaders import ABSENT, LayoutKeys, LentLayout
from moefuse._sparse.matmul import block_sparse_matmul, check_layout
from moefuse._sparse.pruning import keep_blocks, largest_blocks, refill, require_resizable, retire_wrappers


class BlockSparseLinear(torch.nn.Module):
    """y = x · W + bias, where W [C, K] has the blocks of `layout`. docs/block-sparse.md is its guide.

    Args:
        gated: adds `gate` [blocks], a float32 factor for each block, which starts at 1. At 0 its block costs no time.
        normalize: adds `gain` [K], which starts at 1. Each output feature's weights are scaled to that length, before
            the gates.
        init: "default" (as `torch.nn.Linear`, by each feature's own fan-in), "identity" or "orthogonal".
        feature_axis: -1 for x [..., C], or 0 for x [C, n].
    """

    # It has a shape, so that a loader which sets entries one by one gets as far as `register_parameter`.
    format_version = np.int64(stored.FORMAT_VERSION)

    weight: Parameter
    bias: Parameter | None
    gate: Parameter | None
    gain: Parameter | None

    def __init__(
        self,
        layout: BlockSparseLayout,
        *,
        bias: bool = True,
        gated: bool = False,
        normalize: bool = False,
        init: str = "default",
        feature_axis: int = -1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_layout(layout)
        if init not in INITIALISERS:
            raise ValueError(f"init must be one of {', '.join(INITIALISERS)}, but is {init!r}")
        if feature_axis not in (-1, 0):
            raise ValueError(f"feature_axis must be -1 or 0, but is {feature_axis!r}")
        self.init, self.feature_axis = init, feature_axis
        self.in_features, self.out_features = layout.shape
        dtype = dtype or torch.get_default_dtype()
        wanted = {"weight": True, "bias": bias, "gate": gated, "gain": normalize}
        for name, shape in stored.parameter_shapes(layout).items():
            values = torch.empty(shape, device=device, dtype=_gate_type(dtype) if name == "gate" else dtype)
            self.register_parameter(name, Parameter(values) if wanted[name] else None)
        self.layout = layout
        self._layout_keys, self._lent = LayoutKeys(), LentLayout()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        for name, parameter in self.named_parameters(recurse=False):
            values = torch.ones(parameter.shape, device=parameter.device, dtype=parameter.dtype)
            if name == "weight":
                INITIALISERS[self.init](values, self.layout)
            elif name == "bias" and self.init == "default":
                default_bias_(values, self.layout)
            elif name == "bias":
                values.zero_()
            parameter.copy_(sharded_like(parameter, values))

    @classmethod
    @torch.no_grad()
    def from_blocks(cls, layout: BlockSparseLayout, w: Tensor, bias: Tensor | None = None, **options: Any) -> Self:
        """The layer that computes x · layout.to_dense(w) + bias, on copies. `options` are the constructor's."""
        check_layout(layout)
        check_shape("w", w, "[blocks, b, b]", layout.w_shape)
        if bias is not None:
            check_shape("bias", bias, "[K]", layout.shape[1:])
        device, dtype = options.pop("device", None) or w.device, options.pop("dtype", None) or w.dtype
        layer = cls(layout, bias=bias is not None, device="meta", dtype=dtype, **options).to_empty(device=device)
        gain = None if layer.gain is None else layout.l2_norms(w)
        for name, values in {"weight": w, "bias": bias, "gate": w.new_ones(()), "gain": gain}.items():
            if (parameter := getattr(layer, name)) is not None:
                parameter.copy_(values)
        return layer

    @classmethod
    def from_dense(
        cls,
        dense: torch.nn.Linear | Tensor,
        block_size: int,
        density: float,
        bias: Tensor | None = None,
        **options: Any,
    ) -> Self:
        """Keeps the share `density` of the blocks that has the largest L2 norms.

        `dense` is a `torch.nn.Linear`, whose bias comes along, or W [C, K]: the transpose of such a layer's weight.
        """
        if isinstance(dense, torch.nn.Linear):
            return cls.from_dense(dense.weight.T, block_size, density, dense.bias if bias is None else bias, **options)
        layout = largest_blocks(dense, block_size, density)
        return cls.from_blocks(layout, layout.from_dense(dense.detach()), bias, **options)

    @classmethod
    def from_bsr(cls, bsr: Tensor, bias: Tensor | None = None, **options: Any) -> Self:
        """From W [C, K] in PyTorch's BSR format."""
        return cls.from_blocks(*BlockSparseLayout.from_bsr(bsr), bias, **options)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor], prefix: str = "", *, feature_axis: int = -1) -> Self:
        """The layer whose keys start with `prefix`, with its weight's type and device."""
        state = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        layout = stored.read_layout(state, prefix)
        names = ["weight", *(name for name in ("bias", "gate", "gain") if prefix + name in state)]
        stored.check_parameters(state, prefix, layout, names)
        options: dict[str, Any] = {"bias": "bias" in names, "gated": "gate" in names, "normalize": "gain" in names}
        w = state[prefix + "weight"]
        layer = cls(layout, **options, feature_axis=feature_axis, device="meta", dtype=w.dtype)
        layer.to_empty(device=w.device)
        layer.load_state_dict({key.removeprefix(prefix): value for key, value in state.items()})
        return layer

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor | None = self.gate
        if gate is not None and gate.itemsize < 4:  # FSDP's mixed precision casts every parameter.
            gate = gate.float()
        return block_sparse_matmul(x, self._normalized(), self.layout, gate, self.feature_axis, bias=self.bias)

    def to_dense(self) -> Tensor:
        """W [C, K], with the gates and the normalisation applied."""
        layout, w = self._folded()
        return layout.to_dense(w)

    def to_bsr(self) -> Tensor:
        """W [C, K] in PyTorch's BSR format, less the closed blocks."""
        layout, w = self._folded()
        return layout.to_bsr(w.detach())

    def folded(self) -> Self:
        """A new layer that computes the same without gates, normalisation or closed blocks."""
        return self.from_blocks(*self._folded(), self.bias, feature_axis=self.feature_axis).train(self.training)

    @torch.no_grad()
    def prune_(self, threshold: float = 0.0, optimizer: torch.optim.Optimizer | None = None) -> Self:
        """Drops the blocks with |gate| ≤ `threshold`. The layer then computes what it would with those gates at 0.

        The parameters stay the same objects. To go on with an optimizer, pass it: its state is cut down with them.
        """
        if self.gate is None:
            raise ValueError("prune_ needs gates, but this layer was made with gated=False")
        if not threshold >= 0:
            raise ValueError(f"threshold must not be negative, but is {threshold}")
        self._lent.require_intact()
        require_resizable(self, [self.weight, self.gate])
        kept = ~(self.gate.abs() <= threshold)
        if kept.all():
            return self
        layout = self.layout.from_coords(self.layout._coords[kept.cpu()], self.layout.shape, self.layout.block_size)
        rescale = 1.0 if self.gain is None else layout.l2_norms(self.weight[kept]) / self.layout.l2_norms(self.weight)
        keep_blocks([self.weight, self.gate], kept, optimizer)
        retire_wrappers(self.weight)
        if self.gain is not None:
            self.gain.mul_(rescale)
        self.layout = layout
        return self

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, block_size={self.layout.block_size}, "
            f"density={self.layout.density:.3g}, bias={self.bias is not None}, gated={self.gate is not None}, "
            f"normalize={self.gain is not None}, feature_axis={self.feature_axis}"
        )

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "format_version":
            raise RuntimeError(
                "a BlockSparseLinear cannot be loaded one tensor at a time, as from_pretrained does it, since its "
                "layout must come with its weight. Build the model, and pass the saved tensors to load_state_dict."
            )
        super().register_parameter(name, param)

    def _normalized(self) -> Tensor:
        self._lent.require_intact()
        return self.weight if self.gain is None else self.layout.l2_normalize(self.weight, self.gain)

    def _folded(self) -> tuple[BlockSparseLayout, Tensor]:
        w = self._normalized()
        return (self.layout, w) if self.gate is None else self.layout.prune(w, self.gate)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `bfloat16` and the like. Gates stay float32: 16 bits would round their steps away."""
        gates = () if self.gate is None else (self.gate, self.gate.grad)

        def convert(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            is_narrowed_gate = new.itemsize < 4 and any(tensor is gate for gate in gates)
            return tensor.to(new.device, torch.float32) if is_narrowed_gate else new

        super()._apply(convert, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the private classes, so that no pickle names them."""
        self._lent.require_intact()
        state = {name: value for name, value in super().__getstate__().items() if name != "_lent"}
        return state | {"_modules": {name: child for name, child in self._modules.items() if name != "_layout_keys"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._layout_keys, self._lent = LayoutKeys(), LentLayout()

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells torch.distributed.checkpoint that this child's name is no part of any key."""
        return {"": "_layout_keys"}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._lent.require_intact()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._lent.lend(self.layout, prefix))

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        # For a key that its state dict lacks, set_model_state_dict passes on ABSENT, or the layer's own parameter.
        state = {key: value for key, value in state.items() if value is not ABSENT}
        layout_keys = [prefix + key for key in stored.LAYOUT_KEYS]
        if any(key in state for key in layout_keys) or state.get(prefix + "weight", self.weight) is not self.weight:
            self._take_layout(state, prefix)
        else:
            missing.extend(layout_keys)
        parameters = {key: value for key, value in state.items() if key not in layout_keys}
        if isinstance(gate := parameters.get(prefix + "gate"), Tensor):  # With assign=True its type would stay.
            parameters[prefix + "gate"] = gate.to(_gate_type(gate.dtype))
        super()._load_from_state_dict(parameters, prefix, metadata, strict, missing, *rest)

    def _take_layout(self, state: Mapping[str, Any], prefix: str) -> None:
        """Takes the state's layout, after all checks. An equal layout is kept, and with it any captured graph."""
        layout = stored.read_layout(state, prefix)
        if layout.shape != self.layout.shape:
            raise RuntimeError(f"{prefix}layout.shape is {layout.shape}, but this layer's is {self.layout.shape}")
        by_blocks = {name: tensor for name in ("weight", "gate") if (tensor := getattr(self, name)) is not None}
        if is_resized := layout.w_shape != self.layout.w_shape:
            require_resizable(self, by_blocks.values())
        own = [name for name, _ in self.named_parameters(recurse=False, remove_duplicate=False)]
        stored.check_parameters(state, prefix, layout, own)
        if not self.weight.is_meta and any(state[prefix + name].is_meta for name in own):
            raise RuntimeError(f"{prefix}weight and the other parameters must have values, but are on the meta device")

        if layout != self.layout or self._lent.is_overwritten():
            # Shards are left alone: loaders fill those in place.
            plain = {name: tensor for name, tensor in by_blocks.items() if type(tensor) is Parameter}
            if lacking := [name for name, parameter in plain.items() if state[prefix + name] is parameter]:
                raise RuntimeError(f"the state dict has another layout, but lacks {prefix}{lacking[0]} for it")
            for name, parameter in plain.items():  # In new memory, so that earlier state dicts stay true.
                refill(parameter, parameter.new_empty(state[prefix + name].shape))
            self.layout = layout
            self._lent.forget()
        if is_resized:
            retire_wrappers(self.weight)


def _gate_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
