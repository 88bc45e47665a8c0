"""Keeps CUDA objects from being freed in a forked child, where their destructors would abort the process."""

from __future__ import annotations


def make_immortal(container: object) -> None:
    """Add a reference that nothing owns, so that neither the garbage collector nor Python's exit frees it.

    A global variable would not do: a child that leaves through ``sys.exit`` clears every module.
    """
    import ctypes  # here, because a job without PyTorch has not paid for it

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(container))
