"""Builds moefuse where it runs: the whole library, or the experts layer around an activation of the user's own."""

import importlib.util
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, overload

from torch import Tensor

import moefuse
from moefuse import _library
from moefuse._build import BuildError
from moefuse._layer.experts import moe_experts
from moefuse._layer.operators import add_activation
from moefuse.jit._activation import Activation
from moefuse.jit._builder import Builder

__all__ = ["BuildError", "FusedExperts", "load"]

_lock = threading.Lock()
# What this process has loaded. Loading an operator namespace twice would abort it.
_libraries: dict[str, tuple[str, ModuleType]] = {}  # each builder's key, with its namespace and pybind11 module
_layers: set[str] = set()  # namespaces


@dataclass(frozen=True)
class FusedExperts:
    """`moefuse.moe_experts` with a user's activation, and with all of its other arguments."""

    #: The name by which `moe_experts`, `nn.Experts` and `nn.MoE` now know the activation.
    activation: str

    def __call__(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor, **options: Any
    ) -> Tensor:
        return moe_experts(x, expert_ids, expert_weights, gate_up, down, activation=self.activation, **options)


@overload
def load(*, verbose: bool = ...) -> ModuleType: ...
@overload
def load(activation: str, *, gated: bool = ..., check: bool = ..., verbose: bool = ...) -> FusedExperts: ...
def load(
    activation: str | None = None, *, gated: bool = True, check: bool = True, verbose: bool = False
) -> ModuleType | FusedExperts:
    """Compiles the package's sources for this machine, unless the cache has the result, and loads it.

    Without an activation this builds every operator and returns `moefuse`, which uses them from then on. With one it
    builds the experts layer alone, and returns a `moe_experts` with that activation fused:

        mish_experts = moefuse.jit.load(activation='''
            const Real t = tanh(log1p(exp(x)));
            value = x * t;
            derivative = t + x * (1 - t * t) * sigmoid(x);
        ''')

    Args:
        activation: C++ statements that set `value` and `derivative` from `x`; or, for any function of both inputs of
            a gated unit, `value`, `d_gate` and `d_up` from `gate` and `up`. They may read the layer's `alpha`.
        gated: x is the gate, and its value is multiplied by the up value. Otherwise x is the unit's only input.
        check: compare the derivatives with differences of the value, before building.
        verbose: show the compilers' commands and messages.

    Raises:
        BuildError: a tool is missing, or something does not compile.
        ValueError: the activation fails the check.
    """
    if activation is None and not (gated and check):
        raise ValueError("gated and check describe an activation, but activation is None")
    with _lock:
        if activation is None:
            return _load_library(Builder(verbose))
        return _load_layer(Activation(activation, gated, check), Builder(verbose))


def _load_library(builder: Builder) -> ModuleType:
    if builder.key not in _libraries:
        namespace = f"moefuse_{builder.key}" if _library.is_loaded() else _library.NAMESPACE
        with builder.loading(namespace) as path:
            _libraries[builder.key] = namespace, _import_native(path, namespace)
    _library.use(*_libraries[builder.key])
    return moefuse


def _load_layer(activation: Activation, builder: Builder) -> FusedExperts:
    namespace = f"moefuse_{builder.key}_{activation.name}"
    if namespace not in _layers:
        with builder.loading(namespace, activation):
            _layers.add(namespace)
    add_activation(activation.name, activation.gated, namespace)
    return FusedExperts(activation.name)


def _import_native(path: Path, namespace: str) -> ModuleType:
    # pybind11 hands back an earlier module of the same name, from whichever library.
    spec = importlib.util.spec_from_file_location(f"{__name__}.{namespace}._native", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
