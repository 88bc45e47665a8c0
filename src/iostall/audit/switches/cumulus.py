"""NVIDIA Cumulus Linux, in any of the `cumulus_forms`. The defaults are those of its user guide for release 5.9.

    nv set interface swp1-32 bridge domain br_default access 100
    nv set qos roce mode lossless

A port has an MTU of 9216, trusts 802.1p and marks ECN in queue 0 alone. `qos roce` adds trust in DSCP, ECN in
queue 3 and, unless it is lossy, PFC for priority 3.
"""

import re
from typing import Any

from iostall.audit.switches import cumulus_forms, ranges
from iostall.audit.switches.cumulus_forms import Words
from iostall.audit.switches.model import DSCPS, PRIORITIES, Ecn, Port, Qos, Switch

DIALECT = "Cumulus"
_DEFAULT_MTU = 9216
_MTU_OF_RELEASE_3 = 1500
_DEFAULT_ECN = Ecn(150_000, 1_500_000)
_PROFILES = ("pfc", "congestion-control", "mapping")
_OFF = ("off", "disable", "disabled")


class _Tree:
    """Settings, each as the words of an `nv set` command. A later setting overrides an earlier one."""

    def __init__(self, settings: list[Words]) -> None:
        self.settings = settings

    def __bool__(self) -> bool:
        return bool(self.settings)

    def under(self, *path: str) -> "_Tree":
        return _Tree([words[len(path) :] for words in self.settings if words[: len(path)] == path])

    def children(self) -> dict[str, "_Tree"]:
        found: dict[str, _Tree] = {}
        for words in filter(None, self.settings):
            found.setdefault(words[0], _Tree([])).settings.append(words[1:])
        return found

    def at(self, number: int) -> "_Tree":
        """The settings below each key, such as ``0-3``, that includes the number."""
        return _Tree([words[1:] for words in self.settings if words and number in ranges.numbers(words[0])])

    def values(self, *path: str) -> list[str]:
        return [" ".join(words) for words in self.under(*path).settings if words]

    def value(self, *path: str) -> str:
        return (self.values(*path) or [""])[-1]

    def numbers(self, *path: str) -> list[int]:
        return [number for text in self.values(*path) for number in ranges.numbers(text)]

    def number(self, *path: str) -> int | None:
        return next(iter(ranges.numbers(self.value(*path))), None)


def parse(text: str, documents: list[Any]) -> Switch:
    whole = cumulus_forms.from_commands(text) + cumulus_forms.from_yaml(text)
    whole += [words for document in documents for words in cumulus_forms.from_tree(document)]
    tree = _Tree(cumulus_forms.from_interfaces(text) + cumulus_forms.from_features(text) + whole)
    gaps = _gaps(tree, is_whole=bool(whole))
    qos = None if gaps else tree.under("qos")
    default_mtu = _MTU_OF_RELEASE_3 if re.search(r"\+cl3|Cumulus Linux 3\.", text) else _DEFAULT_MTU
    interfaces = tree.under("interface").children()
    bridge = _any_domain(tree)
    bonds = {}  # the bond of each member
    for name, interface in interfaces.items():
        for member in ranges.linux_names(" ".join(interface.values("bond", "member"))):
            bonds[member] = name
    ports = []
    broken_out = {name.rpartition("s")[0] for name in [*interfaces, *bonds]}  # swp1, where there is swp1s0
    for name in dict.fromkeys(name for name in [*interfaces, *bonds] if name not in broken_out):
        if not re.match(r"swp|vlan|bond.*\.", name):
            continue
        levels = [interfaces.get(level, _Tree([])) for level in (name, bonds.get(name, ""))]
        if port := _port(name, bonds.get(name), levels, bridge, qos, default_mtu):
            ports.append(port)
    hostname = re.search(r"^(?:# hostname\n|(?:net add )?hostname +)(\S+)", text, re.M)
    return Switch(
        dialect=DIALECT,
        name=tree.value("system", "hostname") or (hostname[1] if hostname else ""),
        ports=ports,
        vlan_names=_vlan_names(interfaces),
        tunnelled_vlans=_tunnelled_vlans(interfaces, bridge),
        gaps=tuple(gaps),
    )


def _vlan_names(interfaces: dict[str, _Tree]) -> dict[int, str]:
    by_vlan = {_vlan_of(name, tree): tree for name, tree in interfaces.items() if name.startswith("vlan")}
    names = {}
    for vlan, interface in by_vlan.items():
        description = interface.value("description")
        if vlan and description:
            names[vlan] = description
    return names


def _tunnelled_vlans(interfaces: dict[str, _Tree], bridge: _Tree) -> frozenset[int]:
    vlans = []
    for interface in interfaces.values():
        if interface.under("vni"):
            vlans += _any_domain(interface).numbers("access")
    for vlan, settings in bridge.under("vlan").children().items():
        if vlan.isdecimal() and settings.under("vni"):
            vlans.append(int(vlan))
    return frozenset(vlans)


def _gaps(tree: _Tree, *, is_whole: bool) -> list[str]:
    """The reasons why the QoS of the ports is unknown."""
    qos = tree.under("qos")
    if not (qos or is_whole):
        return ["QoS is set in qos_features.conf, which is not among the files"]
    of_ports = [words[2:] for words in tree.under("interface").settings if words[1:2] == ("qos",)]
    gaps = [
        f"the setting `qos {' '.join(words)}` is not understood"
        for words in qos.settings + of_ports
        if {"pfc", "ecn"} & set(words) and words[0] not in _PROFILES
    ]
    for words in of_ports:
        if not words or words[0] not in _PROFILES:
            continue
        if words[1:2] != ("profile",):
            gaps.append(f"the setting `qos {' '.join(words)}` is not understood")
        elif words[-1] != "default-global" and not qos.under(words[0], words[-1]):
            gaps.append(f"the profile {words[-1]} is not defined")
    return list(dict.fromkeys(gaps))


