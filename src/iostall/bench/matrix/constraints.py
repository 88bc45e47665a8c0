"""Names the constraint behind each failing phase. Utilisation only explains a failure; it never causes one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from iostall.analysis.arrays import ratio
from iostall.bench.matrix.phases import PHASES
from iostall.bench.matrix.remedies import remedy_for
from iostall.bench.matrix.result import FAIL, Constraint, HostFigures, LinkFigures, Phase, RampGroup
from iostall.signals.thresholds import (
    CARRIER_BYTES_PER_SECOND,
    CARRIER_FRACTION,
    FULL_CPU_FRACTION,
    FULL_LINK_DEMAND_FRACTION,
    FULL_LINK_FRACTION,
    LOSSY_FRACTION,
)
from iostall.units import format_duration, format_rate, format_share, plural

_IDLE_LINK_FRACTION = 0.3  # of a link's capacity
_AT_PACE_FRACTION = 0.85  # of the policy's rate limit
_FULL_PCIE_FRACTION = 0.7  # of a root port's raw rate; PCIe's own framing takes most of the rest
_STORAGE_RAIL_FRACTION = 0.2  # of a node's storage traffic, which may be spread over several rails
_ON_TRAINING = {"training_degradation", "step_p95_increase", "all_reduce_factor", "gpu_idle"}


@dataclass(frozen=True)
class _Finding:
    code: str
    evidence: str
    links: tuple[str, ...] = ()


def interfaces_by_traffic(phases: dict[str, Phase]) -> dict[str, list[str]]:
    found = {}
    for kind, name in {"collectives": "A", "reads": "B", "writes": "C"}.items():
        phase = phases[name]
        if phase.hosts and (kind == "collectives" or getattr(phase, kind)):
            found[kind] = sorted({carrier for host in phase.hosts for carrier in _carriers(kind, phase, host)})
    return found


def find_constraints(
    phases: dict[str, Phase], ramp: list[RampGroup], topologies: list[dict[str, Any]]
) -> list[Constraint]:
    """``topologies`` has one entry for each node."""
    findings = []
    for name, phase in phases.items():
        if phase.verdict == FAIL:
            findings += [(name, found) for found in _of_phase(name, phases, topologies)]
    for group in ramp:
        if group.verdict == FAIL:
            findings += [("ramp", found) for found in _of_group(group, ramp)]
    merged: dict[str, Constraint] = {}
    for name, found in findings:
        before = merged.get(found.code) or Constraint(found.code, [], [], [], "")
        names = [*before.phases, name]
        has_writes = any(failed == "ramp" or PHASES[failed].writes for failed in names)
        merged[found.code] = replace(
            before,
            phases=names,
            links=list(dict.fromkeys([*before.links, *found.links])),
            evidence=[*before.evidence, f"{name}: {found.evidence}"],
            remedy=remedy_for(found.code, has_writes=has_writes),
        )
    return list(merged.values())


def _carriers(kind: str, phase: Phase, host: HostFigures) -> list[str]:
    """The links that carried one kind of traffic on a host. For storage that used no link, its disks."""
    rates = {link.name: _rate_of(kind, link) for link in host.links}
    least = float(CARRIER_BYTES_PER_SECOND)
    if kind != "collectives":
        least = _STORAGE_RAIL_FRACTION * getattr(phase, kind).bytes_per_second / len(phase.hosts)
        if max(rates.values(), default=0) < least:
            rates = host.disk_bytes_per_second
    least = max(least, CARRIER_FRACTION * max(rates.values(), default=0))
    return [name for name, rate in rates.items() if rate >= least]


def _rate_of(kind: str, link: LinkFigures) -> float:
    if kind == "reads":
        return link.rx_bytes_per_second
    if kind == "writes":
        return link.tx_bytes_per_second
    return min(link.rx_bytes_per_second, link.tx_bytes_per_second)  # collectives send as much as they receive


def _of_phase(name: str, phases: dict[str, Phase], topologies: list[dict[str, Any]]) -> Iterator[_Finding]:
    phase = phases[name]
    traffic = PHASES[name]
    broken = {check.name for check in phase.checks if check.verdict == FAIL}
    if not traffic.has_storage:
        yield _Finding("training.itself", f"{', '.join(sorted(broken))} failed in the baseline")
        return
    paced = phase.checkpoint.paced_bytes_per_second if phase.checkpoint else None
    written = phase.writes.bytes_per_second if phase.writes else 0
    if broken == {"recovery_objective"} and paced and written > _AT_PACE_FRACTION * paced:
        yield _Finding("pace.too_slow", f"the writes ran at their limit of {format_rate(paced)}")
        return
    on_training = bool(broken & _ON_TRAINING)
    main = (
        _full_link(name, phases, topologies, on_training)
        or _full_pcie(phase, topologies)
        or _short_of_cpu(phase, phases["A"])
    )
    loss = None
    if traffic.writes:
        without_writes = [phases[other] for other in phases if not PHASES[other].writes]
        loss = _loss(phase.hosts, [host for other in without_writes for host in other.hosts])
    if not main and not loss:
        main = _beyond_the_hosts(phase, broken, on_training)
    yield from filter(None, [main, loss])


def _beyond_the_hosts(phase: Phase, broken: set[str], on_training: bool) -> _Finding:
    """The finding for a phase in which no host showed a limit."""
    busiest = max((_use(link) for host in phase.hosts for link in host.links), default=0)
    evidence = "no link of known speed was in use"
    if busiest:
        evidence = f"the busiest host link was {format_share(busiest)} full"
    is_tail = on_training or any(check.endswith(("p99", "increase", "over_1s", "retries")) for check in broken)
    if not is_tail:
        return _Finding("storage.limit", evidence)
    return _Finding("path.tail" if busiest else "path.unknown", evidence)


def _full_link(
    name: str, phases: dict[str, Phase], topologies: list[dict[str, Any]], on_training: bool
) -> _Finding | None:
    """Collectives come in bursts, which a mean rate hides. So the demand on a link during a collective is judged."""
    phase = phases[name]
    baseline = phases["A"]
    training = baseline.training if PHASES[name].training else None
    duty = 0.0  # the share of a step that collectives take
    if training:
        collective_seconds = sum(call.calls * call.p50_seconds for call in training.collectives)
        duty = collective_seconds / training.steps / training.step_p50_seconds
    slowed = training.step_p50_seconds / phase.training.step_p50_seconds if training and phase.training else 1
    found: list[tuple[float, str, _Finding]] = []
    for node, host in enumerate(phase.hosts):
        collective_links = _collective_links(baseline, node) if training else {}
        for link in host.links:
            capacity = link.capacity_bytes_per_second
            before = collective_links.get(link.name)
            if not capacity or (on_training and not before):
                continue
            for direction, verb in (("tx", "sent"), ("rx", "received")):
                collectives = getattr(before, f"{direction}_bytes_per_second") if before else 0.0
                storage = getattr(link, f"{direction}_bytes_per_second") - collectives * slowed
                burst = min(capacity, ratio(collectives, duty) or collectives)
                demand = (storage + burst) / capacity
                if storage <= 0.03 * capacity or demand < FULL_LINK_DEMAND_FRACTION:
                    continue
                evidence = f"{link.name} on {host.host} {verb} {format_rate(storage)} of storage traffic"
                if before:
                    evidence += f", and the collectives need {format_rate(burst)} of the link while they run"
                evidence += f"; its capacity is {format_rate(capacity)}"
                spare = _spare_link(link, host, topologies[node], set(collective_links))
                if spare:
                    evidence += f", and {spare} stood idle"
                code = "link.hot" if spare else "link.saturated"
                found.append((demand, f"{host.host}:{link.name}", _Finding(code, evidence)))
    if not found:
        return None
    found.sort(key=lambda entry: -entry[0])
    return replace(found[0][2], links=tuple(dict.fromkeys(link for _, link, _ in found)))


def _collective_links(baseline: Phase, node: int) -> dict[str, LinkFigures]:
    if node >= len(baseline.hosts):
        return {}
    host = baseline.hosts[node]
    carriers = _carriers("collectives", baseline, host)
    return {link.name: link for link in host.links if link.name in carriers}


def _spare_link(
    full: LinkFigures, host: HostFigures, topology: dict[str, Any], collective_links: set[str]
) -> str | None:
    """Find an idle link that is as fast as the full one. That rules out a management port."""
    busy = {link.name for link in host.links if _use(link) > _IDLE_LINK_FRACTION} | collective_links | {full.name}
    for link in topology["links"]:
        name = link.get("interface") or link["name"]
        if name not in busy and (link["bytes_per_second"] or 0) >= (full.capacity_bytes_per_second or 0):
            return str(name)
    return None


def _full_pcie(phase: Phase, topologies: list[dict[str, Any]]) -> _Finding | None:
    for host, topology in zip(phase.hosts, topologies, strict=False):
        cards = {
            link.get("interface") or link["name"]: link
            for link in topology["links"]
            if link.get("pcie_bytes_per_second")
        }
        for port in {card["pcie_root_port"] for card in cards.values()} - {None}:
            links = [link for link in host.links if link.name in cards and cards[link.name]["pcie_root_port"] == port]
            capacity = max((cards[link.name]["pcie_bytes_per_second"] for link in links), default=0)
            load = max(sum(link.rx_bytes_per_second for link in links), sum(link.tx_bytes_per_second for link in links))
            if load > _FULL_PCIE_FRACTION * capacity:
                evidence = (
                    f"{' and '.join(link.name for link in links)} on {host.host} moved {format_rate(load)} through "
                    f"the PCIe root port {port}, of {format_rate(capacity)}"
                )
                return _Finding("pcie.hot", evidence, tuple(f"{host.host}:{link.name}" for link in links))
    return None


def _short_of_cpu(phase: Phase, baseline: Phase) -> _Finding | None:
    host = max(phase.hosts, key=lambda host: host.cpu_busy_fraction or 0, default=None)
    busy = f"{host.host}'s CPUs were {format_share(host.cpu_busy_fraction or 0)} busy" if host else ""
    if phase.training and baseline.training:
        queued = phase.training.run_queue_seconds_per_step - baseline.training.run_queue_seconds_per_step
        slower = phase.training.step_p50_seconds - baseline.training.step_p50_seconds
        if queued > max(slower / 2, 0.01 * phase.training.step_p50_seconds):
            return _Finding(
                "host.cpu",
                f"the training's threads waited {format_duration(queued)} a step longer for a CPU, and {busy}",
            )
    return _Finding("host.cpu", busy) if host and (host.cpu_busy_fraction or 0) > FULL_CPU_FRACTION else None


def _loss(hosts: list[HostFigures], without_writes: list[HostFigures]) -> _Finding | None:
    def losses(host: HostFigures) -> float:
        return host.retransmit_fraction or 0.0

    worst = max(hosts, key=losses, default=None)
    if worst and losses(worst) > max(LOSSY_FRACTION, 5 * max(map(losses, without_writes), default=0)):
        return _Finding(
            "path.loss",
            f"{worst.host} retransmitted {format_share(losses(worst))} of its TCP segments, and only while it wrote",
        )
    for field, noun in (("pause_frames", "pause frame"), ("drops", "drop"), ("retransmits", "retransmission")):
        counts = [getattr(host, field) or 0 for host in hosts]
        usual = max((getattr(host, field) or 0 for host in without_writes), default=0)
        most = max(counts, default=0)
        if most <= 100 * (1 + usual):
            continue
        if field == "retransmits" and worst and losses(worst):  # TCP's share was judged above
            continue
        name = hosts[counts.index(most)].host
        return _Finding("path.loss", f"{name} counted {plural(most, noun)}, and only while it wrote")
    return None


def _of_group(group: RampGroup, ramp: list[RampGroup]) -> Iterator[_Finding]:
    use, link = max(
        ((_use(link), f"{host.host}:{link.name}") for host in group.hosts for link in host.links), default=(0, "")
    )
    evidence = f"{plural(group.nodes, 'node')} wrote {format_rate(group.bytes_per_second)} together"
    if group is not ramp[0]:
        before = ramp[-2]
        evidence += f", and {plural(before.nodes, 'node')} {format_rate(before.bytes_per_second)}"
    if use:
        evidence += f"; the busiest host link was {format_share(use)} full"
    if use >= FULL_LINK_FRACTION:
        yield _Finding("link.saturated", evidence, (link,))
    else:
        shared = any(check.name == "node_throughput_share" and check.verdict == FAIL for check in group.checks)
        yield _Finding("uplink.saturated" if shared else "storage.limit", evidence)
    single_node = ramp[0].hosts if group is not ramp[0] else []
    if loss := _loss(group.hosts, single_node):
        yield loss


def _use(link: LinkFigures) -> float:
    return ratio(max(link.rx_bytes_per_second, link.tx_bytes_per_second), link.capacity_bytes_per_second or 0)
