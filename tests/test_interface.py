"""What has been published keeps working: fixtures/interface.txt pins every public signature and operator schema.

Compatible additions pass. Run as a script, this pins them too; it refuses to pin a break.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

import moefuse
from manual import bare_signature, parse_signature

PINS = Path(__file__).parent / "fixtures" / "interface.txt"
MODULES = [
    "",
    ".compat",
    ".distributed",
    ".formats",
    ".integrations.peft",
    ".integrations.transformers",
    ".jit",
    ".layouts",
]
MODULES += [".lora", ".nn", ".quant", ".reference"]


def public_callables():
    for module in (importlib.import_module(moefuse.__name__ + name) for name in MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            if name.startswith("_") or not callable(value := getattr(module, name)):
                continue
            if not (inspect.isclass(value) and issubclass(value, Exception)):  # Exceptions have no signature.
                yield f"{module.__name__}.{name}", value
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and callable(getattr(value, member)):
                    yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def present_interface():
    """Each name, with the text of its parameters."""
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if re.match("moefuse::[^_]", schema.name)]
    return split([*(f"{name}{bare_signature(value)}" for name, value in public_callables()), *schemas])


def split(lines):
    return {line[: line.index("(")]: line[line.index("(") :] for line in lines}


def accepts_every_call(new, old):
    def by_position(signature):
        return [each.name for each in signature.parameters.values() if each.kind <= each.VAR_POSITIONAL]

    def is_kept(before):
        after = new.parameters.get(before.name)
        kinds = {before.kind} | ({before.POSITIONAL_OR_KEYWORD} if before.kind == before.KEYWORD_ONLY else set())
        return after is not None and after.kind in kinds and before.default in (before.empty, after.default)

    added = [each for name, each in new.parameters.items() if name not in old.parameters]
    return (
        all(map(is_kept, old.parameters.values()))
        and by_position(new)[: len(by_position(old))] == by_position(old)
        and all(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in added
        )
    )


def is_compatible(name, new, old):
    if "::" in name:
        return torch._C.parse_schema(name + new).is_backward_compatible_with(torch._C.parse_schema(name + old))
    return accepts_every_call(parse_signature(new), parse_signature(old))


def breaks():
    present = present_interface()
    return [
        f"{name}{old} is now {present.get(name, 'gone')}"
        for name, old in split(PINS.read_text().splitlines()).items()
        if name not in present or not is_compatible(name, present[name], old)
    ]


def test_nothing_published_is_broken():
    assert not breaks()


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, *, c=2, d=3)", True),
        ("(a=0, b=1, d=3, c=2, **more)", True),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=2, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, b=1)", False),
    ],
)
def test_additions_to_a_function_pass_and_breaks_fail(new, compatible):
    assert is_compatible("f", new, "(a, b=1, *, c=2)") == compatible


@pytest.mark.parametrize(
    ("new", "compatible"),
    [("(Tensor a, int b=1, int c=2)", True), ("(Tensor a, int b=2)", False), ("(Tensor a, int c, int b=1)", False)],
)
def test_additions_to_a_schema_pass_and_breaks_fail(new, compatible):
    assert is_compatible("n::f", f"{new} -> Tensor", "(Tensor a, int b=1) -> Tensor") == compatible


if __name__ == "__main__":
    if faults := breaks():
        sys.exit("\n".join(faults))
    PINS.write_text("".join(f"{name}{parameters}\n" for name, parameters in sorted(present_interface().items())))
