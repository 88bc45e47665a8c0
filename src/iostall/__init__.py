"""Find, prove and fix storage stalls in training jobs.

The names in ``__all__`` are the whole Python interface. Every submodule is private.
"""

TYPE_CHECKING = False  # typing takes milliseconds to import, and this file loads inside jobs
if TYPE_CHECKING:
    from .checkpoint.checkpointer import Checkpointer
    from .errors import CheckpointError
    from .stage.api import Stage
    from .trace.api import iterate, span, step

__version__ = "0.2.0"
__all__ = ["CheckpointError", "Checkpointer", "Stage", "iterate", "span", "step"]
_MODULES = {
    "CheckpointError": ".errors",
    "Checkpointer": ".checkpoint.checkpointer",
    "Stage": ".stage.api",
    "iterate": ".trace.api",
    "span": ".trace.api",
    "step": ".trace.api",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'iostall' has no attribute {name!r}")
    from importlib import import_module

    value = getattr(import_module(_MODULES[name], __name__), name)
    globals()[name] = value
    return value
