"""policy.toml, format 1: the storage traffic that a cluster was measured to carry beside its training."""

import dataclasses
import datetime
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iostall.errors import IostallError
from iostall.formats import settings
from iostall.formats.addresses import redact_mount_source
from iostall.formats.settings import DATE, DURATION, FLAG, RATE, SHARE, SIZE, TEXT, count, list_of, setting
from iostall.units import format_rate

FORMAT = "iostall-policy"
VERSION = 1
_SIZE_TOLERANCE = 1.25


@dataclass(frozen=True, kw_only=True)
class Overlaps:
    """What may run beside collectives: once measured, what passed the gate. Writes keep to the limits below."""

    reads: bool = setting(True, FLAG, "Dataset reads (phase D).")
    writes: bool = setting(True, FLAG, "Checkpoint writes (phase E).")
    reads_and_writes: bool = setting(True, FLAG, "Both at once (phase F).")
    metadata: bool = setting(True, FLAG, "Small-file operations (phase H).")


@dataclass(frozen=True, kw_only=True)
class Writes:
    """Limits on checkpoint writes. A rate is that of all writers together."""

    max_writers: int = setting(0, count(), "Nodes that may write at once.")
    continuous_bytes_per_second: float = setting(0.0, RATE, "While training runs.", key="continuous_rate")
    free_bytes_per_second: float | None = setting(
        None, RATE, "What the path carries with no collectives on it.", key="free_rate"
    )
    recovery_objective_seconds: float | None = setting(
        None, DURATION, "From a save until it is durable on shared storage.", key="recovery_objective"
    )


@dataclass(frozen=True, kw_only=True)
class Governor:
    """When to give way, by the rise of the collectives' p95 over its baseline, or of the steps' where none are seen."""

    warning_increase: float = setting(0.05, SHARE, "Above this, slow down.")
    stop_increase: float = setting(0.10, SHARE, "Above this for stop_windows in a row, start no new burst.")
    stop_windows: int = setting(3, count(), "")
    resume_increase: float = setting(0.025, SHARE, "Below this for resume_windows in a row, return to normal.")
    resume_windows: int = setting(3, count(), "")
    step_p95_seconds: float | None = setting(None, DURATION, "The baselines, as measured.", key="step_p95")
    collective_p95_seconds: float | None = setting(None, DURATION, "", key="collective_p95")

    def __post_init__(self) -> None:
        if not self.resume_increase <= self.warning_increase <= self.stop_increase:
            raise IostallError("governor.warning_increase must lie between resume_increase and stop_increase")


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """What the policy holds for. When any of it changes, measure again."""

    nodes: int | None = setting(None, count(), "")
    ranks: int | None = setting(None, count(), "")
    links: tuple[str, ...] | None = setting(None, list_of(TEXT, empty=True), "")
    storage: str | None = setting(None, TEXT, "")
    client_version: str | None = setting(None, TEXT, "")
    backend: str | None = setting(None, TEXT, "")
    collective_bytes: int | None = setting(None, SIZE, "", key="collective_size")
    checkpoint_bytes_per_node: int | None = setting(None, SIZE, "", key="checkpoint_size_per_node")
    workers: int | None = setting(None, count(), "")

    def differences_on_one_node(self, now: "Fingerprint") -> "Fingerprint":
        """``now``, which one node has seen, without the values that this fingerprint covers.

        This one's links and clients are those of all nodes. A checkpoint may be smaller, or a little larger.
        """
        is_larger = (now.checkpoint_bytes_per_node or 0) > _SIZE_TOLERANCE * (self.checkpoint_bytes_per_node or 0)
        return dataclasses.replace(
            now,
            links=None if set(now.links or ()) <= set(self.links or ()) else now.links,
            client_version=None if (now.client_version or "") in (self.client_version or "") else now.client_version,
            checkpoint_bytes_per_node=now.checkpoint_bytes_per_node if is_larger else None,
        )


