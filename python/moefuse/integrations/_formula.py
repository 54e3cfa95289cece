"""Reads a small method as a formula, by running it on symbols.

Trying a function on numbers cannot show what it is: a clamp beyond the numbers tried goes unseen. A formula can.
Formulas are nested tuples, made for `match`. `self.act(h[..., ::2]) * 2` reads as

    ("mul", ("call", ("self", "act"), ("even", "h")), 2)
"""

import dis
from collections.abc import Callable, Collection
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F

Formula = Any

_FUNCTIONS = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", torch.sigmoid: "sigmoid", torch.square: "square"}

# Besides jumps, the bytecode of `is`, `try`, `with`, inner functions, imports and writes to globals.
_BEYOND_FORMULAS = ("IS_OP", "PUSH_EXC_INFO", "MAKE_FUNCTION", "IMPORT_NAME", "STORE_GLOBAL")

_TYPE_OF_H = object()


def branches_on_none(code: CodeType) -> bool:
    return any(instruction.opname.endswith("_NONE") for instruction in dis.get_instructions(code))


def read_formula(method: FunctionType, unset: Collection[str]) -> Formula:
    """The formula of `method(self, h)`, or None if the method does anything more than compute one.

    Of the attributes that it branches on, those in `unset` are None and the others are not.
    """
    if not _has_one_meaning(method):
        return None
    steps: list[Formula] = []
    h = _Symbol("h", steps)

    class Module:
        # Attributes stay symbols, so that the formula holds whatever they are set to later.
        __slots__ = ()

        def __getattribute__(self, name: str) -> _Symbol | None:
            return None if name in unset else h.step("self", name)

    try:
        formula = _formula_of(method(Module(), h))
    except Exception:  # It did something that symbols do not offer.
        return None
    # A step whose result is dropped must be there for its side effect.
    return formula if all(_contains(formula, step) for step in steps) else None


def _has_one_meaning(method: FunctionType) -> bool:
    """Whether one run on symbols stands for every call.

    It may branch only on what is None, and use nothing but its arguments and PyTorch.
    """
    if method.__closure__ or method.__defaults__ or method.__kwdefaults__:
        return False
    for instruction in dis.get_instructions(method.__code__):
        branches = instruction.opcode in dis.hasjrel and not instruction.opname.endswith(("_NONE", "JUMP_FORWARD"))
        if branches or instruction.opname in _BEYOND_FORMULAS:
            return False
        if instruction.opname == "LOAD_GLOBAL":
            value = method.__globals__.get(instruction.argval)
            if not any(value is namespace for namespace in (torch, torch.nn, F)):
                return False
    return True


def _contains(formula: Formula, part: Formula) -> bool:
    return formula == part or (isinstance(formula, tuple) and any(_contains(operand, part) for operand in formula))


def _formula_of(value: object) -> Formula:
    if isinstance(value, _Symbol):
        return value.formula
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{type(value).__name__} has no place in a formula")


class _Symbol:
    """Stands for a tensor or an attribute, and offers only the operations that fused activations are made of."""

    __slots__ = ("formula", "steps")

    # Without these, Python would read `a *= b` as `a = a * b` and hide what it does to a's other names.
    __imul__ = __iadd__ = None

    def __init__(self, formula: Formula, steps: list[Formula]) -> None:
        self.formula = formula
        self.steps = steps

    def step(self, operation: str, *operands: object) -> "_Symbol":
        formula = (operation, *map(_formula_of, operands))
        self.steps.append(formula)
        return _Symbol(formula, self.steps)

    def __mul__(self, other: object) -> "_Symbol":
        return self.step("mul", self, other)

    def __add__(self, other: object) -> "_Symbol":
        return self.step("add", self, other)

    def __neg__(self) -> "_Symbol":
        return self.step("neg", self)

    def __call__(self, argument: object) -> "_Symbol":
        return self.step("call", self, argument)

    def __getitem__(self, index: object) -> "_Symbol":
        if index in ((..., slice(None, None, 2)), (..., slice(0, None, 2))):
            return self.step("even", self)
        if index == (..., slice(1, None, 2)):
            return self.step("odd", self)
        raise TypeError("only even and odd columns")

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if (chunks, dim) != (2, -1):
            raise TypeError("only halves of the last axis")
        return self.step("first_half", self), self.step("second_half", self)

    def clamp(self, min: object = None, max: object = None) -> "_Symbol":
        return self.step("clamp", self, min, max)

    # The fused activation is computed in fp32 and rounded to the type of h, so neither cast changes the formula.

    def float(self) -> "_Symbol":
        return self

    def to(self, dtype: object) -> "_Symbol":
        if dtype is not _TYPE_OF_H:
            raise TypeError("only back to the type of h")
        return self

    @property
    def dtype(self) -> object:
        return _TYPE_OF_H if self.formula[0] != "self" else object()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple["_Symbol", ...], kwargs: Any = None
    ) -> "_Symbol":
        """A function of PyTorch reads as (name, operand, `approximate` or None)."""
        (operand,) = args
        options = kwargs or {}
        if not options.keys() <= {"approximate", "inplace"}:
            raise TypeError("no other option")
        # `inplace` changes no value, and no fused activation looks at an operand again after silu or relu.
        if isinstance(options.get("inplace"), _Symbol):
            operand.steps.remove(options["inplace"].formula)
        return operand.step(_FUNCTIONS[function], operand, options.get("approximate"))
