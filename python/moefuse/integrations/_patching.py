"""Wraps methods of Transformers and PEFT, where they offer no hook. docs/transformers.md lists them."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.name(self, ...)` is `wrapper(stock, self, ...)`."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(stock, self, *arguments, **options)

    setattr(owner, name, method)
