"""Which VLANs and ports of a switch the storage traffic takes."""

import contextlib
import ipaddress
import itertools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from iostall.audit.facts import Host, Route
from iostall.audit.roles import RDMA, STORAGE, UPLINK, rivals, roles
from iostall.audit.switches.model import Port, Switch
from iostall.units import format_ranges

K = TypeVar("K", bound=Hashable)

_NARROW_TRUNK = 16  # a trunk with more VLANs says nothing about any one of them
_MOST_NAMED = 6


@dataclass(frozen=True)
class Path:
    switch: Switch
    vlans: frozenset[int]
    ports: list[Port]  # that carry storage for certain
    maybe: list[Port]  # that do if it is routed; or all of them, where nothing says which do
    buffer_bytes: int | None

    @property
    def queued(self) -> list[Port]:
        """The ports whose QoS matters. A port that pauses matters wherever it leads."""
        if not self.ports:
            return [port for port in self.maybe if not port.logical]
        return [port for port in self.ports if not port.logical] + [p for p in self.maybe if p.qos.pfc_mode == "on"]

    @property
    def is_roce(self) -> bool:
        names = [self.switch.vlan_names.get(vlan, "") for vlan in self.vlans]
        names += [name for port in self.queued for name in (port.description, *port.qos.classes)]
        return any(RDMA in roles(name) for name in names) or any(port.qos.pfc_mode == "on" for port in self.queued)


@dataclass(frozen=True)
class Site:
    """All that the checks look at."""

    hosts: list[Host]
    paths: list[Path]


def find_path(switch: Switch, hosts: list[Host], given_vlans: list[int], buffer_bytes: int | None) -> Path:
    routes = [mount.route for host in hosts for mount in host.mounts if mount.route]
    ours = [port for port in switch.ports if _is_for(STORAGE, port) or _may_carry_storage(port)]
    vlans, named = _clues(switch, ours, frozenset(given_vlans) or _hosts_vlans(switch, hosts, routes))
    named += [port for port in ours if not port.logical and _is_in_subnet(port, routes)]
    carriers = [port for port in ours if port.vlans & vlans and not port.logical]
    chosen = {port.name for port in carriers + [port for port in named if port.routed or not carriers]}
    buffer_bytes = buffer_bytes or switch.buffer_bytes
    if not chosen:
        return Path(switch, frozenset(), [], switch.ports, buffer_bytes)
    gateways = [port for port in switch.ports if port.logical and port.vlans & vlans]
    routed = [port for port in ours if port.routed and not port.logical and port.name not in chosen]
    is_tunnelled, has_routed_end = vlans & switch.tunnelled_vlans, any(port.routed for port in named)
    if is_tunnelled or has_routed_end or any(route.gateway for route in routes):
        chosen |= {port.name for port in gateways + [port for port in routed if _is_for(UPLINK, port)]}
    elif routes or not gateways:  # the server is on the hosts' own subnet, or nothing could route it
        routed, gateways = [port for port in routed if port.qos.pfc_mode == "on"], []
    maybe = [port for port in gateways + routed if port.name not in chosen]
    return Path(switch, vlans, [port for port in switch.ports if port.name in chosen], maybe, buffer_bytes)


def _is_for(role: str, port: Port) -> bool:
    return role in roles(f"{port.description}, {port.bundle or ''}")


def _may_carry_storage(port: Port) -> bool:
    """A rival's port does not, unless it is a trunk with a list of VLANs, such as that of a node that boots by PXE."""
    return not rivals(port.description) or 1 < len(port.vlans - {1}) <= _NARROW_TRUNK


def _clues(switch: Switch, ours: list[Port], known_vlans: frozenset[int]) -> tuple[frozenset[int], list[Port]]:
    """The storage VLANs that are on some port, and the ports that their names or their PFC give away."""
    named = [port for port in ours if _is_for(STORAGE, port) and not port.logical]
    # A backup server has storage too, so a port that names both counts only where no other tells.
    plain = [port for port in named if not rivals(port.description)]
    vlans = known_vlans or _named_vlans(switch, STORAGE, plain) or _named_vlans(switch, STORAGE, named)
    if not (vlans or named):
        named = [port for port in ours if _is_for(RDMA, port) or port.qos.pfc_mode == "on"]
        vlans = _named_vlans(switch, RDMA, named)
    return frozenset(vlan for port in switch.ports for vlan in vlans & port.vlans), named


def _hosts_vlans(switch: Switch, hosts: list[Host], routes: list[Route]) -> frozenset[int]:
    """By the hosts' tags, or by the subnet of the server or of the gateway."""
    tags = {interface.vlan for host in hosts for interface in host.interfaces}
    tagged = {vlan for port in switch.ports for vlan in port.vlans & tags}
    return frozenset(tagged.union(*(port.vlans for port in switch.ports if _is_in_subnet(port, routes))))


def _is_in_subnet(port: Port, routes: list[Route]) -> bool:
    """Of a server, or of a host's gateway to it."""
    ends = {end for route in routes for end in (route.server, route.gateway) if end}
    for address, end in itertools.product(port.addresses, ends):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(end) in ipaddress.ip_network(address, strict=False):
                return True
    return False


def _named_vlans(switch: Switch, role: str, ports: list[Port]) -> frozenset[int]:
    """Those named for the role, and those that its ports carry."""
    named = {vlan for vlan, name in switch.vlan_names.items() if role in roles(name)}
    access = {vlan for port in ports if len(port.vlans) == 1 for vlan in port.vlans}
    if named or access:
        return frozenset(named | access)
    trunked = {vlan for port in ports if len(port.vlans) <= _NARROW_TRUNK for vlan in port.vlans} - {1}
    return frozenset({vlan for vlan in trunked if not rivals(switch.vlan_names.get(vlan, ""))} or trunked)


def group(ports: list[Port], key: Callable[[Port], K]) -> dict[K, list[Port]]:
    groups: dict[K, list[Port]] = {}
    for port in ports:
        groups.setdefault(key(port), []).append(port)
    return groups


def name_ports(ports: list[Port]) -> str:
    return name_all([port.name for port in ports])


def name_all(names: list[str]) -> str:
    """``swp1, swp2, swp3`` as ``swp1-3``. A long list is cut short."""
    groups: dict[tuple[str, int], list[int]] = {}
    for name in dict.fromkeys(names):
        stem, digits = re.findall(r"(.*?)(\d{0,9})\Z", name, re.S)[0]
        groups.setdefault((stem, len(digits) if digits.startswith("0") else bool(digits)), []).extend(
            [int(digits)] if digits else []
        )
    runs = [
        stem + "-".join(end.zfill(width) for end in run.split("-"))
        for (stem, width), numbers in groups.items()
        for run in format_ranges(numbers).split(", ")
    ]
    if len(runs) <= _MOST_NAMED:
        return ", ".join(runs)
    return f"{', '.join(runs[:_MOST_NAMED])} and others, {len(set(names))} in all"
