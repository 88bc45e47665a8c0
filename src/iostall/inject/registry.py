"""Applies a feature's hooks to other libraries, as the job imports them.

A feature lists its hooks in a table, and subclasses `HookRegistry` to say what happens when one fails. Each hook runs
as soon as its module has loaded. Every later import then sees the wrappers, and PyTorch's tables that are keyed by
function stay consistent.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


class Hook:
    """One row of a feature's table.

    ``module`` is the library's module to change. ``function`` is "FILE:NAME", where FILE is a relative import from the
    table's package. That file is imported only when the job imports ``module``. ``covers`` is a plural noun for what
    the feature loses if the hook fails.
    """

    def __init__(self, module: str, function: str, covers: str) -> None:
        self.module = module
        self.function = function
        self.covers = covers

    def load(self, package: str | None) -> Any:
        file, _, name = self.function.partition(":")
        return getattr(import_module(file, package), name)


class HookRegistry:
    """The import finder in boot/sitecustomize.py calls ``wants`` and ``imported``."""

    def __init__(self, hooks: Iterable[Hook], package: str | None, context: object) -> None:
        """Each hook's function is called with ``context`` and the library's module."""
        self._package = package
        self._context = context
        self._hooks_by_module: dict[str, list[Hook]] = {}
        for hook in hooks:
            self._hooks_by_module.setdefault(hook.module, []).append(hook)

    def wants(self, module_name: str) -> bool:
        return module_name in self._hooks_by_module

    def imported(self, module: Any) -> None:
        for hook in self._hooks_by_module.get(module.__spec__.name, ()):
            try:
                hook.load(self._package)(self._context, module)
            except Exception as error:
                self.on_failure(hook, error)

    def on_failure(self, hook: Hook, error: Exception) -> None:
        """Called when a hook raises, usually because its library has changed. The feature warns, counts or stops."""
        raise NotImplementedError
