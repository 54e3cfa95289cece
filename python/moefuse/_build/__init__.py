"""How the native code is built: `toolchain` finds the tools, `recipe` lists sources and flags, `ninja` runs them.

setup.py loads this package before moefuse or its dependencies are installed, so its modules import only each other
(by relative name) and the standard library.
"""

from .ninja import build
from .recipe import LIBRARY, Recipe
from .toolchain import BuildError

__all__ = ["LIBRARY", "BuildError", "Recipe", "build"]