@dataclass(frozen=True, kw_only=True)
class Policy:
    format: str = setting(FORMAT, TEXT, "Check a change with `iostall matrix --policy`.")
    version: int = setting(VERSION, count(), "")
    unmeasured: bool | None = setting(
        None,
        FLAG,
        "Worked out on paper by `iostall plan`, so the agent warns and keeps to half the continuous rate. "
        "Replace this file with one from `iostall matrix --tune`.",
    )
    measured: datetime.date | None = setting(None, DATE, "")
    expires: datetime.date | None = setting(
        None, DATE, "Providers change their networks unannounced. Measure again after this day."
    )
    overlaps: Overlaps = dataclasses.field(default_factory=Overlaps)
    writes: Writes = dataclasses.field(default_factory=Writes)
    governor: Governor = dataclasses.field(default_factory=Governor)
    fingerprint: Fingerprint = dataclasses.field(default_factory=Fingerprint)

    def __post_init__(self) -> None:
        if self.unmeasured and self.measured:
            raise IostallError("unmeasured and measured are both set; keep one")

    def stale_reasons(self, now: Fingerprint, today: datetime.date) -> list[str]:
        """Why the policy must be measured again. What either side does not know is not compared."""
        before = settings.as_table(self.fingerprint)
        after = settings.as_table(now)
        reasons = []
        if self.unmeasured:
            reasons.append("it was only worked out on paper")
        if self.expires and today > self.expires:
            reasons.append(f"it expired on {self.expires}")
        for key, value in before.items():
            if after.get(key, value) != value:
                reasons.append(f"{key} was {value} and is {after[key]}")
        return reasons


def fingerprint_of(topologies: list[dict[str, Any]]) -> Fingerprint:
    """The part of a fingerprint that follows from the nodes' topologies alone."""
    links = {_describe_link(link) for topology in topologies for link in topology["links"]}
    return Fingerprint(
        links=tuple(sorted(links)),
        storage=f"{topologies[0]['source']} ({topologies[0]['fstype']})",
        client_version="; ".join(sorted({topology["client_version"] for topology in topologies})),
    )


def _describe_link(link: dict[str, Any]) -> str:
    text = str(link["name"])
    if link["bytes_per_second"]:
        text += f" {format_rate(link['bytes_per_second'])}"
    if link.get("mtu"):
        text += f" mtu {link['mtu']}"
    return text


def find_policy(named: str | None) -> Policy | None:
    """The policy in the file named, or else in the file that IOSTALL_POLICY names."""
    path = named or os.environ.get("IOSTALL_POLICY")
    return read_policy(Path(path)) if path else None


def read_policy(path: Path) -> Policy:
    return _policy_in(settings.read_file(path), path)


def parse_policy(text: str, source: str) -> Policy:
    return _policy_in(settings.parse(text, source), source)


def _policy_in(table: settings.Table, path: object) -> Policy:
    if table.get("format") != FORMAT:
        raise IostallError(f'{path} is not a policy: it lacks format = "{FORMAT}". `iostall matrix --tune` writes one')
    if isinstance(table.get("version"), int) and table["version"] > VERSION:
        raise IostallError(f"{path} has the newer format version {table['version']}; upgrade iostall")
    policy = settings.apply(Policy(), table, path)
    for key, value in (
        ("max_writers", policy.writes.max_writers),
        ("continuous_rate", policy.writes.continuous_bytes_per_second),
    ):
        if not value:
            raise IostallError(f"{path}: writes.{key} is missing")
    return dataclasses.replace(policy, fingerprint=_without_secrets(policy.fingerprint))


def _without_secrets(fingerprint: Fingerprint) -> Fingerprint:
    """Release 0.1.0 stored a mount's source with the settings or the URL that it held, and warnings quote it."""
    source, bracket, fstype = (fingerprint.storage or "").rpartition(" (")
    if not source:
        return fingerprint
    return dataclasses.replace(fingerprint, storage=redact_mount_source(source) + bracket + fstype)
