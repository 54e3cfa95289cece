"""What `from_pretrained` and `save_pretrained` call for a model whose experts are `PackedWeights`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer

from moefuse.formats import PackedWeights
from moefuse.integrations._quantized.config import StoredConfig, Task
from moefuse.integrations._quantized.loading import Expected, Reader, Step
from moefuse.integrations._quantized.plan import Dense, Plan, own_stored
from moefuse.integrations._quantized.schemes import scheme_of, skip
from moefuse.integrations._quantized.stored import Files, Stored
from moefuse.lora._changes import unpack_as_base
from moefuse.lora._layout import plain_name
from moefuse.nn._packed_modules import Stack, stacks_of


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Puts `PackedWeights` into the stock experts modules, and decodes a checkpoint's other quantised matrices."""

    is_trainable = is_compileable = True
    _to_save: dict[str, Tensor] | None = None

    def __init__(self, config: StoredConfig, task: Task) -> None:
        # Transformers then reads a tensor only when it is needed, and casts the float ones as for a float model.
        super().__init__(config, pre_quantized=False)
        scheme_of(config.entries)
        self.task, self.entries, self.dtype = task, config.entries, torch.float32
        self.device_map: dict[str, Any] = {"": "cpu"}
        self.stacks: dict[str, Stored] = {}
        self.dense: dict[str, Dense] = {}
        # On the CPU, to be saved again if the parameters that they decode to have not changed.
        self.dense_tensors: dict[str, Tensor] = {}
        # The model's own are kept from it, since it would apply them to the packed tensors too.
        self.conversions: list[Any] | None = None

    def validate_environment(self, device_map: Any = None, **_others: Any) -> None:
        """It is called again once "auto" has become a map."""
        if isinstance(device_map, dict):
            self.device_map, places = device_map, {str(device) for device in device_map.values()}
            if self.task != "decode" and ("disk" in places or ("cpu" in places and len(places) > 1)):
                raise ValueError(
                    "a model with quantised experts cannot be offloaded, but device_map puts a part of it on the CPU "
                    "or the disk. With device_map='auto', that means that it does not fit the GPUs."
                )

    def preprocess_model(self, model: Any, dtype: Any, checkpoint_files: Any, **_others: Any) -> None:
        super().preprocess_model(model, dtype)
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("a quantised checkpoint cannot be sharded as it loads: use device_map, or DDP")
        # These last until the model is loaded.
        self.dtype, self._model, self._places, self._expected = dtype, model, stacks_of(model), Expected(model)
        self._files = None if self.task == "quantize" else Files(checkpoint_files)
        if self.task == "quantize":
            if not self._places:
                raise ValueError(f"{type(model).__name__} has no experts on Transformers' experts interface")
            for name, stack in self._places.items():
                self._quantize(name, stack.weights)
            self.describe_own(model)

    def describe_own(self, model: Any) -> None:
        for path, stack in stacks_of(model).items():
            self.stacks[plain_name(path)] = own_stored(plain_name(path), stack, self.entries)

    def update_weight_conversions(self, conversions: list[Any], _model: Any = None) -> list[Any]:
        self._pipeline = list(conversions)
        if self._files is not None:
            plan = Plan(self._model, conversions, self._files.headers, self.entries)
            if self.task == "keep" and (loose := [name for name in plan.dense if ".experts." in name]):
                raise ValueError(
                    f"moefuse cannot keep {loose[0]} quantised, since the model does not stack its experts. Use "
                    "Transformers' own class for it, or pass moefuse's quantization_config(dequantize=True)."
                )
            self.stacks, self.dense, self.task = plan.stacks, plan.dense, self.task if plan.stacks else "decode"
            self._pipeline.insert(0, Reader(plan.routes, partial(self._read, self._files.read)))
        return self._pipeline

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.task == "decode" or param_name not in self.stacks:
            return param.element_size()
        return self.stacks[param_name].empty(self.dtype, "meta").nbytes / param.numel()

    def param_needs_quantization(self, model: Any, param_name: str, **_others: Any) -> bool:
        return self.task == "quantize" and param_name in self.stacks

    def get_quantize_ops(self) -> Step:
        return Step(self._quantize)

    def postprocess_model(self, model: Any, **_others: Any) -> Any:
        self._expected.check(model)
        for conversions in self._pipeline, model._weight_conversions:  # Adapters may be loaded with these.
            conversions[:] = [each for each in conversions if not isinstance(each, Reader)]
        del self._model, self._places, self._expected, self._files, self._pipeline
        self.attach(model)
        if self.task == "decode":
            self.remove_quantization_config(model)
        return model

    def attach(self, model: Any) -> None:
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        self.conversions, model._weight_conversions = getattr(model, "_weight_conversions", None), []

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        model._weight_conversions = self.conversions

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in model.modules():
            unpack_as_base(module, trainable=not hasattr(model, "peft_config"))
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @contextmanager
    def saving(self, state: dict[str, Tensor] | None) -> Iterator[None]:
        """Within it, this is saved in place of the model's own state dict."""
        self._to_save = state
        try:
            yield
        finally:
            self._to_save = None

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters are saved.
            return self._to_save, {}
        if not any(isinstance(each, PackedWeights) for each in model.parameters()):  # Adapters were merged into all.
            self.remove_quantization_config(model)
            return self._to_save, {}
        state = model.state_dict() if self._to_save is None else dict(self._to_save)
        stacks = stacks_of(model)
        tensors: dict[str, Tensor] = {}
        for name, stored in self.stacks.items():
            if not isinstance(weights := state.pop(name, None), PackedWeights):
                raise ValueError(
                    f"{name} is no longer quantised, while other experts are: call dequantize() on the model first"
                )
            packed = stacks[name].turn(weights.detach()).with_activation_bits(16)
            stored.require_fit(name, packed)
            tensors |= stored.write(packed)
        for name in self.dense:
            tensors |= self._take_if_unchanged(model, name, state)
        model._weight_conversions = self.conversions
        try:
            return revert_weight_conversion(model, state) | tensors, {}
        finally:
            model._weight_conversions = []

    def _take_if_unchanged(self, model: Any, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that a parameter was decoded from, in its place. One that was trained is saved as floats."""
        if name not in state:
            raise ValueError(f"{name} has adapters or is gone: merge or unload them, or save the PeftModel")
        matrices = [each for each, _ in self.dense[name].matrices]
        decoded = self._decode(model, name, self.dense_tensors.__getitem__, state[name].device)
        if not all(torch.equal(each.to(state[key]), state[key]) for key, each in decoded.items()):
            skip(self.entries, [each.stems[0] for each in matrices])
            return {}
        for key in decoded:
            del state[key]
        return {key: self.dense_tensors[key] for each in matrices for key in each.keys()}  # noqa: SIM118

    def _quantize(self, name: str, weights: Tensor) -> Tensor:
        options = {option: value for option, value in self.entries.items() if option != "quant_method"}
        packed: Tensor = self._places[name].quantize(weights, **options)
        return packed

    def _read(self, source: Callable[[str], Tensor], name: str) -> dict[str, Tensor]:
        device = get_device(self.device_map, name, valid_torch_device=True)
        if name in self.dense:
            keys = [key for each, _ in self.dense[name].matrices for key in each.keys()]  # noqa: SIM118
            self.dense_tensors |= {key: source(key).clone() for key in keys if self.task == "keep"}
            return self._decode(self._model, name, source, device)
        stack: Stack = self._places[name]
        packed = self.stacks[name].read(source, self.dtype, device)
        if self.task == "decode":
            return {name: stack.turn(packed.dequantize()).contiguous()}
        rounds_inputs = self.entries["quant_method"] == "moefuse" and self.entries.get("activation_bits") == 8
        return {name: stack.turn(packed.with_activation_bits(8 if rounds_inputs else 16))}

    def _decode(self, model: Any, name: str, source: Callable[[str], Tensor], device: Any) -> dict[str, Tensor]:
        matrices, converter = self.dense[name]
        if converter is None:
            return {name: matrices[0][0].read(source, self.dtype, device).dequantize()[0]}
        converter = copy.deepcopy(converter)
        for each, pattern in matrices:
            converter.add_tensor(name, each.stems[0], pattern, each.read(source, self.dtype, device).dequantize()[0])
        results = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
