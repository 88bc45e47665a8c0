"""Whether hosts and switches agree on which packets are in the no-drop class."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from iostall.audit.checks import remedies
from iostall.audit.checks.congestion import cannot_tell, ethernet_ends, storage_queues
from iostall.audit.facts import Host, Interface
from iostall.audit.naming import group, name_ports
from iostall.audit.path import Fabric, StoragePath
from iostall.audit.result import ERROR, HOST_ADMIN, NETWORK_ADMIN, WARNING, Checked, Finding, Missing, Outcome
from iostall.audit.switches.model import Port, Qos
from iostall.units import format_ranges

_CHECK = "priority_map"
_BOTH_ADMINS = [NETWORK_ADMIN, HOST_ADMIN]


@dataclass(frozen=True)
class _Sender:
    """How a NIC marks storage traffic. Most hosts do it alike, and are compared with each switch together."""

    marks: tuple[tuple[int, tuple[int, ...]], ...]  # each paused priority with its DSCPs; no DSCPs means it uses PCP
    is_tagged: bool


def check(fabric: Fabric) -> Iterator[Outcome]:
    ends = [(host, mount, nic) for host in fabric.hosts for mount, nic in ethernet_ends(host)]
    senders: dict[_Sender, list[str]] = {}
    for host, mount, nic in ends:
        if nic.pfc_priorities is None or nic.dscps is None:
            yield Missing(_CHECK, [host.name], f"the priority maps of {nic.name}: {host.why_unknown('pfc_priorities')}")
            continue
        dscp = nic.rdma.dscp if nic.rdma and mount.uses_rdma else None
        yield from _within_host(host, nic, dscp)
        if nic.pfc_priorities and nic.dscps and dscp is None:
            yield Missing(_CHECK, [host.name], f"the DSCP with which {mount.point} sends cannot be seen")
        if not fabric.paths:
            yield Missing(_CHECK, [host.name], "the switches' side: add --switch with their configurations")
        if nic.pfc_priorities or mount.uses_rdma:  # TCP needs no class
            marks = []
            for priority in dict.fromkeys(nic.pfc_priorities):
                mapped = nic.dscps.get(str(priority), [])
                if dscp is not None and dscp in mapped:
                    mapped = [dscp]
                marks.append((priority, tuple(mapped)))
            is_tagged = any(interface.vlan for interface in host.stack(mount))
            senders.setdefault(_Sender(tuple(marks), is_tagged), []).append(host.name)
    yield from _along_path(fabric.paths)
    for path in fabric.paths:
        where = [path.switch.name]
        if unknown := [port for port in path.qos_ports if port.qos.pfc is None or port.qos.by_dscp is None]:
            yield Missing(_CHECK, where, cannot_tell(unknown))
        if not ends:
            yield Missing(_CHECK, where, "the hosts' priority maps: add --path on one of them, or their saved audits")
        for sender, names in senders.items():
            yield from _against_switch(sender, names, path)


def priority_of(nic: Interface, dscp: int) -> int | None:
    for priority, dscps in (nic.dscps or {}).items():
        if dscp in dscps and priority.isdecimal():
            return int(priority)
    return None


def _known(path: StoragePath) -> list[Port]:
    """The ports whose PFC is known. Those that negotiate PFC count only if no port has it switched on."""
    ports = [port for port in path.qos_ports if port.qos.pfc is not None]
    if any(port.qos.pfc_mode == "on" for port in ports):
        return [port for port in ports if port.qos.pfc_mode != "auto"]
    return ports


def _along_path(paths: list[StoragePath]) -> Iterator[Outcome]:
    sets: dict[frozenset[int], dict[str, str]] = {}  # the ports of each switch that pause each set of priorities
    for path in paths:
        if not path.ports:
            continue
        # A port with no protection at all has its own finding.
        ports = [port for port in _known(path) if port.qos.pfc or storage_queues(port) & set(port.qos.ecn or {})]
        for paused, alike in group(ports, lambda port: frozenset(port.qos.pfc or {})).items():
            sets.setdefault(paused, {})[path.switch.name] = name_ports(alike)
        pausing = [port for port in ports if port.qos.pfc]
        if pausing and not any(_can_be_reached(port.qos) for port in pausing):
            evidence = [f"no DSCP or PCP leads to the paused queue on {name_ports(pausing)}"]
            title = "Nothing is classified into the no-drop class"
            yield Finding(_CHECK, WARNING, [path.switch.name], title, evidence, remedies.same_class(), [NETWORK_ADMIN])
    if len(sets) > 1:
        evidence = [
            f"{switch} pauses {_spell(paused)} on {ports}"
            for paused, switches in sets.items()
            for switch, ports in switches.items()
        ]
        where = list(dict.fromkeys(switch for switches in sets.values() for switch in switches))
        yield Finding(
            _CHECK, WARNING, where, "PFC differs along the path", evidence, remedies.same_class(), _BOTH_ADMINS
        )


def _can_be_reached(qos: Qos) -> bool:
    if qos.by_dscp is None or qos.by_pcp is None or qos.has_other_rules:
        return True
    return bool({*qos.by_dscp.values(), *qos.by_pcp.values(), qos.default_queue} & set((qos.pfc or {}).values()))


def _within_host(host: Host, nic: Interface, dscp: int | None) -> Iterator[Outcome]:
    priority = None if dscp is None else priority_of(nic, dscp)
    paused = nic.pfc_priorities
    if paused and priority is not None and priority not in paused:
        evidence = [
            f"{nic.name} sends RoCE with DSCP {dscp}, which is priority {priority}, but pauses {format_ranges(paused)}"
        ]
        title = "The host sends storage outside its no-drop priority"
        yield Finding(_CHECK, ERROR, [host.name], title, evidence, remedies.same_class(paused[0]), [HOST_ADMIN])


def _against_switch(sender: _Sender, hosts: list[str], path: StoragePath) -> Iterator[Outcome]:
    ports = _known(path)
    if not ports:
        return
    yield Checked(_CHECK)
    paused = [priority for priority, _ in sender.marks]
    pausing = [port for port in ports if port.qos.pfc]
    evidence = []
    for on_switch, alike in group(pausing or ports, lambda port: frozenset(port.qos.pfc or {})).items():
        if not on_switch.issuperset(paused) or (on_switch and not paused):
            evidence.append(
                f"the host pauses {_spell(paused)}, and the switch {_spell(on_switch)} on {name_ports(alike)}"
            )
    for priority, dscps in sender.marks:
        mapped = [port for port in pausing if priority in (port.qos.pfc or {}) and port.qos.by_dscp is not None]
        misqueued = [port for port in mapped if not _arrives(port.qos, priority, dscps, sender.is_tagged)]
        if doubtful := [port for port in misqueued if port.qos.has_other_rules]:
            yield Missing(_CHECK, [path.switch.name], f"access lists classify on {name_ports(doubtful)}")
        if misqueued := [port for port in misqueued if port not in doubtful]:
            mark = f"DSCP {format_ranges(list(dscps))}" if dscps else f"PCP {priority}"
            evidence.append(
                f"the host marks priority {priority} with {mark}, "
                f"which does not lead to the paused queue on {name_ports(misqueued)}"
            )
    if evidence:
        remedy = remedies.same_class(*paused[:1])
        where = [path.switch.name, *hosts]
        yield Finding(
            _CHECK, ERROR, where, "Host and switch disagree on the no-drop class", evidence, remedy, _BOTH_ADMINS
        )


def _spell(priorities: Collection[int]) -> str:
    return f"priority {format_ranges(list(priorities))}" if priorities else "nothing"


def _arrives(qos: Qos, priority: int, dscps: tuple[int, ...], is_tagged: bool) -> bool:
    """Whether the host's packets reach the priority's paused queue.

    A host that classifies by PCP may send any DSCP. One that classifies by DSCP sends a PCP only in a VLAN tag.
    """
    by_dscp = qos.by_dscp or {}
    by_pcp = qos.by_pcp or {}
    by_tag = by_pcp.get(priority, qos.default_queue) if is_tagged or not dscps else qos.default_queue
    return (qos.pfc or {})[priority] in ({by_dscp.get(dscp, by_tag) for dscp in dscps} or {by_tag})
