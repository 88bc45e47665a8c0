"""Interface, PFC and ECN counters from `| json` on NX-OS and EOS.

    {"TABLE_interface": {"ROW_interface": [{"interface": "Ethernet1/1", "eth_inpause": "122"}]}}
    {"interfaceCounters": {"Ethernet3/1/1": {"rxFrames": 1, "txFrames": 0}}}

Numbers may be strings, and NX-OS prints a single row as an object, not as a list.
"""

import re
from collections.abc import Iterator
from typing import Any

from iostall.importers.saved.cells import documents, number, scaled
from iostall.importers.saved.readings import Readings
from iostall.importers.saved.switch_counters import Port

_NXOS_RATES = {"eth_inrate1_bits": "input", "eth_outrate1_bits": "output"}
_NXOS_SETTINGS = re.compile(r"rate|load|avg|mtu|_bw|dly|reliability|mask|desc|speed|mode|vlan|bmap|admin|oper")


def read(text: str, out: Readings) -> None:
    for document in documents(text, out.notes):
        for row in _nxos_rows(document):
            _add_nxos(Port(out, str(row.get("interface") or row["if_name_str"])), row)
        for name, interface in document.get("interfaces", {}).items():
            _add_eos(Port(out, name), interface)
        for name, counters in document.get("interfaceCounters", {}).items():
            _add_tree(Port(out, name), counters)
        for name, interface in document.get("intfQueueCounters", {}).items():
            for queue, cell in interface["queueCounters"].items():
                Port(out, name, {"queue": queue}).counter("tx_ecn_marked", cell)


def _nxos_rows(tree: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key, branch in tree.items():
        if key.startswith(("TABLE_", "ROW_")):
            for row in branch if isinstance(branch, list) else [branch]:
                if "interface" in row or "if_name_str" in row:
                    yield row
                else:
                    yield from _nxos_rows(row)


def _add_nxos(port: Port, row: dict[str, Any]) -> None:
    port.link(row.get("eth_mtu", row.get("svi_mtu")), scaled(number(row.get("eth_bw", row.get("svi_bw"))), 1000))
    for key, cell in row.items():
        if key in _NXOS_RATES:
            port.level(f"{_NXOS_RATES[key]}_rate_bytes_per_second", cell, 1 / 8)
        elif not _NXOS_SETTINGS.search(key):
            port.counter(key, cell)


def _add_eos(port: Port, interface: dict[str, Any]) -> None:
    port.link(interface.get("mtu"), number(interface.get("bandwidth")))
    for direction in ("in", "out"):
        bits_per_second = interface.get("interfaceStatistics", {}).get(f"{direction}BitsRate")
        port.level(f"{direction}put_rate_bytes_per_second", bits_per_second, 1 / 8)
    # `show interfaces counters` has the counters alone.
    _add_tree(port, interface.get("interfaceCounters", {} if "mtu" in interface else interface))


def _add_tree(port: Port, counters: dict[str, Any]) -> None:
    for key, cell in counters.items():
        if isinstance(cell, dict):
            _add_tree(port, cell)
        elif not re.search(r"Time|^last", key):
            port.counter(key, cell)
