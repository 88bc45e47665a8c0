"""Compares ECN thresholds with the switch's buffer, and PFC headroom with the bytes that arrive after a pause."""

from collections.abc import Iterator

from iostall.audit.checks.congestion import cannot_tell, storage_queues
from iostall.audit.checks.devices import ask_for_speeds
from iostall.audit.naming import group, name_ports
from iostall.audit.path import Fabric, StoragePath
from iostall.audit.result import ERROR, NETWORK_ADMIN, WARNING, Checked, Finding, Missing, Outcome
from iostall.audit.roles import UPLINK, roles
from iostall.audit.switches.model import Ecn, Port
from iostall.units import format_size, plural

_SMALL_BUFFER_BYTES = 16 << 20  # the whole buffer of many 100G switches
_SECONDS_PER_METER = 5e-9
_RESPONSE_SECONDS = 2e-6  # 394 pause quanta, which IEEE 802.3 allows a 100G port before it stops
_USUAL_CABLE_METERS = 5
_NO_BUFFER = "the files do not give the size of the buffer; --switch-buffer does"
_LOWER_THRESHOLDS = (
    "Start marking at about 150 kB for each 100 Gbit/s of the port, and mark everything by ten or twenty times that, "
    "well below what the queue may hold. ECN must act before PFC does."
)


def check_thresholds(fabric: Fabric) -> Iterator[Outcome]:
    for path in fabric.paths:
        where = [path.switch.name]
        if unknown := [port for port in path.qos_ports if port.qos.ecn is None]:
            yield Missing("ecn_threshold", where, cannot_tell(unknown))
        elif not any(map(_thresholds, path.qos_ports)):
            yield Missing("ecn_threshold", where, "no ECN was found for storage")
        for marks, ports in group(path.qos_ports, _thresholds).items():
            for ecn, limit in marks:
                yield from _judge(ecn, limit or path.buffer_bytes, where, name_ports(ports))


def _thresholds(port: Port) -> tuple[tuple[Ecn, int | None], ...]:
    """The ECN thresholds of each storage queue, with that queue's limit in bytes."""
    ecn = port.qos.ecn or {}
    return tuple(
        (ecn[queue], port.qos.queue_limit_bytes.get(queue)) for queue in sorted(storage_queues(port) & set(ecn))
    )


def _judge(ecn: Ecn, limit: int | None, where: list[str], ports: str) -> Iterator[Outcome]:
    check = "ecn_threshold"
    low = ecn.min_bytes
    high = ecn.max_bytes
    if low is None or high is None:
        yield Missing(check, where, f"the thresholds of {ports} are not given, or in a unit that depends on the chip")
        return
    marks = f"ECN marks from {format_size(low)} to {format_size(high)} on {ports}"
    if low > high:
        yield Finding(
            check,
            ERROR,
            where,
            "The ECN thresholds are the wrong way round",
            [marks],
            _LOWER_THRESHOLDS,
            [NETWORK_ADMIN],
        )
    elif limit and high >= limit:
        evidence = [marks, f"the queue can hold {format_size(limit)} at most"]
        severity = ERROR if low >= limit else WARNING
        yield Finding(
            check, severity, where, "The buffer is full before ECN acts", evidence, _LOWER_THRESHOLDS, [NETWORK_ADMIN]
        )
    elif not limit and low >= _SMALL_BUFFER_BYTES:
        evidence = [marks, "that is more than the whole buffer of many switches"]
        yield Finding(
            check,
            WARNING,
            where,
            "The buffer may be full before ECN acts",
            evidence,
            _LOWER_THRESHOLDS,
            [NETWORK_ADMIN],
        )
    if limit:
        yield Checked(check)
    else:
        yield Missing(check, where, _NO_BUFFER)


def check_headroom(fabric: Fabric) -> Iterator[Outcome]:
    for path in fabric.paths:
        where = [path.switch.name]
        ports = [port for port in path.qos_ports if port.qos.pfc]
        if unknown := [port for port in path.qos_ports if port.qos.pfc is None]:
            yield Missing("headroom", where, cannot_tell(unknown))
        elif not ports:
            yield Missing("headroom", where, "no PFC was found for storage")
        if not ports:
            continue
        if unknown := [port for port in ports if not port.bytes_per_second or not port.mtu_bytes]:
            yield Missing("headroom", where, f"the speed or MTU of {name_ports(unknown)}{ask_for_speeds(path)}")
        ports = [port for port in ports if port not in unknown]
        yield from _stated_headroom(ports, where)
        if not path.buffer_bytes:
            yield Missing("headroom", where, _NO_BUFFER)
        elif ports:
            yield from _converging(path, ports, path.buffer_bytes)


def _in_flight_bytes(port: Port, response_seconds: float = 0) -> int:
    """The bytes that still arrive after a pause: a round trip of the cable, and the frame that had just started."""
    seconds = 2 * (port.qos.cable_meters or _USUAL_CABLE_METERS) * _SECONDS_PER_METER + response_seconds
    return round(seconds * (port.bytes_per_second or 0)) + (port.qos.class_mtu_bytes or port.mtu_bytes or 0)


def _stated_headroom(ports: list[Port], where: list[str]) -> Iterator[Outcome]:
    """Checks only ports with a configured headroom. Otherwise the switch works out its own."""
    short = []
    for port in ports:
        if port.qos.headroom_bytes is not None and port.qos.headroom_bytes < _in_flight_bytes(port):
            short.append(port)
    groups = group(short, lambda port: (port.qos.headroom_bytes, _in_flight_bytes(port)))
    evidence = [
        f"{format_size(headroom or 0)} of headroom on {name_ports(alike)}, "
        f"where at least {format_size(needed)} arrives after a pause"
        for (headroom, needed), alike in groups.items()
    ]
    if evidence:
        remedy = "State the real cable length and let the switch size the headroom, or raise it by the vendor's table."
        yield Finding(
            "headroom",
            ERROR,
            where,
            "The no-drop class has too little headroom to avoid drops",
            evidence,
            remedy,
            [NETWORK_ADMIN],
        )


def _converging(path: StoragePath, ports: list[Port], buffer_bytes: int) -> Iterator[Outcome]:
    """When all hosts write at once, each uplink's queue is at its ECN limit and every sender is paused."""
    yield Checked("headroom")
    uplinks = [port for port in ports if UPLINK in roles(port.description)]
    senders = [port for port in ports if port not in uplinks]
    headroom = sum(_in_flight_bytes(port, _RESPONSE_SECONDS) for port in senders)
    queues = 0
    for port in uplinks or ports[:1]:
        queues += max((ecn.max_bytes or 0 for ecn, _ in _thresholds(port)), default=0)
    if headroom + queues > buffer_bytes:
        evidence = [
            f"{plural(len(senders), 'port')} converge on {name_ports(uplinks) or 'one'}",
            f"they need about {format_size(headroom)} of headroom, and the queues {format_size(queues)} before ECN "
            f"marks everything; the buffer has {format_size(buffer_bytes)}",
        ]
        remedy = (
            "Give the no-drop class more of the buffer, lower the ECN thresholds, or let fewer hosts write at once."
        )
        title = "The buffer is too small where traffic converges"
        yield Finding("headroom", WARNING, [path.switch.name], title, evidence, remedy, [NETWORK_ADMIN])
