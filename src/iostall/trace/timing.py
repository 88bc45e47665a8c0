"""Makes each call of another library's function one event of the tracer."""

from __future__ import annotations

from ..inject.wrap import Compiler
from ..recording.schema import Flag, Kind
from .tracer import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def timed(
    tracer: Tracer, kind: int, name: str = "", unless: Any = None, saved_path: Any = None
) -> Callable[[Any], Any]:
    """A wrapper that makes each call one event.

    ``unless`` and ``saved_path`` are given the call's args and kwargs. With ``saved_path``, the event is a save.
    """

    def wrapper(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if Compiler.is_compiling() or (unless and unless(args, kwargs)):
                return function(*args, **kwargs)
            token = tracer.begin(kind)
            flags = Flag.FAILED
            try:
                result = function(*args, **kwargs)
                flags = 0
                return result
            except StopIteration:
                if kind == Kind.FETCH:
                    flags = Flag.EXHAUSTED
                raise
            finally:
                if token and saved_path:
                    tracer.end_save(token, name, flags, saved_path(args, kwargs))
                elif token:
                    tracer.end(token, tracer.label(name) if name else 0, flags)

        return call

    return wrapper
