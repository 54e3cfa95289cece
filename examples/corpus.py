"""Real text that every Python has. Python's contributors wrote it; it is © the Python Software Foundation."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def python_documentation() -> bytes:
    """The language reference behind help(), and the standard library's docstrings: a few megabytes of English."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = [marker.parent for marker in library.glob("*/__init__.py") if marker.parent.name != "test"]
    files = sorted(file for folder in (library, *packages) for file in folder.glob("*.py"))
    docstring = re.compile(rb'(?:\A|:\n) *r?"""(.+?)"""', re.DOTALL)
    pages = [page.encode() for page in topics.values()]
    pages += [page for file in files for page in docstring.findall(file.read_bytes())]
    return re.sub(rb"  +", b" ", b"\n\n".join(dict.fromkeys(pages)))
