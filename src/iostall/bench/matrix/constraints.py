"""Names what holds a failing phase back, and the remedy that fits it. Utilisation explains, and never judges."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from iostall.analysis.arrays import ratio
from iostall.bench.matrix.phases import PHASES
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
_CLASSES = "A separate traffic class would protect the collectives, but not the loader's tail."
_AGAIN = " Then run the matrix again; it also shows which interface carried which traffic."

REMEDIES = {
    "link.saturated": (
        "Add capacity (a faster link, or another rail for storage), or overlap less{pacing}. VLANs and QoS add no "
        "bandwidth. "
    )
    + _CLASSES,
    "link.hot": (
        "Bind the storage client or the collectives to the idle interface (the mount's address or LNet settings, "
        "NCCL_IB_HCA, NCCL_SOCKET_IFNAME), or spread them over both."
    ),
    "pcie.hot": (
        "Bind the storage client or the collectives to a NIC below another PCIe root port, or move the card to a "
        "wider slot or the traffic to another rail."
    ),
    "host.cpu": (
        "This is CPU contention on the host, and no network or storage change will mend it. Give the ranks more "
        "cores, pin storage clients and interrupts away from them, or run fewer clients."
    ),
    "path.loss": (
        "Stagger the writers or limit their rate{pacing}, and ask the provider about buffers and ECN where the "
        "writes converge (`iostall handoff`)."
    ),
    "path.tail": (
        "No host link is full, so the queue is in the fabric or the storage. Pace the storage traffic{pacing}, or "
        "ask the provider for QoS (`iostall handoff`). "
    )
    + _CLASSES,
    "path.unknown": (
        "The links' use could not be measured, so a full one is not ruled out. `iostall probe` under the launcher "
        "measures what they carry. Add capacity if one is full, and else pace the storage traffic{pacing}."
    ),
    "uplink.saturated": (
        "The nodes share a narrower link, or the storage takes no more. Add capacity there, or let fewer nodes write "
        "at once{pacing}. VLANs and QoS add no bandwidth. `iostall handoff` packs the evidence."
    ),
    "storage.limit": (
        "No full host link was seen. `iostall probe` tells too little concurrency from slow storage and from the "
        "network; "
        "`iostall handoff` packs the evidence for the provider."
    ),
    "pace.too_slow": (
        "The policy's rate cannot move this checkpoint in time. Tune again, save less or less often, or add capacity."
    ),
    "training.itself": (
        "The limit is broken with no storage load at all. `iostall run` on the job, or `iostall probe` under the "
        "launcher, says why."
    ),
}


@dataclass(frozen=True)
class _Finding:
    code: str
    evidence: str
    links: tuple[str, ...] = ()


def interfaces_by_traffic(phases: dict[str, Phase]) -> dict[str, list[str]]:
    found = {}
    for kind, name in {"collectives": "A", "reads": "B", "writes": "C"}.items():
        if (phase := phases[name]).hosts and (kind == "collectives" or getattr(phase, kind)):
            found[kind] = sorted({carrier for host in phase.hosts for carrier in _carriers(kind, phase, host)})
    return found


def find_constraints(
    phases: dict[str, Phase], ramp: list[RampGroup], topologies: list[dict[str, Any]]
) -> list[Constraint]:
    """``topologies`` has one entry for each node."""
    findings = [
        (name, found)
        for name, phase in phases.items()
        if phase.verdict == FAIL
        for found in _of_phase(name, phases, topologies)
    ]
    findings += [("ramp", found) for group in ramp if group.verdict == FAIL for found in _of_group(group, ramp)]
    merged: dict[str, Constraint] = {}
    for name, found in findings:
        before = merged.get(found.code) or Constraint(found.code, [], [], [], "")
        names = [*before.phases, name]
        writes = any(one == "ramp" or PHASES[one].writes for one in names)
        merged[found.code] = replace(
            before,
            phases=names,
            links=list(dict.fromkeys([*before.links, *found.links])),
            evidence=[*before.evidence, f"{name}: {found.evidence}"],
            remedy=REMEDIES[found.code].format(pacing=": `iostall matrix --tune` finds the rate that is safe" * writes)
            + _AGAIN,
        )
    return list(merged.values())


def _carriers(kind: str, phase: Phase, host: HostFigures) -> list[str]:
    """Collectives send as much as they receive. Storage that needs no link is a disk."""
    rates = {
        link.name: {"reads": link.rx_bytes_per_second, "writes": link.tx_bytes_per_second}.get(
            kind, min(link.rx_bytes_per_second, link.tx_bytes_per_second)
        )
        for link in host.links
    }
    least = float(CARRIER_BYTES_PER_SECOND)
    if kind != "collectives":
        least = _STORAGE_RAIL_FRACTION * getattr(phase, kind).bytes_per_second / len(phase.hosts)
        rates = rates if max(rates.values(), default=0) >= least else host.disk_bytes_per_second
    return [name for name, rate in rates.items() if rate >= max(least, CARRIER_FRACTION * max(rates.values()))]


def _of_phase(name: str, phases: dict[str, Phase], topologies: list[dict[str, Any]]) -> Iterator[_Finding]:
    phase, traffic = phases[name], PHASES[name]
    broken = {check.name for check in phase.checks if check.verdict == FAIL}
    if not traffic.has_storage:
        yield _Finding("training.itself", f"{', '.join(sorted(broken))} failed in the baseline")
        return
    paced = phase.checkpoint and phase.checkpoint.paced_bytes_per_second
    if (
        broken == {"recovery_objective"}
        and paced
        and phase.writes
        and phase.writes.bytes_per_second > _AT_PACE_FRACTION * paced
    ):
        yield _Finding("pace.too_slow", f"the writes ran at their limit of {format_rate(paced)}")
        return
    on_training = bool(broken & _ON_TRAINING)
    main = (
        _full_link(name, phases, topologies, on_training)
        or _full_pcie(phase, topologies)
        or _short_of_cpu(phase, phases["A"])
    )
    loss = (
        _loss(phase.hosts, [host for other, one in phases.items() if not PHASES[other].writes for host in one.hosts])
        if traffic.writes
        else None
    )
    if not main and not loss:
        busiest = max((_use(link) for host in phase.hosts for link in host.links), default=0)
        evidence = (
            f"the busiest host link was {format_share(busiest)} full"
            if busiest
            else "no link of known speed was in use"
        )
        is_tail = on_training or any(one.endswith(("p99", "increase", "over_1s", "retries")) for one in broken)
        main = _Finding(
            "path.unknown" if is_tail and not busiest else "path.tail" if is_tail else "storage.limit", evidence
        )
    yield from filter(None, [main, loss])


def _full_link(
    name: str, phases: dict[str, Phase], topologies: list[dict[str, Any]], on_training: bool
) -> _Finding | None:
    """A mean hides it: collectives come in bursts, so what counts is what is asked of a link while one runs."""
    phase, baseline = phases[name], phases["A"]
    training = baseline.training if PHASES[name].training else None
    duty = (
        sum(call.calls * call.p50_seconds for call in training.collectives) / training.steps / training.step_p50_seconds
        if training
        else 0
    )
    slowed = training.step_p50_seconds / phase.training.step_p50_seconds if training and phase.training else 1
    found: list[tuple[float, str, _Finding]] = []
    for node, host in enumerate(phase.hosts):
        quiet = baseline.hosts[node] if training and node < len(baseline.hosts) else None
        collective_links = (
            {link.name: link for link in quiet.links if link.name in _carriers("collectives", baseline, quiet)}
            if quiet
            else {}
        )
        for link in host.links:
            capacity, before = link.capacity_bytes_per_second, collective_links.get(link.name)
            if not capacity or (on_training and not before):
                continue
            for way in ("tx", "rx"):
                collectives = getattr(before, f"{way}_bytes_per_second") if before else 0.0
                storage = getattr(link, f"{way}_bytes_per_second") - collectives * slowed
                burst = min(capacity, ratio(collectives, duty) or collectives)
                if storage > 0.03 * capacity and (use := (storage + burst) / capacity) >= FULL_LINK_DEMAND_FRACTION:
                    evidence = (
                        f"{link.name} on {host.host} {'sent' if way == 'tx' else 'received'} {format_rate(storage)} "
                        "of storage traffic"
                    )
                    evidence += f", and the collectives want {format_rate(burst)} of it while they run" * bool(before)
                    evidence += f"; it carries {format_rate(capacity)}"
                    spare = _spare_link(link, host, topologies[node], set(collective_links))
                    evidence += f", and {spare} stood idle" * bool(spare)
                    found.append(
                        (use, f"{host.host}:{link.name}", _Finding("link.hot" if spare else "link.saturated", evidence))
                    )
    found.sort(key=lambda one: -one[0])
    return replace(found[0][2], links=tuple(dict.fromkeys(link for _, link, _ in found))) if found else None


def _spare_link(
    full: LinkFigures, host: HostFigures, topology: dict[str, Any], collective_links: set[str]
) -> str | None:
    """One as fast, which a management port is not."""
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
            f"{worst.host} sent {format_share(losses(worst))} of its TCP segments again, and only while it wrote",
        )
    for field, noun in (("pause_frames", "pause frame"), ("drops", "drop"), ("retransmits", "retransmission")):
        counts, others = ([getattr(host, field) or 0 for host in group] for group in (hosts, without_writes))
        if max(counts, default=0) > 100 * (1 + max(others, default=0)) and (
            field != "retransmits" or not losses(worst or hosts[0])
        ):
            return _Finding(
                "path.loss",
                f"{hosts[counts.index(max(counts))].host} counted {plural(max(counts), noun)}, and only while it wrote",
            )
    return None


def _of_group(group: RampGroup, ramp: list[RampGroup]) -> Iterator[_Finding]:
    use, link = max(
        ((_use(link), f"{host.host}:{link.name}") for host in group.hosts for link in host.links), default=(0, "")
    )
    evidence = f"{plural(group.nodes, 'node')} wrote {format_rate(group.bytes_per_second)} together"
    if group is not ramp[0]:
        before = ramp[-2]
        evidence += f", and {plural(before.nodes, 'node')} {format_rate(before.bytes_per_second)}"
    evidence += f"; the busiest host link was {format_share(use)} full" * bool(use)
    if use >= FULL_LINK_FRACTION:
        yield _Finding("link.saturated", evidence, (link,))
    else:
        shared = any(check.name == "node_throughput_share" and check.verdict == FAIL for check in group.checks)
        yield _Finding("uplink.saturated" if shared else "storage.limit", evidence)
    yield from filter(None, [_loss(group.hosts, ramp[0].hosts if group is not ramp[0] else [])])


def _use(link: LinkFigures) -> float:
    return ratio(max(link.rx_bytes_per_second, link.tx_bytes_per_second), link.capacity_bytes_per_second or 0)
