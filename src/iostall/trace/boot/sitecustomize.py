"""Every Python that a traced job starts imports this file, because its folder leads PYTHONPATH.

It does as little as it can: the tracer is loaded only once the job imports PyTorch or safetensors,
or calls iostall. Any Python 3 must be able to parse it, so the annotations are strings.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_ROOTS = ("torch", "torchdata", "safetensors")


def _spec(name: "str") -> "Any":
    from importlib.util import spec_from_file_location

    return spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))


class _Boot:
    """An import finder that calls the tracer's hooks as each module of interest finishes loading."""

    def __init__(self) -> None:
        self._hooks: Any = None
        self._broken = False

    def hooks(self) -> "Any":
        """The tracer's entry point, or None. A private name keeps it apart from the job's own iostall."""
        if self._hooks is None and not self._broken:
            try:
                from importlib import import_module
                from importlib.util import module_from_spec

                spec = _spec("_iostall")
                sys.modules["_iostall"] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules["_iostall"])
                self._hooks = import_module("_iostall.trace.hooks").Hooks(os.environ["_IOSTALL_SOCKET"])
            except Exception:
                self._broken = True  # the report says that no Python process was traced
        return self._hooks

    def find_spec(self, name: "str", path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "iostall":  # for a job in another environment, such as with pipx
            return self._delegate(name, path, target) or _spec(name)
        if name.partition(".")[0] not in _ROOTS or not self.hooks() or not self._hooks.wants(name):
            return None
        spec = self._delegate(name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._hooks)
        return spec

    def _delegate(self, name: "str", path: "Any", target: "Any") -> "Any":
        finders: Any = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any", hooks: "Any") -> None:
        self._loader = loader
        self._hooks = hooks

    def __getattr__(self, name: "str") -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hooks.imported(module)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if "_IOSTALL_SOCKET" in os.environ and sys.version_info[:2] >= (3, 8):
        boot: Any = _Boot()
        sys.meta_path.insert(0, boot)
        vars(sys)["_iostall_hooks"] = boot.hooks
    # Run the sitecustomize that this one hides, such as Debian's, and leave it in this one's place.
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
