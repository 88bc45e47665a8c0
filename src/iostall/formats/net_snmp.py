"""/proc/net/snmp and /proc/net/netstat (https://docs.kernel.org/networking/snmp_counter.html).

    Tcp: RtoAlgorithm RtoMin ... InSegs OutSegs RetransSegs
    Tcp: 1 200 ... 57252008 54915039 227

Lines come in pairs, names then values, and the columns vary by kernel.
"""

from iostall.errors import FormatError


def parse(text: str, section: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """The named counters of one section."""
    lines = [line.split()[1:] for line in text.splitlines() if line.startswith(section + ":")]
    try:
        header, values = lines
        return tuple(int(values[header.index(name)]) for name in names)
    except (ValueError, IndexError):
        raise FormatError(f"section {section} lacks one of {', '.join(names)}") from None
