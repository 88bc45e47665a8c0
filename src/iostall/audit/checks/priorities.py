"""Whether hosts and switches agree on which packets are in the no-drop class."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from iostall.audit.checks import remedies
from iostall.audit.checks.congestion import cannot_tell, ethernet_ends, storage_queues
from iostall.audit.facts import Host, Interface
from iostall.audit.path import Path, Site, group, name_ports
from iostall.audit.result import ERROR, HOST_ADMIN, NETWORK_ADMIN, WARNING, Finding, Looked, Missing, Outcome
from iostall.audit.switches.model import Port, Qos
from iostall.units import format_ranges

_CHECK = "priority_map"
_BOTH = [NETWORK_ADMIN, HOST_ADMIN]


@dataclass(frozen=True)
class _Sender:
    """How a NIC marks storage traffic. Most hosts do it alike, and are compared with each switch together."""

    marks: tuple[tuple[int, tuple[int, ...]], ...]  # each paused priority with its DSCPs, or with none for PCP
    is_tagged: bool


def check(site: Site) -> Iterator[Outcome]:
    ends = [(host, mount, nic) for host in site.hosts for mount, nic in ethernet_ends(host)]
    senders: dict[_Sender, list[str]] = {}
    for host, mount, nic in ends:
        if nic.pfc_priorities is None or nic.dscps is None:
            yield Missing(_CHECK, [host.name], f"the maps of {nic.name}: {host.why('pfc_priorities')}")
            continue
        dscp = nic.rdma.dscp if nic.rdma and mount.uses_rdma else None
        yield from _within_host(host, nic, dscp)
        if nic.pfc_priorities and nic.dscps and dscp is None:
            yield Missing(_CHECK, [host.name], f"the DSCP with which {mount.point} sends cannot be seen")
        if not site.paths:
            yield Missing(_CHECK, [host.name], "the switches' side: add --switch with their configurations")
        if nic.pfc_priorities or mount.uses_rdma:  # TCP needs no class
            own = {priority: nic.dscps.get(str(priority), []) for priority in nic.pfc_priorities}
            marks = tuple((key, (dscp,) if dscp is not None and dscp in own[key] else tuple(own[key])) for key in own)
            senders.setdefault(_Sender(marks, any(one.vlan for one in host.stack(mount))), []).append(host.name)
    yield from _along_path(site.paths)
    for path in site.paths:
        where = [path.switch.name]
        if unknown := [port for port in path.queued if port.qos.pfc is None or port.qos.by_dscp is None]:
            yield Missing(_CHECK, where, cannot_tell(unknown))
        if not ends:
            yield Missing(_CHECK, where, "the hosts' maps: add --path on one of them, or their saved audits")
        for sender, names in senders.items():
            yield from _against_switch(sender, names, path)


def priority_of(nic: Interface, dscp: int) -> int | None:
    return next((int(key) for key, dscps in (nic.dscps or {}).items() if dscp in dscps and key.isdecimal()), None)


def _known(path: Path) -> list[Port]:
    """Ports that only may pause count where no port is set to."""
    ports = [port for port in path.queued if port.qos.pfc is not None]
    return [port for port in ports if port.qos.pfc_mode != "auto" or all(p.qos.pfc_mode != "on" for p in ports)]


def _along_path(paths: list[Path]) -> Iterator[Outcome]:
    sets: dict[frozenset[int], dict[str, str]] = {}  # the ports of each switch that pause each set of priorities
    for path in (path for path in paths if path.ports):
        # A port with no protection at all has its own finding.
        ports = [port for port in _known(path) if port.qos.pfc or storage_queues(port) & set(port.qos.ecn or {})]
        for paused, some in group(ports, lambda port: frozenset(port.qos.pfc or {})).items():
            sets.setdefault(paused, {})[path.switch.name] = name_ports(some)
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
        yield Finding(_CHECK, WARNING, where, "PFC differs along the path", evidence, remedies.same_class(), _BOTH)


def _can_be_reached(qos: Qos) -> bool:
    if qos.by_dscp is None or qos.by_pcp is None or qos.has_other_rules:
        return True
    return bool({*qos.by_dscp.values(), *qos.by_pcp.values(), qos.default_queue} & set((qos.pfc or {}).values()))


def _within_host(host: Host, nic: Interface, dscp: int | None) -> Iterator[Outcome]:
    priority, paused = None if dscp is None else priority_of(nic, dscp), nic.pfc_priorities
    if paused and priority is not None and priority not in paused:
        evidence = [
            f"{nic.name} sends RoCE with DSCP {dscp}, which is priority {priority}, but pauses {format_ranges(paused)}"
        ]
        title = "The host sends storage outside its no-drop priority"
        yield Finding(_CHECK, ERROR, [host.name], title, evidence, remedies.same_class(paused[0]), [HOST_ADMIN])


def _against_switch(sender: _Sender, hosts: list[str], path: Path) -> Iterator[Outcome]:
    if not (ports := _known(path)):
        return
    yield Looked(_CHECK)
    paused, pausing = [priority for priority, _ in sender.marks], [port for port in ports if port.qos.pfc]
    evidence = [
        f"the host pauses {_spell(paused)}, and the switch {_spell(theirs)} on {name_ports(some)}"
        for theirs, some in group(pausing or ports, lambda port: frozenset(port.qos.pfc or {})).items()
        if not theirs.issuperset(paused) or (theirs and not paused)
    ]
    for priority, dscps in sender.marks:
        mapped = [port for port in pausing if priority in (port.qos.pfc or {}) and port.qos.by_dscp is not None]
        astray = [port for port in mapped if not _arrives(port.qos, priority, dscps, sender.is_tagged)]
        if doubtful := [port for port in astray if port.qos.has_other_rules]:
            yield Missing(_CHECK, [path.switch.name], f"access lists classify on {name_ports(doubtful)}")
        if astray := [port for port in astray if port not in doubtful]:
            mark = f"DSCP {format_ranges(list(dscps))}" if dscps else f"PCP {priority}"
            evidence.append(
                f"the host marks priority {priority} with {mark}, "
                f"which does not lead to the paused queue on {name_ports(astray)}"
            )
    if evidence:
        remedy, where = remedies.same_class(*paused[:1]), [path.switch.name, *hosts]
        yield Finding(_CHECK, ERROR, where, "Host and switch disagree on the no-drop class", evidence, remedy, _BOTH)


def _spell(priorities: Collection[int]) -> str:
    return f"priority {format_ranges(list(priorities))}" if priorities else "nothing"


def _arrives(qos: Qos, priority: int, dscps: tuple[int, ...], is_tagged: bool) -> bool:
    """A host that goes by PCP may send any DSCP, and one that goes by DSCP sends a PCP only in a VLAN's tag."""
    by_dscp, by_pcp = qos.by_dscp or {}, qos.by_pcp or {}
    by_tag = by_pcp.get(priority, qos.default_queue) if is_tagged or not dscps else qos.default_queue
    return (qos.pfc or {})[priority] in ({by_dscp.get(dscp, by_tag) for dscp in dscps} or {by_tag})
