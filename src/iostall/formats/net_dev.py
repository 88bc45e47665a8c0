"""/proc/net/dev (https://docs.kernel.org/networking/statistics.html).

      eth0: 438 5 0 0 0 0 0 0 648 8 0 0 0 0 0 0

Two header lines come first. On old kernels the first number touches the colon. RDMA is not counted.
"""

from iostall.errors import FormatError

COLUMNS = tuple(f"{direction}_{name}" for direction in ("rx", "tx") for name in ("bytes", "packets", "errors", "drops"))


def parse(text: str) -> dict[str, tuple[int, ...]]:
    interfaces = {}
    for line in text.splitlines():
        name, colon, numbers = line.rpartition(":")
        if not colon:
            continue
        fields = numbers.split()
        if len(fields) < 16 or not "".join(fields).isdecimal():
            raise FormatError(f"not a /proc/net/dev line: {line!r}")
        interfaces[name.strip()] = tuple(map(int, fields[:4] + fields[8:12]))
    return interfaces
