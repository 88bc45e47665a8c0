"""Arista EOS: `show running-config`.

    qos profile LOSSLESS
       priority-flow-control on
       priority-flow-control priority 3 no-drop
       tx-queue 3
          random-detect ecn minimum-threshold 150 kbytes maximum-threshold 1500 kbytes
    interface Ethernet1
       service-profile LOSSLESS

A switched port passes 9214 bytes and trusts CoS. A routed one passes 1500 and trusts DSCP. The default maps
swap the two lowest classes, so unmarked traffic is in class 1.
"""

import dataclasses
import re

from iostall.audit.switches import ranges, sections
from iostall.audit.switches.model import DSCPS, PRIORITIES, Port, Qos, Switch
from iostall.audit.switches.sections import Lines, number, value

DIALECT = "EOS"
_ROUTED_MTU = 1500
_SWITCHED_MTU = 9214
_DEFAULT_CLASSES = (1, 0, 2, 3, 4, 5, 6, 7)
_QUEUE = r"((?:[um]c-)?tx-queue \d+)"


def parse(text: str) -> Switch:
    return _Configuration(text).switch()


class _Configuration:
    def __init__(self, text: str) -> None:
        found = sections.parse(text)
        self._sections = found
        self._commands = sections.commands(found)
        self._profiles = sections.named(found, r"qos profile (\S+)")
        self._port_profiles = sections.named(found, r"interface profile (\S+)")
        self._policies = sections.named(found, r"policy-map (?:type (?:qos|quality-of-service) )?(\S+)")
        self._class_maps = sections.named(found, r"class-map (?:type \S+ )?(?:match-\w+ )?(\S+)")
        self._defaults = sections.named(found, "interface (defaults)").get("defaults", [])
        self._queues = self._map("traffic-class", "(?:uc-)?tx-queue", {n: n for n in PRIORITIES})
        self._by_cos = self._map("cos", "traffic-class", dict(enumerate(_DEFAULT_CLASSES)))
        self._by_dscp = self._map("dscp", "traffic-class", {dscp: _DEFAULT_CLASSES[dscp // 8] for dscp in DSCPS})
        self._trunk_groups: dict[int, set[str]] = {}  # by VLAN
        for listed, lines in sections.named(found, r"vlan ([\d, -]+)").items():
            for vlan in ranges.numbers(listed):
                self._trunk_groups[vlan] = {line.split()[-1] for line in lines if line.startswith("trunk group")}
        self._marks_globally = value(self._commands, "qos random-detect ecn global-buffer") is not None
        self._is_pfc_off = value(self._commands, "priority-flow-control all off") is not None
        self._gaps: list[str] = []

    def switch(self) -> Switch:
        ports = [self._port(*found) for found in sections.interfaces(self._sections, "Port-Channel", self._expand)]
        attached = {line.split()[-1] for line in self._commands if "service-profile " in line}
        marking = [name for name, lines in self._profiles.items() if sections.marking(lines, None)]
        tunnelled = re.findall(r"^vxlan vlan (?:add )?(\S+) vni", "\n".join(self._commands), re.M)
        return Switch(
            dialect=DIALECT,
            name=value(self._commands, "hostname") or "",
            ports=[port for port in ports if port.routed or not port.logical],
            vlan_names=sections.vlan_names(self._sections),
            tunnelled_vlans=frozenset(vlan for listed in tunnelled for vlan in ranges.numbers(listed)),
            idle_ecn_policies=tuple(name for name in marking if name not in attached),
            gaps=tuple(dict.fromkeys(self._gaps)),
        )

    def _map(self, source: str, target: str, defaults: dict[int, int]) -> dict[int, int]:
        for listed, to in re.findall(rf"^qos map {source} (.+) to {target} (\d+)", "\n".join(self._commands), re.M):
            defaults |= dict.fromkeys(ranges.dscps(listed), int(to))
        return defaults

    def _expand(self, lines: Lines) -> Lines:
        if name := value(lines, "profile"):
            lines = [line.removeprefix("command ") for line in self._port_profiles.get(name, [])] + lines
        return self._profiles.get(value(lines, "service-profile") or "", []) + lines

    def _port(self, name: str, bundle: str | None, lines: Lines) -> Port:
        port = sections.port(name, bundle, lines)
        # Some chips apply `mtu` to routed packets alone. It is still the limit that the port is meant to have.
        commands = ("mtu", "l2 mtu", "l2 mru")
        stated = [number(lines, command) or 0 for command in commands if value(lines, command) is not None]
        default = (number(self._defaults, "mtu") or _ROUTED_MTU) if port.routed else _SWITCHED_MTU
        return dataclasses.replace(
            port,
            vlans=self._vlans(port.vlans, lines),
            mtu_bytes=min(stated, default=default) or None,
            mtu_is_default=not stated,
            qos=Qos() if port.logical else self._qos(lines, port.routed, port.bytes_per_second),
        )

    def _vlans(self, vlans: frozenset[int], lines: Lines) -> frozenset[int]:
        """A VLAN in a trunk group crosses only the trunks of that group."""
        if value(lines, "switchport mode") != "trunk":
            return vlans
        joined = {line.split()[-1] for line in lines if line.startswith("switchport trunk group")}
        return vlans - {vlan for vlan, groups in self._trunk_groups.items() if groups and not groups & joined}

    def _qos(self, lines: Lines, routed: bool, speed: float | None) -> Qos:
        for command, defined in (("service-profile", self._profiles), ("profile", self._port_profiles)):
            name = value(lines, command)
            if name and name not in defined:
                self._gaps.append(f"the profile {name} is not defined")
                return Qos()
        is_on = not self._is_pfc_off and value(lines, "priority-flow-control(?: mode)? on") is not None
        paused = [priority for priority in PRIORITIES if is_on and _action(lines, priority) == "no-drop"]
        queues: dict[int, Lines] = {}
        for queue, commands in sections.subsections(lines, _QUEUE):
            if not queue.startswith("mc-"):
                queues.setdefault(int(queue.split()[1]), []).extend(commands)
        ecn = {}
        for index, commands in queues.items():
            if marking := sections.marking(commands, speed):
                ecn[index] = marking
        trust = _trust(lines, routed)
        qos = Qos(
            pfc_mode="on" if is_on else "off",
            pfc={priority: self._queue(self._by_cos[priority]) for priority in paused},
            ecn=ecn,
            by_dscp={dscp: self._queue(to) for dscp, to in self._by_dscp.items() if trust == "dscp"},
            by_pcp={pcp: self._queue(to) for pcp, to in self._by_cos.items() if trust == "cos"},
            default_queue=self._queue(self._by_cos.get(number(lines, "qos cos") or 0, 1)),
        )
        if self._marks_globally and not set((qos.pfc or {}).values()) <= set(qos.ecn or {}):
            self._gaps.append("ECN is set for the shared buffer, and what that marks depends on the chip")
            qos = dataclasses.replace(qos, ecn=None)
        return self._with_policy(qos, value(lines, "service-policy(?: type qos)? input"))

    def _queue(self, traffic_class: int) -> int:
        return self._queues.get(traffic_class, traffic_class)

    def _with_policy(self, qos: Qos, policy: str | None) -> Qos:
        if not policy:
            return qos
        by_dscp = dict(qos.by_dscp or {})
        by_pcp = dict(qos.by_pcp or {})
        classes = {}
        has_other_rules = policy not in self._policies
        for name, commands in reversed(list(sections.subsections(self._policies.get(policy, []), r"class (\S+)"))):
            traffic_class = number(commands, "set traffic-class")
            if traffic_class is not None:
                queue = self._queue(traffic_class)
                classes[name] = queue
                matches = sections.class_matches(self._class_maps.get(name))
                by_dscp |= dict.fromkeys(matches.dscps, queue)
                by_pcp |= dict.fromkeys(matches.pcps, queue)
                has_other_rules |= matches.has_others and queue in (qos.pfc or {}).values()
        return dataclasses.replace(
            qos, by_dscp=by_dscp, by_pcp=by_pcp, classes=classes, has_other_rules=has_other_rules
        )


def _trust(lines: Lines, routed: bool) -> str:
    """The mark by which a port classifies packets."""
    if stated := value(lines, "qos trust"):
        return stated
    if "no qos trust" in lines:
        return "none"
    return "dscp" if routed else "cos"


def _action(lines: Lines, priority: int) -> str | None:
    return value(lines, f"priority-flow-control priority {priority}")
