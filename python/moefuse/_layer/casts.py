"""The FP8 casts of weights that `fp8.cached_weights` keeps."""

from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moefuse._layer import operators
from moefuse._layer.arguments import LEAVES, ForwardOnly, Kept, Layer, split
from moefuse._library import Primitive, define, refuse_second_derivative


class Cache:
    """It serves the whole process, since backward runs on other threads."""

    def __init__(self) -> None:
        self.users = 0
        self.casts = WeakIdKeyDictionary()  # by the tensor that the weights are, or are a view of

    def fill(self, layer: Layer, for_backward: bool, only_parameters: bool = False) -> Layer:
        """The layer with the casts that it needs in this pass, as far as they may be kept."""
        # A graph would go on reading them after they were freed.
        if not self.users or (layer.x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return layer
        fields: dict[str, Tensor] = {}
        for name, stacks in ("gate_up", [layer.gate_up, layer.up]), ("down", [layer.down]):
            weights = [each for each in stacks if each is not None]
            if all(_can_follow(each, only_parameters) for each in weights):
                fields[f"{name}_cast"], fields[f"{name}_cast_scale"] = self._cast(layer, name, weights, for_backward)
        return layer._replace(**fields)  # type: ignore[arg-type]

    def _cast(self, layer: Layer, name: str, weights: list[Tensor], for_backward: bool) -> Any:
        owners = [each if each._base is None else each._base for each in weights]
        views = tuple((each.storage_offset(), each.shape, each.stride(), each.dtype) for each in weights)
        # FSDP frees and refills a parameter's memory, so its address says nothing.
        key = (name, for_backward, layer.activation, layer.interleaved, views)
        state = [(id(owner), owner._version) for owner in owners]
        entries = self.casts.setdefault(owners[0], {})
        if key not in entries or entries[key][0] != state:
            entries.pop(key, None)
            with torch.inference_mode(False), torch.no_grad():
                cast = operators.cast_weights.having(layer.activation)(*layer, name == "down", for_backward)
            entries[key] = state, cast, owners[1:]  # The other owner is held, so that its id stays its own.
        return entries[key][1]


def _can_follow(weights: Tensor, only_parameters: bool) -> bool:
    """Whether PyTorch counts its updates. A compiled graph reuses its other tensors' memory without counting."""
    plain = type(weights) is torch.nn.Parameter or (type(weights) is Tensor and not only_parameters)
    return plain and weights.is_floating_point() and not weights.is_inference()


cache = Cache()

_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "int", bool: "bool", float: "float"}
_SCHEMA_TYPES |= {int | None: "SymInt?", float | None: "float?", torch.dtype | None: "ScalarType?"}


def signature(more: dict[str, Any], results: int) -> str:
    """That of an operator which takes a `Layer` and then arguments of these types."""
    parameters = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in (get_type_hints(Layer) | more).items())
    return f"({parameters}) -> ({', '.join(['Tensor'] * results)})"


def _consulting(primitive: Primitive, for_backward: bool, more: dict[str, Any], fake: Callable[..., Any]) -> Primitive:
    """The primitive for compiled graphs, which must look for the casts when they run and not when they are traced."""

    def run(*arguments: Any) -> Any:
        layer, rest = split(arguments)
        return primitive.having(layer.activation)(*cache.fill(layer, for_backward, only_parameters=True), *rest)

    results = len(LEAVES) if for_backward else 1 + len(Kept._fields)
    consulting = define(f"{primitive.name}_fp8", signature(more, results), run)
    consulting.register_fake(fake)
    return consulting


BACKWARD_ONLY = {"grad": Tensor} | get_type_hints(Kept) | {f"for_{name}": bool for name in LEAVES}
traced_forward = _consulting(operators.forward, False, get_type_hints(ForwardOnly), operators.fake_forward)
traced_backward = _consulting(operators.backward, True, BACKWARD_ONLY, operators.fake_backward)
refuse_second_derivative(traced_backward, "moe_experts")
