"""Kernel files with one named number a line: meminfo, a process's io and status, a descriptor's fdinfo.

Dirty:               768 kB
rchar: 7066
"""

from iostall.errors import FormatError


def parse(text: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """The first number after each name, in the file's own unit."""
    text = "\n" + text
    try:
        return tuple(int(text.partition(f"\n{name}:")[2].split(None, 1)[0]) for name in names)
    except (ValueError, IndexError):
        raise FormatError(f"expected a number for each of {', '.join(names)}") from None
