"""Cisco NX-OS: `show running-config`, or `show running-config interface` with `show policy-map`.

    policy-map type network-qos LOSSLESS
      class type network-qos c-8q-nq3
        pause pfc-cos 3
        mtu 9216
    system qos
      service-policy type network-qos LOSSLESS

A policy counts only where it is attached. A port has an MTU of 1500 whatever `system jumbomtu` says, except for
a vPC peer link. Traffic that no policy classifies goes to group 0.
"""

import dataclasses
import re

from iostall.audit.switches import ranges, sections
from iostall.audit.switches.model import Ecn, Port, Qos, Switch
from iostall.audit.switches.sections import Lines, number, value

DIALECT = "NX-OS"
_DEFAULT_MTU = 1500
_JUMBO_MTU = 9216
_CLASS = r"class (?:type \S+ )?(\S+).*"
_EXCERPT = re.compile(r"\bsh\w* +run\S* +int|\bsh\w* +policy-map|Type \S+ policy-maps")
_ONLY_QOS = "`show running-config ipqos` tells neither MTUs nor VLANs; save all of `show running-config`"
_MTU_BY_CLASS = re.compile(r"\S+\)[AUN]\d")  # releases for the Nexus 3000 and 5000, such as 6.0(2)U6(1)
_NO_SYSTEM = "`system qos` is not in the files, so no policy is known to apply; save all of `show running-config`"
_ATTACHMENTS = {
    "qos": "service-policy(?: type qos)? input",
    "queuing": "service-policy type queuing output",
    "network-qos": "service-policy type network-qos",
}

Classes = list[tuple[str, Lines]]


def parse(text: str) -> Switch:
    return _Configuration(text).switch()


def is_only_qos(text: str) -> bool:
    """`show running-config ipqos` lists interfaces too, but nothing of them except their QoS."""
    has_more = re.search(r"^ *(switchport|no switchport|no shutdown|ip address)", text, re.M)
    return bool(re.search(r"\bsh\w* +run\S* +ipqos", text)) and not has_more


