"""Runs every check over the facts."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from iostall.audit import baseline, settings
from iostall.audit.checks import (
    buffers,
    congestion,
    devices,
    file_systems,
    mtu,
    node,
    peers,
    placement,
    priorities,
    sharing,
)
from iostall.audit.facts import Host
from iostall.audit.path import Site, find_path
from iostall.audit.result import NOTE, SEVERITIES, Audit, Finding, Looked, Missing, Outcome
from iostall.audit.saved import Saved
from iostall.audit.switches.reading import read_switches
from iostall.units import format_moment

T = TypeVar("T", Finding, Missing)
Check = Callable[[Site], Iterator[Outcome]]

_OF_EITHER: dict[str, Check] = {
    "mtu": mtu.check,
    "pfc_ecn": congestion.check,
    "priority_map": priorities.check,
    "link_speed": devices.check_speeds,
}
_OF_SWITCHES: dict[str, Check] = {
    "ecn_threshold": buffers.check_thresholds,
    "headroom": buffers.check_headroom,
    "shared_vlan": sharing.check_vlans,
    "shared_class": sharing.check_classes,
}
_OF_HOSTS: dict[str, Check] = {
    "shared_nic": sharing.check_nics,
    "pcie": devices.check_pcie,
    "numa": placement.check_numa,
    "block_queue": node.check_disks,
    "offloads": devices.check_offloads,
    "irq": placement.check_interrupts,
    "mount": file_systems.check_answers,
    "nfs": file_systems.check_nfs,
    "lustre": file_systems.check_lustre,
    "shm": node.check_shm,
    "gds": node.check_gds,
    "peers": peers.check,
}
CHECKS = _OF_EITHER | _OF_SWITCHES | _OF_HOSTS
_INPUT = "switch_file"


@dataclass(frozen=True, kw_only=True)
class Inputs:
    hosts: list[Host] = field(default_factory=list)
    switch_texts: dict[str, str] = field(default_factory=dict)  # by file
    vlans: list[int] = field(default_factory=list)
    buffer_bytes: int | None = None
    baseline: tuple[str, Saved] | None = None  # with its file


def run_audit(inputs: Inputs) -> Audit:
    hosts = _told_apart(inputs.hosts)
    switches, unread = read_switches(inputs.switch_texts)
    paths = [find_path(switch, hosts, inputs.vlans, inputs.buffer_bytes) for switch in switches]
    unread |= {
        path.switch.name: "the files show no interface that is in use" for path in paths if not path.switch.ports
    }
    site = Site(hosts, [path for path in paths if path.switch.ports])
    outcomes: list[Outcome] = [Missing(_INPUT, [name], reason) for name, reason in unread.items()]
    for path in site.paths:
        guess = ["nothing says which ports carry storage, so all were taken; --vlan says it"] * (not path.ports)
        outcomes += [Missing(_INPUT, [path.switch.name], reason) for reason in (*path.switch.gaps, *guess)]
    for name, check in CHECKS.items():
        outcomes += _outcomes(name, check, site)
    findings = _merged([outcome for outcome in outcomes if isinstance(outcome, Finding)])
    missing = _merged([outcome for outcome in outcomes if isinstance(outcome, Missing)])
    looked = [name for name in CHECKS if Looked(name) in outcomes]
    doubted = {one.check for one in findings} | {one.check for one in missing}
    if unread:  # it may hold a fault for any check of the switches
        doubted |= {*_OF_EITHER, *_OF_SWITCHES}
    facts = Saved(hosts=hosts, switches=[settings.describe_switch(path) for path in paths])
    fails = any(finding.severity != NOTE for finding in findings)
    passed = [name for name in looked if name not in doubted]
    is_complete = (passed or findings) and not unread and not any("probed_mtu_bytes" in host.reasons for host in hosts)
    return Audit(
        time=format_moment(time.time()),
        verdict="fail" if fails else "pass" if is_complete else "inconclusive",
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        missing=missing,
        passed=passed,
        baseline=baseline.compare(*inputs.baseline, facts) if inputs.baseline else None,
        hosts=hosts,
        switches=facts.switches,
    )


def _outcomes(name: str, check: Check, site: Site) -> list[Outcome]:
    if name in _OF_HOSTS and not site.hosts:
        return [Missing(name, [], "no host was read; add --path on one, or saved audits")]
    if name in _OF_SWITCHES and not site.paths:
        return [Missing(name, [], "no switch was read; add --switch with a saved configuration")]
    return list(check(site)) or [Missing(name, [], "it applies to nothing that was read")]


def _told_apart(hosts: list[Host]) -> list[Host]:
    """Containers often have one name. The same audit given twice counts once."""
    found: dict[str, Host] = {}
    for index, host in enumerate(hosts):
        if found.get(host.name) != host:
            name = f"{host.name} ({index + 1})" if host.name in found else host.name
            found[name] = dataclasses.replace(host, name=name)
    return list(found.values())


def _merged(outcomes: list[T]) -> list[T]:
    """What is the same on many hosts is said once."""
    places: dict[str, tuple[T, dict[str, None]]] = {}
    for outcome in outcomes:
        _, where = places.setdefault(repr(dataclasses.replace(outcome, where=[])), (outcome, {}))
        where |= dict.fromkeys(outcome.where)
    return [dataclasses.replace(outcome, where=list(where)) for outcome, where in places.values()]
