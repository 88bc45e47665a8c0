"""Turns the bytes of a file that a person saved into text."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from iostall.errors import IostallError

REPLACEMENT = "\ufffd"  # what `decode` leaves in place of bytes that are not valid

_LIBRARY = "webencodings"


def decode(data: bytes | bytearray) -> str:
    """Decodes UTF-8, or the encoding that a byte-order mark names."""
    text: str = _import_library().decode(data, "utf-8")[0]
    return text


def _import_library() -> ModuleType:
    """Imports webencodings on first use, since a job needs it only to read a policy.

    Under `iostall run`, a job in another environment imports iostall from the installation that started it. Such a
    job finds the library there too, without having the rest of that installation on its path.
    """
    if importlib.util.find_spec(_LIBRARY):
        return importlib.import_module(_LIBRARY)
    spec = PathFinder.find_spec(_LIBRARY, [str(Path(__file__).parents[2])])
    if spec is None or spec.loader is None:
        raise IostallError(f"reading a settings file needs {_LIBRARY}: {sys.executable} -m pip install {_LIBRARY}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[_LIBRARY] = module
    spec.loader.exec_module(module)
    return module
