"""Puts a wrapper around another library's functions, leaving their results and errors as they are."""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _look_up_is_compiling() -> bool:
    """Stands in until `Compiler.watch` is called. Without `iostall run`, that may never happen."""
    if "torch.compiler" not in sys.modules:
        return False
    module = sys.modules["torch.compiler"]
    return hasattr(module, "is_compiling") and module.is_compiling()


class Compiler:
    """torch.compile must see straight through every wrapper, or its graphs would break there."""

    is_compiling: Callable[[], bool] = staticmethod(_look_up_is_compiling)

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
