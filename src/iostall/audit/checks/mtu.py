"""The MTU at every hop, from the host's interfaces through the switches to the server."""

from collections.abc import Iterator

from iostall.audit.checks import remedies
from iostall.audit.facts import Host, Mount
from iostall.audit.path import Path, Site, group, name_all, name_ports
from iostall.audit.result import ERROR, HOST_ADMIN, NETWORK_ADMIN, NOTE, WARNING, Finding, Looked, Missing, Outcome
from iostall.audit.switches.model import Port

_CHECK = "mtu"
_STANDARD, _JUMBO = 1500, 9000
_ROCE_FRAME, _VXLAN_HEADERS = 4200, 50
_BOTH = [NETWORK_ADMIN, HOST_ADMIN]

Fault = tuple[str, str, list[str]]  # severity, title, evidence


def check(site: Site) -> Iterator[Outcome]:
    sent: dict[int, list[str]] = {}  # the hosts with each MTU
    for host in site.hosts:
        for mount in (mount for mount in host.mounts if mount.remote):
            yield from _within_host(host, mount, has_switches=bool(site.paths))
            if (size := _largest_sent(host, mount)) and not any(one.is_infiniband for one in host.stack(mount)):
                sent.setdefault(size, []).append(host.name)
    yield from _between_hosts(site.hosts)
    for path in site.paths:
        yield from _on_switch(path, sent, site)


def _largest_sent(host: Host, mount: Mount) -> int | None:
    return next((interface.mtu_bytes for interface in host.stack(mount)), None)


def _within_host(host: Host, mount: Mount, *, has_switches: bool) -> Iterator[Outcome]:
    stack, route, where = host.stack(mount), mount.route, [host.name]
    if not route or not (own := _largest_sent(host, mount)):
        reason = f"it is served through {route.interface}, whose MTU is not known" if route else host.why("route")
        yield Missing(_CHECK, where, f"{mount.point}: {reason}")
        return
    yield Looked(_CHECK)
    has = f"{route.interface} has MTU {own}"
    if smaller := [f"{one.name} below it has {one.mtu_bytes}" for one in stack if (one.mtu_bytes or own) < own]:
        yield Finding(
            _CHECK, ERROR, where, "A NIC is narrower than its interface", [has, *smaller], remedies.mtu(own), _BOTH
        )
    if route.mtu_bytes and route.mtu_bytes < own:
        evidence = [has, f"its route to {route.server} has been set to, or has learned, {route.mtu_bytes}"]
        yield Finding(_CHECK, WARNING, where, "The route is narrower than the NIC", evidence, remedies.mtu(own), _BOTH)
    if route.probed_mtu_bytes is None:
        reason = host.reasons.get("probed_mtu_bytes", "--ping measures it")
        unseen = "the server, and of any switch not given" if has_switches else "the switches and the server"
        yield Missing(_CHECK, where, f"the MTU of {unseen}: {reason}")
    elif route.probed_mtu_bytes < min(own, route.mtu_bytes or own):
        evidence = [has, f"the largest unfragmented ping that {route.server} answers is {route.probed_mtu_bytes} bytes"]
        yield Finding(_CHECK, ERROR, where, "Large frames are lost on the way", evidence, remedies.mtu(own), _BOTH)


def _between_hosts(hosts: list[Host]) -> Iterator[Outcome]:
    sources: dict[str, dict[int, list[str]]] = {}
    for host in hosts:
        for mount in host.mounts:
            if size := _largest_sent(host, mount):
                sources.setdefault(mount.source, {}).setdefault(size, []).append(host.name)
    for source, sizes in sources.items():
        if len(sizes) > 1:
            evidence = [f"MTU {size} towards {source} on {name_all(names)}" for size, names in sorted(sizes.items())]
            odd = min(sizes.values(), key=len)
            yield Finding(_CHECK, ERROR, odd, "Hosts disagree on the MTU", evidence, remedies.mtu(max(sizes)), _BOTH)


def _on_switch(path: Path, sent: dict[int, list[str]], site: Site) -> Iterator[Outcome]:
    where, ports = [path.switch.name], path.ports + path.maybe
    if unknown := [port for port in ports if port.mtu_bytes is None]:
        yield Missing(_CHECK, where, f"the MTU of {name_ports(unknown)} cannot be told from the files")
    if not sent:
        yield Missing(_CHECK, where, "the hosts' own MTU: add --path on one of them, or their saved audits")
    wide = [port for port in ports if (port.mtu_bytes or 0) >= _JUMBO]
    if len(unknown) == len(ports) or not (sent or wide or path.ports):
        return
    yield Looked(_CHECK)
    needed = max(sent, default=_JUMBO)
    if sent:
        premise = f"the hosts send up to {needed} bytes ({name_all(sent[needed])})"
    elif wide:
        premise = f"jumbo frames pass on {name_ports(wide)}"
    else:
        premise = f"hosts with the usual {_JUMBO} lose every full frame"
    faults = [*_too_narrow(path, needed, is_known=bool(sent or wide)), *_in_class(path, needed, site)]
    if sent and not faults:
        faults += _without_room(path, needed)
    if needed <= _STANDARD and wide and not faults:
        faults.append((NOTE, "The hosts do not use jumbo frames", [f"jumbo frames pass on {name_ports(wide)}"]))
    for severity, title, evidence in faults:
        remedy = remedies.mtu(needed, path.switch.dialect)
        yield Finding(_CHECK, severity, where, title, [*evidence, premise], remedy, _BOTH)


def _too_narrow(path: Path, needed: int, *, is_known: bool) -> Iterator[Fault]:
    if narrow := [port for port in path.ports + path.maybe if port.mtu_bytes and port.mtu_bytes < needed]:
        severity = ERROR if is_known and any(port in path.ports for port in narrow) else WARNING
        yield severity, "The switch is too narrow for large frames", _describe(narrow, path)


def _without_room(path: Path, needed: int) -> Iterator[Fault]:
    ports = [port for port in path.ports if port.mtu_bytes and not port.logical]
    underlay = [port for port in ports if port.routed and path.vlans & path.switch.tunnelled_vlans]
    if tight := [port for port in underlay if (port.mtu_bytes or 0) < needed + _VXLAN_HEADERS]:
        yield ERROR, f"The underlay has no room for the {_VXLAN_HEADERS} bytes of VXLAN", _describe(tight, path)
    elif tight := [port for port in ports if port.mtu_bytes == needed > _STANDARD]:
        yield NOTE, "The switch leaves no room for tags and headers", _describe(tight, path)


def _in_class(path: Path, needed: int, site: Site) -> Iterator[Fault]:
    """RoCE never sends more than 4096 bytes and its headers."""
    sends_tcp = any(mount.remote and not mount.uses_rdma for host in site.hosts for mount in host.mounts)
    for size, ports in group(path.queued, lambda port: port.qos.class_mtu_bytes).items():
        if size and size < (needed if sends_tcp else min(needed, _ROCE_FRAME)):
            evidence = f"the no-drop class has MTU {size} on {name_ports(ports)}, and its buffers are sized by that"
            yield WARNING, "The no-drop class is too narrow", [evidence]


def _describe(ports: list[Port], path: Path) -> list[str]:
    doubt = ", which matters if storage is routed there" if path.ports else ", which matters if storage goes there"
    return [
        f"MTU {size}{', the default,' * is_default} on {name_ports(some)}{doubt * is_doubtful}"
        for (size, is_default, is_doubtful), some in group(
            ports, lambda port: (port.mtu_bytes, port.mtu_is_default, port not in path.ports)
        ).items()
    ]
