"""/proc/net/snmp and /proc/net/netstat (https://docs.kernel.org/networking/snmp_counter.html).

    Tcp: RtoAlgorithm RtoMin ... InSegs OutSegs RetransSegs
    Tcp: 1 200 ... 57252008 54915039 227

Lines come in pairs, names then values, and the columns vary by kernel.
"""

import functools

from iostall.errors import FormatError


def parse(text: str, section: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """The named counters of one section."""
    try:
        _, header, values = f"\n{text}".split(f"\n{section}:")
        numbers = values.partition("\n")[0].split()
        return tuple(int(numbers[column]) for column in _columns(header, names))
    except (ValueError, IndexError):
        raise FormatError(f"section {section} lacks one of {', '.join(names)}") from None


@functools.lru_cache(maxsize=16)
def _columns(header: str, names: tuple[str, ...]) -> list[int]:
    return list(map(header.split().index, names))
