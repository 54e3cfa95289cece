"""One file per suite. A module here that defines `SUITE` is a command: nothing else needs to know of it."""

import importlib
import pkgutil

from ..suite import Suite


def discover() -> dict[str, Suite]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").SUITE for name in names}