class _Configuration:
    def __init__(self, text: str) -> None:
        found = sections.parse(text)
        self._sections = found
        self._commands = sections.commands(found)
        self._policies: dict[str, dict[str, Lines]] = {}
        for kind in _ATTACHMENTS:
            type_words = f"(?:type {kind} )"
            if kind == "qos":  # the default type, which may be left out
                type_words += "?"
            self._policies[kind] = sections.named(found, rf"policy-map {type_words}(?:match-first )?(\S+)")
        self._class_maps = sections.named(found, r"class-map (?:type qos )?(?:match-\w+ )?(\S+)")
        self._group_maps = sections.named(found, r"class-map type (?:queuing|network-qos) (?:match-\w+ )?(\S+)")
        self._profiles = sections.named(found, r"port-profile (?:type \S+ )?(\S+)")
        system = sections.named(found, "(system qos)")
        self._system = system.get("system qos", [])
        has_globals = value(self._commands, "hostname|switchname|feature") or any(self._policies.values())
        self._is_whole = bool(system or (has_globals and not _EXCERPT.search(text)))
        self._is_only_qos = is_only_qos(text)
        self._gaps = [_ONLY_QOS] if self._is_only_qos else []
        self._network = self._attached("network-qos", [])
        self._is_pfc_off = value(self._commands, "priority-flow-control override-interface mode") == "off"
        self._jumbo_mtu = number(self._commands, "system jumbomtu") or _JUMBO_MTU

    def switch(self) -> Switch:
        interfaces = sections.interfaces(self._sections, "port-channel", self._with_profiles)
        found = [(sections.port(name, bundle, lines), lines) for name, bundle, lines in interfaces]
        sets_mtus = any(number(lines, "mtu") and not port.routed for port, lines in found)
        ports = [self._complete(port, lines, sets_mtus) for port, lines in found]
        attached = {line.split()[-1] for line in self._commands if line.startswith("service-policy")}
        marking = [name for name, lines in self._policies["queuing"].items() if sections.marking(lines, None)]
        vlans = sections.named(self._sections, r"vlan (\d+)")
        return Switch(
            dialect=DIALECT,
            name=value(self._commands, "hostname|switchname") or "",
            ports=[port for port in ports if port.routed or not port.logical],
            vlan_names=sections.vlan_names(self._sections),
            tunnelled_vlans=frozenset(int(vlan) for vlan, lines in vlans.items() if value(lines, "vn-segment")),
            idle_ecn_policies=tuple(name for name in marking if self._is_whole and name not in attached),
            gaps=tuple(dict.fromkeys(self._gaps)),
        )

    def _with_profiles(self, lines: Lines, depth: int = 4) -> Lines:
        name = value(lines, "inherit port-profile")
        if not name or not depth:
            return lines
        if name not in self._profiles:
            self._gaps.append(f"the port profile {name} is not defined")
            return ["mtu unknown", *lines]
        return self._with_profiles(self._profiles[name], depth - 1) + lines

    def _complete(self, port: Port, lines: Lines, sets_mtus: bool) -> Port:
        is_default = value(lines, "mtu") is None
        speed = port.bytes_per_second
        mtu = self._default_mtu(port, lines, sets_mtus) if is_default else number(lines, "mtu")
        qos = Qos() if port.logical else self._classify(self._queues(self._pauses(lines), lines, speed), lines)
        if self._is_only_qos:
            return dataclasses.replace(port, vlans=frozenset(), qos=qos)
        return dataclasses.replace(port, mtu_bytes=mtu, mtu_is_default=is_default, qos=qos)

    def _default_mtu(self, port: Port, lines: Lines, sets_mtus: bool) -> int | None:
        """``sets_mtus`` says that other switched ports set their own MTU, which only the later models allow."""
        default = self._jumbo_mtu if "vpc peer-link" in lines else _DEFAULT_MTU
        of_class = number(dict(self._network or []).get("class-default", []), "mtu")
        if port.routed or not of_class:
            return default
        if _MTU_BY_CLASS.match(value(self._commands, "version") or ""):
            return of_class
        if sets_mtus or of_class <= default:
            return default
        self._gaps.append("only class-default sets the MTU, which a Nexus 5000 obeys and a Nexus 9000 does not")
        return None

    def _attached(self, kind: str, lines: Lines) -> Classes | None:
        """The classes of the port's policy, or else of the system's."""
        name = (value(lines, _ATTACHMENTS[kind]) or value(self._system, _ATTACHMENTS[kind]) or "").partition(" ")[0]
        if name in self._policies[kind]:
            return list(sections.subsections(self._policies[kind][name], _CLASS))
        if re.fullmatch(r"default-(8q-)?(nq|in|out)-policy", name) or (self._is_whole and not name):
            return []
        self._gaps.append(f"the policy {name} is not defined" if name else _NO_SYSTEM)
        return None

    def _group(self, name: str, lines: Lines) -> int:
        """A class's QoS group. A built-in class's name ends in it, and an undefined class uses its PFC priority."""
        stated = number([*self._group_maps.get(name, []), *lines], "match (?:qos-group|cos)")
        if stated is not None:
            return stated
        hint = re.fullmatch(r"c-.*q(\d)", name) or re.search(r"pfc-cos (\d)", " ".join(lines))
        return int(hint[1]) if hint else 0

    def _pauses(self, lines: Lines) -> Qos:
        mode = "off" if self._is_pfc_off else (value(lines, "priority-flow-control mode") or "auto").split()[0]
        if mode == "off" or self._network is None:
            return Qos(pfc_mode=mode, pfc={} if mode == "off" else None)
        pfc: dict[int, int] = {}
        mtus: list[int] = []
        for name, commands in self._network:
            pause = value(commands, "pause")
            if pause is None:
                continue
            group = self._group(name, commands)
            pfc |= dict.fromkeys(ranges.numbers(pause.partition("pfc-cos")[2]) or [group], group)
            mtus.append(number(commands, "mtu") or _DEFAULT_MTU)
        # Some models size the buffer in an input queuing policy.
        inbound = self._policies["queuing"].get(value(self._system + lines, "service-policy type queuing input") or "")
        stated = [*(inbound or []), *(line for _, commands in self._network for line in commands)]
        sizes = re.findall(r"buffer-size (\d+) pause-threshold (\d+)", "\n".join(stated))
        headroom = min((int(size) - int(threshold) for size, threshold in sizes), default=None)
        return Qos(pfc_mode=mode, pfc=pfc, class_mtu_bytes=min(mtus, default=None), headroom_bytes=headroom)

    def _queues(self, qos: Qos, lines: Lines, speed: float | None) -> Qos:
        classes = self._attached("queuing", lines)
        if classes is None:
            return qos
        # The Nexus 3000 turns ECN on in the network policy.
        ecn = {
            self._group(name, commands): Ecn()
            for name, commands in self._network or []
            if "ecn" in (value(commands, "congestion-control") or "").split()
        }
        limits = {}
        for name, commands in classes:
            if marking := sections.marking(commands, speed):
                ecn[self._group(name, commands)] = marking
            limit = re.fullmatch(r"(\d+) ?([a-z]+)?", value(commands, "queue-limit") or "")
            size = sections.queue_bytes(int(limit[1]), limit[2], speed) if limit else None
            if size:
                limits[self._group(name, commands)] = size
        return dataclasses.replace(qos, ecn=ecn, queue_limit_bytes=limits)

    def _classify(self, qos: Qos, lines: Lines) -> Qos:
        classes = self._attached("qos", lines)
        if classes is None:
            return qos
        groups = {name: number(commands, "set qos-group") or 0 for name, commands in classes}
        default = groups.pop("class-default", 0)
        by_dscp: dict[int, int] = {}
        by_pcp: dict[int, int] = {}
        has_other_rules = False
        for name, group in reversed(groups.items()):  # the first match wins
            matches = sections.class_matches(self._class_maps.get(name))
            by_dscp |= dict.fromkeys(matches.dscps, group)
            by_pcp |= dict.fromkeys(matches.pcps, group)
            has_other_rules |= matches.has_others and group in (qos.pfc or {}).values()
        return dataclasses.replace(
            qos, by_dscp=by_dscp, by_pcp=by_pcp, default_queue=default, has_other_rules=has_other_rules, classes=groups
        )
