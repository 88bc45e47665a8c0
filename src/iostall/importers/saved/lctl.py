"""A Lustre client's files, alone or as `lctl get_param` prints them.

    osc.scratch-OST0001-osc-ffff88105db50000.stats=
    snapshot_time             1749628896.485828991 secs.nsecs
    ost_read                  2 samples [usecs] 1865 1917 3782 7153114

Only the line that ends in = names the target.
"""

import re

from iostall.formats import lustre
from iostall.importers.saved import meanings
from iostall.importers.saved.cells import number, slug
from iostall.importers.saved.readings import Labels, Readings, Term

_PARAMETER = re.compile(r"^([a-z]+\.\S+\.\w+)=|^(?=snapshot_time)", re.M)
_DEVICE = re.compile(r"([\w-]+?)(?:-((?:OST|MDT)[0-9a-f]{4})-(?:osc|mdc))?-([0-9a-f]{8,})\b")
_CALLS = ("read", "write", "open", "getattr", "fsync")


def read(text: str, out: Readings) -> None:
    if re.fullmatch(r"\s*snapshot_time.*\s*", text):
        out.note("it has counted nothing yet")
    pieces = _PARAMETER.split(text)
    parameter = out.command
    for name, body in zip([None, *pieces[1::2]], pieces[::2], strict=True):
        parameter = name or parameter
        if snapshot := re.match(r"snapshot_time:?\s+(\d{10}\.\d+)", body):  # some releases count from boot
            out.at(float(snapshot[1]))
        labels = _labels(body if body.lstrip().startswith("import:") else parameter)
        if " samples " in body and "snapshot_time" in body:
            _add_stats(out, lustre.parse_stats(body), labels)
        elif re.search(r"^import:", body, re.M):
            connection = lustre.parse_import(body)
            out.add("level", "lustre_in_flight_requests", connection.in_flight, labels)
            out.add("level", "lustre_disconnected_targets", int(connection.state not in ("FULL", "IDLE")), labels)
            out.add("counter", "timeouts", connection.timeouts, labels, *meanings.terms("lustre timeouts", labels))
        else:
            for title, cell in re.findall(r"^(\w+[ _]RPCs[ _]in[ _]flight|pending \w+ pages): +(\d+)", body, re.M):
                out.add("level", slug(title), number(cell), labels)


def _labels(text: str) -> Labels:
    """Each mount of a file system has a client of its own."""
    found = _DEVICE.search(text[:1000])
    if not found:
        return {}
    named = zip(("filesystem", "target", "client"), found.groups(), strict=True)
    return {label: value for label, value in named if value}


def _add_stats(out: Readings, rows: dict[str, lustre.Row], labels: Labels) -> None:
    of_target = "req_waittime" in rows or "target" in labels
    is_metadata = "MDT" in labels.get("target", "") or any(name.startswith("mds_") for name in rows)
    shared = {label: value for label, value in labels.items() if label != "client"}
    for name, row in rows.items():
        counted, summed = _terms(name, shared, of_target, is_metadata)
        out.add("counter", f"{name}_samples", row.samples, labels, *counted)
        out.add("counter", f"{name}_sum", row.total, labels, *summed)


def _terms(name: str, labels: Labels, of_target: bool, is_metadata: bool) -> tuple[list[Term], list[Term]]:
    """The terms of a row's count, and those of its sum."""
    if not of_target:
        if name not in _CALLS:
            return [], []
        operation_labels = labels | {"operation": name}
        counted = meanings.terms("lustre calls", operation_labels)
        return counted, meanings.terms("lustre call time", operation_labels, 1e-6)
    if name in ("read_bytes", "write_bytes"):
        return [], meanings.terms("lustre bytes", labels | {"operation": name.removesuffix("_bytes")})
    # An MDT's opens and lookups have no row of their own, so its requests are all but the pings.
    timed = {"req_waittime": ("metadata", 1), "obd_ping": ("metadata", -1)} if is_metadata else {}
    timed |= {"ost_read": ("read", 1), "ost_write": ("write", 1)}
    if name not in timed:
        return [], []
    operation, sign = timed[name]
    operation_labels = labels | {"operation": operation}
    counted = meanings.terms("lustre requests", operation_labels, sign)
    return counted, meanings.terms("lustre time", operation_labels, sign * 1e-6)
