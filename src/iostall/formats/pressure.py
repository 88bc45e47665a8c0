"""/proc/pressure/* (https://docs.kernel.org/accounting/psi.html).

    some avg10=0.00 avg60=0.12 avg300=0.31 total=14036781

``total`` is in microseconds. Before Linux 5.13 the CPU file has no ``full`` line.
"""

from iostall.errors import FormatError


def parse(text: str) -> dict[str, int]:
    """Stalled microseconds under ``some`` and ``full``."""
    try:
        totals = {line[:4]: int(line.rpartition("total=")[2]) for line in text.splitlines() if line}
    except ValueError:
        totals = {}
    if not totals.keys() & {"some", "full"}:
        raise FormatError(f"not a pressure file: {text[:60]!r}")
    return totals