def _any_domain(tree: _Tree) -> _Tree:
    return _Tree([words[1:] for words in tree.under("bridge", "domain").settings])


def _vlan_of(name: str, interface: _Tree) -> int | None:
    match = re.search(r"(?:^vlan|\.)(\d+)$", name)
    return interface.number("vlan") or (int(match[1]) if match else None)


def _port(
    name: str, bond: str | None, levels: list[_Tree], bridge: _Tree, qos: _Tree | None, default_mtu: int
) -> Port | None:
    """``levels`` are the settings of the interface, and those of its bond."""
    both = _Tree(levels[0].settings + levels[1].settings)
    addresses = [text for kind in ("ip", "ipv4", "ipv6") for text in both.values(kind) if "address" in text]
    logical = name.startswith("vlan") or "." in name
    member = _any_domain(both)
    if any(level.value("link", "state") == "down" for level in levels) or (logical and not addresses):
        return None
    if logical:
        vlans = [_vlan_of(name, both) or 0]
    elif access := member.number("access"):
        vlans = [access]
    else:
        untagged = member.number("untagged") or bridge.number("untagged") or 1
        vlans = [*(member.numbers("vlan") or bridge.numbers("vlan")), untagged] if member else []
    mtus = [level.number("link", "mtu") or 0 for level in levels if level.value("link", "mtu")]
    return Port(
        name=name,
        description=", ".join(dict.fromkeys(filter(None, (level.value("description") for level in levels)))),
        bundle=bond,
        logical=logical,
        routed=not member,
        addresses=tuple(re.findall(r"[\da-f.:]+/\d+", " ".join(addresses))),
        vlans=frozenset(vlans),
        mtu_bytes=min(mtus, default=default_mtu) or None,
        mtu_is_default=not mtus,
        bytes_per_second=_speed(both.value("link", "speed")),
        qos=Qos() if logical or qos is None else _qos(qos, both),
    )


def _speed(text: str) -> float | None:
    """Reads ``100G``, or a number of Mbit/s, as bytes per second."""
    match = re.fullmatch(r"(\d+)([GM]?)", text)
    if not match:
        return None
    return int(match[1]) * (125e6 if match[2] == "G" else 125e3)


def _qos(qos: _Tree, port: _Tree) -> Qos:
    def profile(kind: str) -> tuple[_Tree, bool]:
        name = port.value("qos", kind, "profile") or "default-global"
        return qos.under(kind, name), name == "default-global"

    roce = qos.under("roce")
    is_roce = bool(roce) and (roce.value("enable") or roce.value("state")) not in _OFF
    queues = {priority: priority if priority in (3, 6) or not is_roce else 0 for priority in PRIORITIES}
    queues = _remap(queues, qos.under("egress-queue-mapping", "default-global", "switch-priority"), "traffic-class")
    pfc, is_global = profile("pfc")
    is_lossless = is_global and is_roce and not roce.value("mode").startswith("lossy")
    paused = pfc.numbers("switch-priority")
    if is_lossless and not paused:
        paused = [3]
    if pfc.value("tx") in _OFF and pfc.value("rx") in _OFF:
        paused = []
    buffer_bytes = pfc.number("port-buffer")
    pause_bytes = pfc.number("xoff-threshold")
    congestion, is_global = profile("congestion-control")
    default_ecn_queues = []
    if is_global:
        default_ecn_queues = [0, 3] if is_roce else [0]
    mapping, _ = profile("mapping")
    trust = mapping.value("trust") or ("both" if is_roce else "l2")
    by_dscp = _remap({dscp: dscp // 8 for dscp in DSCPS}, mapping.under("dscp"), "switch-priority")
    by_pcp = _remap({pcp: pcp for pcp in PRIORITIES}, mapping.under("pcp"), "switch-priority")
    return Qos(
        pfc_mode="on" if paused else "off",
        pfc={priority: queues.get(priority, 0) for priority in paused},
        ecn=_ecn(congestion.under("traffic-class"), default_ecn_queues),
        by_dscp={dscp: queues.get(to, 0) for dscp, to in by_dscp.items() if trust in ("l3", "both")},
        by_pcp={pcp: queues.get(to, 0) for pcp, to in by_pcp.items() if trust in ("l2", "both")},
        default_queue=queues.get(mapping.number("port-default-sp") or 0, 0),
        headroom_bytes=buffer_bytes - pause_bytes if buffer_bytes and pause_bytes else None,
        cable_meters=pfc.number("cable-length"),
    )


def _remap(defaults: dict[int, int], changes: _Tree, target: str) -> dict[int, int]:
    mapping = dict(defaults)
    for key in defaults:
        changed = changes.at(key).number(target)
        if changed is not None:
            mapping[key] = changed
    return mapping


def _ecn(classes: _Tree, by_default: list[int]) -> dict[int, Ecn]:
    """A traffic class that has any setting marks ECN, unless ECN is turned off for it."""
    found = {}
    for queue in PRIORITIES:
        own = classes.at(queue)
        if (own or queue in by_default) and own.value("ecn") not in _OFF:
            min_bytes = own.number("min-threshold") or _DEFAULT_ECN.min_bytes
            max_bytes = own.number("max-threshold") or _DEFAULT_ECN.max_bytes
            found[queue] = Ecn(min_bytes, max_bytes)
    return found
