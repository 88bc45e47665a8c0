"""Puts the tracer around another library's functions, leaving their results and errors as they are."""

from __future__ import annotations

import functools
import sys

from ..recording.schema import Flag
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _never() -> bool:
    return False


class Compiler:
    """torch.compile must see straight through every wrapper, or its graphs would break there."""

    is_compiling: Callable[[], bool] = staticmethod(_never)

    @classmethod
    def watch(cls) -> None:
        torch = sys.modules["torch"]
        found = getattr(getattr(torch, "compiler", None), "is_compiling", None)  # public since PyTorch 2.3
        cls.is_compiling = staticmethod(found or torch._utils.is_compiling)


def replace(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Swap ``owner.name`` for ``wrapper(original)``, which takes over its name and signature."""
    original = getattr(owner, name)
    if not callable(original):
        raise TypeError(f"{name} is not a function")
    setattr(owner, name, functools.wraps(original)(wrapper(original)))


def timed(tracer: Tracer, kind: int, name: str = "", unless: Any = None) -> Callable[[Any], Any]:
    """A wrapper that makes each call one event."""

    def wrapper(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if Compiler.is_compiling() or (unless and unless(args, kwargs)):
                return function(*args, **kwargs)
            token, flags = tracer.begin(kind), Flag.FAILED
            try:
                result = function(*args, **kwargs)
                flags = 0
                return result
            except StopIteration:
                flags = Flag.EXHAUSTED
                raise
            finally:
                if token:
                    tracer.end(token, tracer.label(name) if name else 0, flags)

        return call

    return wrapper
