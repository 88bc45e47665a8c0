"""PFC and ECN. ECN slows the senders that cause a queue, while PFC stops all that share their priority."""

from collections.abc import Iterator

from iostall.audit.checks import remedies
from iostall.audit.facts import Host, Interface, Mount
from iostall.audit.naming import group, name_ports
from iostall.audit.path import Fabric, StoragePath
from iostall.audit.result import ERROR, HOST_ADMIN, NETWORK_ADMIN, NOTE, WARNING, Checked, Finding, Missing, Outcome
from iostall.audit.roles import RDMA, STORAGE, roles
from iostall.audit.switches.model import Port
from iostall.units import format_ranges

_CHECK = "pfc_ecn"
_BOTH_ADMINS = [NETWORK_ADMIN, HOST_ADMIN]
_ASKS_FOR_ECN = (1, 3, 4)  # values of net.ipv4.tcp_ecn; with 2, the default, TCP only accepts ECN when asked


def check(fabric: Fabric) -> Iterator[Outcome]:
    ends = [(host, mount, nic) for host in fabric.hosts for mount, nic in ethernet_ends(host)]
    hosts_need_it = any(mount.uses_rdma or nic.pfc_priorities for _, mount, nic in ends)
    for path in fabric.paths:
        if not ends and not path.is_roce:
            reason = "whether storage uses RoCE, which needs PFC and ECN: add --path on a host, or saved audits"
            yield Missing(_CHECK, [path.switch.name], reason)
        yield from _on_switch(path, needs_lossless=hosts_need_it if ends else path.is_roce)
    switches_mark = any(
        storage_queues(port) & set(port.qos.ecn or {}) for path in fabric.paths for port in path.qos_ports
    )
    for host, mount, nic in ends:
        yield from _on_host(host, mount, nic, switches_mark)
        if not fabric.paths:
            yield Missing(_CHECK, [host.name], "the switches' side: add --switch with their configurations")


def ethernet_ends(host: Host) -> list[tuple[Mount, Interface]]:
    """Each mount with each Ethernet NIC that carries it. InfiniBand has its own flow control."""
    ends = [(mount, interface) for mount in host.mounts for interface in host.stack(mount)]
    return [(mount, nic) for mount, nic in ends if not nic.lowers and not nic.is_infiniband]


def storage_queues(port: Port) -> set[int]:
    """The queues of the classes named for storage; failing that the paused queues, RDMA's, or those with ECN."""
    qos = port.qos
    named = {queue for name, queue in qos.classes.items() if STORAGE in roles(name)}
    rdma = {queue for name, queue in qos.classes.items() if RDMA in roles(name) and "cnp" not in name.lower()}
    return named or set((qos.pfc or {}).values()) or rdma or set(qos.ecn or {}) - {qos.default_queue}


def cannot_tell(ports: list[Port]) -> str:
    """One wording for every check of the queues, so that the terminal says it once."""
    return f"the QoS of {name_ports(ports)} cannot be told from the files"


def _on_switch(path: StoragePath, *, needs_lossless: bool) -> Iterator[Outcome]:
    switch = path.switch
    where = [path.switch.name]
    if unknown := [port for port in path.qos_ports if port.qos.pfc is None or port.qos.ecn is None]:
        yield Missing(_CHECK, where, cannot_tell(unknown))
    known = [port for port in path.qos_ports if port not in unknown]
    if any(port.qos.pfc_mode == "on" for port in known):
        negotiated = [port for port in known if port.qos.pfc_mode == "auto" and _unmarked(port)]
        if negotiated:
            yield Missing(_CHECK, where, f"{name_ports(negotiated)}: no ECN, and PFC only if the neighbour asks")
        known = [port for port in known if port not in negotiated]
    if not known:
        return
    yield Checked(_CHECK)
    idle = [f"{name} has ECN but is attached to nothing" for name in switch.idle_ecn_policies]
    if unmarked := [port for port in known if _unmarked(port)]:
        evidence = [
            f"priority {priorities} is paused, but ECN is off for its queue, on {name_ports(ports)}"
            for priorities, ports in group(unmarked, lambda port: format_ranges(_unmarked(port))).items()
        ]
        remedy = remedies.ecn(switch.dialect)
        yield Finding(_CHECK, ERROR, where, "PFC is on without ECN", evidence + idle, remedy, _BOTH_ADMINS)
    unprotected = [port for port in known if not port.qos.pfc and not storage_queues(port) & set(port.qos.ecn or {})]
    if needs_lossless and unprotected and (path.ports or len(unprotected) == len(known)):
        evidence = [f"neither PFC nor ECN protects storage on {name_ports(unprotected)}", *idle]
        if ineffective := [port for port in unprotected if port.qos.pfc_mode == "on"]:
            evidence.append(f"PFC is switched on for {name_ports(ineffective)}, but no priority is no-drop")
        severity = ERROR if len(unprotected) == len(known) else WARNING
        title = "A path that needs to be lossless has neither PFC nor ECN"
        yield Finding(_CHECK, severity, where, title, evidence, remedies.lossless(switch.dialect), _BOTH_ADMINS)


def _unmarked(port: Port) -> list[int]:
    return [priority for priority, queue in (port.qos.pfc or {}).items() if queue not in (port.qos.ecn or {})]


def _on_host(host: Host, mount: Mount, nic: Interface, switches_mark: bool) -> Iterator[Outcome]:
    where = [host.name]
    paused = nic.pfc_priorities
    if paused is None:
        yield Missing(_CHECK, where, f"PFC of {nic.name}: {host.why_unknown('pfc_priorities')}")
    if not mount.uses_rdma:
        if host.tcp_ecn is None:
            yield Missing(_CHECK, where, "net.ipv4.tcp_ecn cannot be read")
        elif host.tcp_ecn not in _ASKS_FOR_ECN and (paused or switches_mark):
            evidence = [f"{mount.point} uses TCP, and net.ipv4.tcp_ecn is {host.tcp_ecn}, so it never asks for ECN"]
            remedy = "Set net.ipv4.tcp_ecn=1 and mount again. The servers must accept ECN and the switches mark it."
            yield Finding(
                _CHECK, WARNING if paused else NOTE, where, "TCP does not use ECN", evidence, remedy, _BOTH_ADMINS
            )
        if paused is not None:
            yield Checked(_CHECK)
        return
    reacting = nic.rdma.ecn_priorities if nic.rdma else None
    if reacting is None:
        yield Missing(_CHECK, where, f"the driver of {nic.name} does not show whether RoCE reacts to ECN")
    if reacting is None or paused is None:
        return
    yield Checked(_CHECK)
    if ignoring := [priority for priority in paused if priority not in reacting]:
        evidence = [f"{nic.name} pauses priority {format_ranges(ignoring)}, but its RoCE ignores ECN there"]
        remedy = (
            f"Turn ECN on: write 1 to /sys/class/net/{nic.name}/ecn/roce_{{np,rp}}/enable/{ignoring[0]}. Keep PFC on."
        )
        yield Finding(_CHECK, ERROR, where, "PFC is on without ECN", evidence, remedy, [HOST_ADMIN])
    elif not paused and not reacting:
        evidence = [f"{mount.point} uses RoCE over {nic.name}, which has neither PFC nor ECN"]
        if nic.link_pause:
            evidence.append("it pauses the whole link instead, which stops all other traffic too")
        title = "A path that needs to be lossless has neither PFC nor ECN"
        yield Finding(_CHECK, ERROR, where, title, evidence, remedies.lossless(), _BOTH_ADMINS)
