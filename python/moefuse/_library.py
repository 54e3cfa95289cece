"""Loads the compiled operators, and helps to register their Python side.

Importing needs no compiled library, and `jit` may bring one later, each under an operator namespace of its own. So the
rest of the package reaches compiled code only through `Primitive` and `native`.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import register_flop_formula

Function = TypeVar("Function", bound=Callable[..., Any])

NAMESPACE = "moefuse"

_PATH = Path(__file__).with_name("libmoefuse.so")
_NOT_BUILT = (
    f"moefuse is not built: {_PATH} is missing. Run `pip install .` in its source folder, "
    "or call `moefuse.jit.load()` to build it now."
)


def is_loaded() -> bool:
    """Whether some library has taken `NAMESPACE`. Loading a second one there would abort the process."""
    return hasattr(getattr(torch.ops, NAMESPACE), "_experts")


if _PATH.exists() and not is_loaded():
    torch.ops.load_library(str(_PATH))

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_primitives: list["Primitive"] = []


class Primitive:
    """A compiled operator. Its fake kernel and its derivative are registered with every library that has it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._operator: Callable[..., Any] = _refuse
        self._operators: dict[str, Any] = {}  # by namespace
        self._by_activation: dict[int | None, Callable[..., Any]] = {}
        self._for_transforms: dict[Any, Any] = {}  # by operator
        self._registrations: list[Callable[[Any], object]] = []
        _primitives.append(self)
        self.take_from(NAMESPACE)

    def __call__(self, *arguments: Any) -> Any:
        return self._call(self._operator, *arguments)

    def register_fake(self, fake: Function) -> Function:
        self._register(lambda operator: torch.library.register_fake(operator, fake))
        return fake

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        def register(operator: Any) -> None:
            torch.library.register_autograd(operator, backward, setup_context=setup_context)
            self._for_transforms[operator] = _for_transforms(operator, backward, setup_context)

        self._register(register)

    def register_flops(self, formula: Callable[..., int]) -> None:
        self._register(lambda operator: register_flop_formula(operator.overloadpacket, get_raw=True)(formula))

    def overloads(self) -> list[Any]:
        """The operator in each library."""
        return list(self._operators.values())

    def take_from(self, namespace: str, activation: int | None = None) -> None:
        """From now on calls go to this namespace, if it has the operator: all, or those `having` the activation."""
        if (overloads := getattr(getattr(torch.ops, namespace), self.name, None)) is None:
            return
        if namespace not in self._operators:
            self._operators[namespace] = overloads.default
            for register in self._registrations:
                register(overloads.default)
        if activation is None:
            self._operator = overloads.default
        else:
            self._by_activation[activation] = overloads.default

    def having(self, activation: int) -> Callable[..., Any]:
        """The operator for calls with this activation. A user's own has a library to itself."""
        return partial(self._call, self._by_activation.get(activation, self._operator))

    def below_autograd(self, arguments: tuple[Any, ...], activation: int | None = None) -> Any:
        """A call that costs the host the least, for eager code that neither records, traces nor transforms it."""
        self.refuse_tangents(arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return _run(self._by_activation.get(activation, self._operator), arguments)

    def refuse_tangents(self, arguments: tuple[Any, ...]) -> None:
        if forward_ad._current_level >= 0:
            _refuse_tangents(self.name, arguments)

    def _call(self, operator: Callable[..., Any], *arguments: Any) -> Any:
        self.refuse_tangents(arguments)
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if torch._C._are_functorch_transforms_active():
            operator = self._for_transforms.get(operator, operator)
        return _run(operator, arguments)

    def _register(self, register: Callable[[Any], object]) -> None:
        self._registrations.append(register)
        for operator in self._operators.values():
            register(operator)


def _run(operator: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error).startswith("CUDA out of memory"):  # The stable ABI cannot throw PyTorch's own exception.
            raise torch.OutOfMemoryError(*error.args) from None
        raise


def _for_transforms(operator: Any, derivative: Callable[..., Any], set_up: Callable[..., None] | None) -> Any:
    """The operator with its derivative, in the one form that `torch.func` accepts."""

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *arguments: operator(*arguments))
        setup_context = staticmethod(set_up or (lambda *_arguments: None))  # type: ignore[assignment]
        backward = staticmethod(derivative)

    return Transformable.apply


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """PyTorch would take the result's tangent for zero. Nested transforms of `torch.func` may hide an argument's."""
    for each in filter(torch.is_tensor, tree_leaves(arguments)):
        if torch._C._functorch.is_functorch_wrapped_tensor(each) or forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"moefuse's {name} has no forward-mode derivative; moefuse.reference has")


def _refuse(*_arguments: Any) -> NoReturn:
    raise RuntimeError(_NOT_BUILT)


def native() -> Any:
    """The pybind11 module, `moefuse._native`, of the library in use. Call this where it is needed, not at import."""
    try:
        return importlib.import_module("moefuse._native")
    except ModuleNotFoundError:
        raise RuntimeError(_NOT_BUILT) from None


def use(namespace: str, module: ModuleType) -> None:
    """Turns the whole package to a library that has just been loaded, and to its pybind11 module."""
    for primitive in _primitives:
        primitive.take_from(namespace)
    sys.modules["moefuse._native"] = vars(sys.modules["moefuse"])["_native"] = module


def publish(function: Callable[..., Any], signature: str, name: str | None = None) -> None:
    """Makes `function` an operator, `torch.ops.moefuse.<its name>`, that decomposes into the primitives it calls."""
    name = name or function.__name__
    _library.define(name + signature)
    _library.impl(name, function, "CompositeImplicitAutograd")


def define(name: str, signature: str, function: Callable[..., Any]) -> Primitive:
    """A primitive that is written in Python. Compilers do not look inside it."""
    _library.define(name + signature)
    _library.impl(name, function, "CompositeExplicitAutograd")
    return Primitive(name)


def refuse_second_derivative(backward: Primitive, name: str) -> None:
    """Makes it an error to differentiate `backward`, the primitive that differentiates `name`."""

    def refuse(*_arguments: Any) -> NoReturn:
        raise RuntimeError(f"{name} has no second derivative; its definition in moefuse.reference has")

    backward.register_autograd(refuse)


def autocast_type(tensor: torch.Tensor) -> torch.dtype | None:
    """The type that autocast gives matrix operands on this tensor's device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast_type(tensor: torch.Tensor, autocast: torch.dtype | None) -> torch.dtype:
    """The type in which `F.linear` would use this operand."""
    casts = tensor.is_floating_point() and tensor.dtype != torch.float64
    return autocast if casts and autocast is not None else tensor.dtype


def is_transposed(matrices: torch.Tensor) -> bool:
    """Whether the matrices are stored column by column."""
    return matrices.stride(-2) == 1 and matrices.stride(-1) != 1


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, but is {type(value).__name__}")


def require_one_device(**tensors: torch.Tensor | None) -> None:
    """For fake kernels, which are also what a real tensor reaches when it is passed beside a meta one."""
    (first, anchor), *others = ((name, tensor) for name, tensor in tensors.items() if tensor is not None)
    for name, tensor in others:
        if tensor.device != anchor.device:
            raise ValueError(f"{name} must be on the device of {first}, {anchor.device}, but is on {tensor.device}")
