"""`show interface` of NX-OS and EOS, as text or JSON: the MTU and speed that the ports really have.

Ethernet1/1 is up
  Description: Storage NIC1
  MTU 9216 bytes, BW 25000000 Kbit , DLY 10 usec
"""

import re
from collections.abc import Iterator
from typing import Any

from iostall.audit.switches import ranges
from iostall.audit.switches.model import Port

BLOCK = re.compile(r"^([A-Za-z][\w/.-]*\d) is (up|down|administratively)\b.*((?:\n(?:[ \t]|admin state).*)+)", re.M)


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and bool(_rows(document))


def parse(text: str, documents: list[Any]) -> dict[str, Port | None]:
    """By name, with None for those that are down."""
    return {
        name: Port(
            name=name,
            description=str(description or ""),
            mtu_bytes=_number(mtu),
            bytes_per_second=(_number(bits) or 0) / 8 or None,
        )
        if is_up
        else None
        for name, is_up, description, mtu, bits in _links(text, documents)
        if name.startswith("Ethernet")
    }


def _links(text: str, documents: list[Any]) -> Iterator[tuple[str, bool, object, object, object]]:
    for name, state, body in BLOCK.findall(text):
        description, mtu, kilobits = (
            match[1].strip() if (match := re.search(pattern, body)) else ""
            for pattern in (r"Description: (.*)", r"MTU (\d+) bytes", r"BW (\d+) [Kk]bit")
        )
        yield name, state == "up", description, mtu, kilobits + "000"
    for row in (row for document in documents for row in _rows(document)):
        if "interface" in row:
            bits = f"{row.get('eth_bw', '')}000"
            yield str(row["interface"]), row.get("state") == "up", row.get("desc"), row.get("eth_mtu"), bits
        else:
            is_up = row.get("lineProtocolStatus") == "up"
            yield str(row["name"]), is_up, row.get("description"), row.get("mtu"), row.get("bandwidth")


def _rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(table := document.get("TABLE_interface"), dict):
        rows = table.get("ROW_interface")
        rows = rows if isinstance(rows, list) else [rows]
    else:
        rows = list(table.values()) if isinstance(table := document.get("interfaces"), dict) else []
    keys = ({"interface", "eth_mtu"}, {"name", "mtu"})
    return [row for row in rows if isinstance(row, dict) and any(wanted <= set(row) for wanted in keys)]


def _number(value: object) -> int | None:
    return next(iter(ranges.numbers(str(value))), None)
