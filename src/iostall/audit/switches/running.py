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
    """The Ethernet ports by name, with None for those that are down."""
    ports: dict[str, Port | None] = {}
    for name, is_up, description, mtu, bits in _links(text, documents):
        if not name.startswith("Ethernet"):
            continue
        if is_up:
            ports[name] = Port(
                name=name,
                description=str(description or ""),
                mtu_bytes=_number(mtu),
                bytes_per_second=(_number(bits) or 0) / 8 or None,
            )
        else:
            ports[name] = None
    return ports


def _links(text: str, documents: list[Any]) -> Iterator[tuple[str, bool, object, object, object]]:
    for name, state, body in BLOCK.findall(text):
        description = _first_group(r"Description: (.*)", body)
        mtu = _first_group(r"MTU (\d+) bytes", body)
        kilobits = _first_group(r"BW (\d+) [Kk]bit", body)
        yield name, state == "up", description, mtu, kilobits + "000"
    for row in (row for document in documents for row in _rows(document)):
        if "interface" in row:
            bits = f"{row.get('eth_bw', '')}000"
            yield str(row["interface"]), row.get("state") == "up", row.get("desc"), row.get("eth_mtu"), bits
        else:
            is_up = row.get("lineProtocolStatus") == "up"
            yield str(row["name"]), is_up, row.get("description"), row.get("mtu"), row.get("bandwidth")


def _first_group(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1].strip() if match else ""


def _rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    nxos_table = document.get("TABLE_interface")
    eos_table = document.get("interfaces")
    if isinstance(nxos_table, dict):
        rows = nxos_table.get("ROW_interface")
        if not isinstance(rows, list):
            rows = [rows]
    elif isinstance(eos_table, dict):
        rows = list(eos_table.values())
    else:
        rows = []
    keys = ({"interface", "eth_mtu"}, {"name", "mtu"})
    return [row for row in rows if isinstance(row, dict) and any(wanted <= set(row) for wanted in keys)]


def _number(value: object) -> int | None:
    return next(iter(ranges.numbers(str(value))), None)
