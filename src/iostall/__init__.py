"""Find the cause of storage stalls in training jobs.

The names in ``__all__`` are the whole Python interface. Every submodule is private.
"""

TYPE_CHECKING = False  # typing takes milliseconds to import, and this file loads inside jobs
if TYPE_CHECKING:
    from .trace.api import iterate, span, step

__version__ = "0.1.0"
__all__ = ["iterate", "span", "step"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'iostall' has no attribute {name!r}")
    from .trace import api

    value = globals()[name] = getattr(api, name)
    return value
