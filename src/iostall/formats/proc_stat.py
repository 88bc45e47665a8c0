"""The first line of /proc/stat, and /proc/PID/stat (https://docs.kernel.org/filesystems/proc.html).

    cpu  301854 612 111922 8979004 3552 2 3944 0 0 0

Times are in ticks of 1/100 s, summed over all CPUs.
"""

from iostall.errors import FormatError

COLUMNS = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")


def parse(text: str) -> tuple[int, ...]:
    fields = text.partition("\n")[0].split()[: 1 + len(COLUMNS)]
    if len(fields) <= len(COLUMNS) or fields[0] != "cpu" or not "".join(fields[1:]).isdecimal():
        raise FormatError(f"not /proc/stat: {text[:60]!r}")
    return tuple(map(int, fields[1:]))


def parse_process(text: str) -> tuple[str, int, int]:
    """From /proc/PID/stat: the name, the parent's id, and the CPU ticks of it and its reaped children."""
    head, _, tail = text.rpartition(")")  # the name may itself contain parentheses
    fields = tail.split(None, 15)
    try:
        return head.partition("(")[2], int(fields[1]), sum(map(int, fields[11:15]))
    except (ValueError, IndexError):
        raise FormatError(f"not a process's stat file: {text[:60]!r}") from None
