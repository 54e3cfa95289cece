"""moefuse's steps in Transformers' loader, and the checks that this leaves out for a quantised model."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

from moefuse.nn._packed_modules import stacks_of


class Reader(WeightConverter):  # type: ignore[misc]
    """Claims the keys in `routes`, and has `read` make each parameter that they go to.

    It reads from the files itself. Transformers would cast the scales, and would hold every expert's tensors twice.
    """

    def __init__(self, routes: dict[str, str], read: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__("moefuse", "moefuse", [Step(lambda _name, tensor: tensor)])
        self.routes, self.read = routes, read

    def __deepcopy__(self, _memo: Any) -> "Reader":
        return self

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self.routes[key], "moefuse") if key in self.routes else (key, None)

    def add_tensor(self, *_arguments: Any) -> None:
        pass

    def convert(self, name: str, **_others: Any) -> dict[str, Tensor]:
        return self.read(name)


class Step(ConversionOps):  # type: ignore[misc]
    """Applies a function to each parameter that Transformers has put together, and to its name."""

    def __init__(self, function: Callable[[str, Tensor], Tensor]) -> None:
        self.function = function

    def convert(self, tensors: dict[str, Any], **_others: Any) -> dict[str, Tensor]:
        return {
            name: self.function(name, each[0] if isinstance(each, list) else each) for name, each in tensors.items()
        }


class Expected:
    """The parameters of a model that is about to be loaded."""

    def __init__(self, model: Any) -> None:
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        # As for a float model, a head or a tower may be new. No part of the layers may.
        self.layers = tuple({re.sub(r"(?<=\.)\d+\..*", "", name) for name in stacks_of(model)})

    def check(self, model: Any) -> None:
        optional = [*(model._keys_to_ignore_on_load_missing or ()), *map(re.escape, model.all_tied_weights_keys)]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.shape != self.shapes.get(name, tensor.shape):
                raise ValueError(
                    f"{name} must be {list(self.shapes[name])}, but the checkpoint has {list(tensor.shape)}"
                )
        for name, parameter in model.named_parameters():
            loaded = getattr(parameter, "_is_hf_initialized", False) or parameter.is_meta  # The latter are offloaded.
            if not loaded and name.startswith(self.layers) and not any(re.search(each, name) for each in optional):
                raise ValueError(f"the checkpoint lacks {name}")
