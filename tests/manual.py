"""The code in README.md and docs/."""

import inspect
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def _blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield text.count("\n", 0, block.start(1)), block[1]


def _is_signatures(block):
    """Such a block starts with a bare call. A sample starts with an import or an assignment."""
    return re.match(r"\w+\(", block)


def samples(page):
    """Compiled so that a traceback points into the page."""
    return [
        compile("\n" * line + code, ROOT / page, "exec") for line, code in _blocks(page) if not _is_signatures(code)
    ]


def signatures(page):
    """Pairs of a function's name and what the page says of its parameters."""
    text = "".join(code for _, code in _blocks(page) if _is_signatures(code))
    found = re.findall(r"^(\w+)(\(.*?\))(?: *(?:#|->)[^\n]*)?$", text, re.DOTALL | re.MULTILINE)
    return [(name, parse_signature(parameters)) for name, parameters in found]


def parse_signature(text):
    return inspect.signature(eval(f"(lambda {text[1:-1]}: None)", {"torch": torch}))


def bare_signature(function):
    """Without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
