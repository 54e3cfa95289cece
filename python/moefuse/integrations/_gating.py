"""Finds the options of `moe_experts` that equal a Transformers module's activation, or that none do.

Neither names nor classes are trusted. A method's code is read once, as a formula; which method a module has, its
hooks and the attributes that the formula mentions are looked up on every call, so later changes are followed.
"""

import functools
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.modules import module as torch_module

from moefuse._layer.activations import ACTIVATIONS
from moefuse.integrations._formula import Formula, branches_on_none, read_formula

_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu", "oai": "swiglu_oai"}
_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}


class _Shape(NamedTuple):
    """What a method computes: `function` of h or, if gated, of h's gate columns times its up columns."""

    # A key of _GATED, "relu2", or "call".
    function: str
    # The attribute that completes it: the callee of "call", the form of "gelu", the alpha of "oai".
    attribute: str | None = None
    gated: bool = False
    interleaved: bool = False
    limit_attribute: str | None = None


def recognise_gating(module: Any) -> dict[str, Any] | None:
    """The keyword arguments with which `moe_experts` applies this module's activation, or None if in any doubt."""
    if not module.has_gate:
        name = _name_of_callable(module.act_fn)
        return {"activation": name} if name in ACTIVATIONS else None

    shape = _shape_of_method(module, "_apply_gate")
    if shape is None or not shape.gated:
        return None
    name = _name_of_function(module, shape)
    if name not in _GATED:
        return None
    options: dict[str, Any] = {"activation": _GATED[name], "interleaved": shape.interleaved}
    for option, attribute in ("limit", shape.limit_attribute), ("alpha", shape.attribute if name == "oai" else None):
        if attribute is not None:
            value = getattr(module, attribute)
            if not (isinstance(value, (int, float)) and value > 0):  # A tensor may be learned, or differ by column.
                return None
            options[option] = float(value)
    return options


def norm_after_experts(module: Any) -> Any:
    """The function of rows and their experts that some families apply before the routing weights, or None."""
    return module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None


def _name_of_function(owner: Any, shape: _Shape) -> str | None:
    if shape.attribute is None or shape.function == "oai":
        return shape.function
    value = getattr(owner, shape.attribute)
    return _name_of_callable(value) if shape.function == "call" else _GELU_FORMS.get(value)


def _name_of_callable(function: Any) -> str | None:
    if isinstance(function, torch.nn.Module):
        shape = _shape_of_method(function, "forward") if _only_calls_forward(function) else None
        return None if shape is None or shape.gated else _name_of_function(function, shape)
    if type(function) is functools.partial:
        plain_gelu = function.func is F.gelu and not function.args and len(function.keywords) == 1
        return _GELU_FORMS.get(function.keywords.get("approximate", "")) if plain_gelu else None
    return "silu" if function is F.silu else "gelu" if function is F.gelu else "relu" if function is F.relu else None


def _only_calls_forward(module: torch.nn.Module) -> bool:
    return type(module).__call__ is torch.nn.Module.__call__ and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _shape_of_method(owner: Any, name: str) -> _Shape | None:
    # torch.compile notices a patched instance only by the first lookup, and a patched `forward` only by the second.
    bound, function = getattr(owner, name), getattr(type(owner), name)
    unpatched = isinstance(bound, MethodType) and bound.__self__ is owner and bound.__func__ is function
    if not unpatched or not isinstance(function, FunctionType):
        return None
    unset = [each for each in _names_that_may_be_none(function) if getattr(owner, each, True) is None]
    return _shape_of_function(function, tuple(unset))


# torch.compile runs these two while it traces, and guards on the function's code. That code is part of the caches'
# keys, because reloading tools replace it inside the same function.


@torch.compiler.assume_constant_result
def _names_that_may_be_none(method: FunctionType) -> tuple[str, ...]:
    return _names_in_branching_code(method.__code__)


@torch.compiler.assume_constant_result
def _shape_of_function(method: FunctionType, unset: tuple[str, ...]) -> _Shape | None:
    return _shape_of_code(method, method.__code__, unset)


@functools.lru_cache(maxsize=256)
def _names_in_branching_code(code: CodeType) -> tuple[str, ...]:
    return code.co_names if branches_on_none(code) else ()


@functools.lru_cache(maxsize=256)
def _shape_of_code(method: FunctionType, code: CodeType, unset: tuple[str, ...]) -> _Shape | None:
    formula = read_formula(method, unset)
    match formula:
        case ("mul", ("add", up, 1), ("mul", gate, ("sigmoid", ("mul", same, ("self", alpha)), None))) if same == gate:
            return _match_gated(_Shape("oai", alpha), gate, up)
        case ("mul", activated, up):
            shape, gate = _match_function(activated)
            return _match_gated(shape, gate, up) if shape else None
    shape, operand = _match_function(formula)
    return shape if operand == "h" else None


def _match_function(formula: Formula) -> tuple[_Shape | None, Formula]:
    """Split a formula into its outermost elementwise function and that function's operand."""
    match formula:
        case ("call", ("self", callee), operand):
            return _Shape("call", callee), operand
        case ("silu" | "gelu" | "relu" as name, operand, None):
            return _Shape(name), operand
        case ("gelu", operand, ("self", form)):
            return _Shape("gelu", form), operand
        case ("gelu", operand, "none" | "tanh" as form):
            return _Shape(_GELU_FORMS[form]), operand
        case ("square", ("relu", operand, None), None):
            return _Shape("relu2"), operand
    return None, None


def _match_gated(shape: _Shape, gate: Formula, up: Formula) -> _Shape | None:
    """Complete a shape, if gate and up are h's columns: as they are, or both clamped as `moe_experts` clamps them."""
    match gate, up:
        case ("clamp", g, None, ("self", name) as limit), ("clamp", u, ("neg", low), high) if low == high == limit:
            shape, gate, up = shape._replace(limit_attribute=name), g, u
    match gate, up:
        case ("first_half", "h"), ("second_half", "h"):
            return shape._replace(gated=True)
        case ("even", "h"), ("odd", "h"):
            return shape._replace(gated=True, interleaved=True)
    return None
