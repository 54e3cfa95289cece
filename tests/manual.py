"""The code and the links in the manual."""

import inspect
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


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


def links(page):
    """Those within the project, as pairs of a path and an anchor, which may be empty."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text(encoding="utf-8"))
    return [((ROOT / page).parent / path if path else ROOT / page, anchor) for path, anchor in targets]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_signature(text):
    return inspect.signature(eval(f"(lambda {text[1:-1]}: None)", {"torch": torch}))


def bare_signature(function):
    """Without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
