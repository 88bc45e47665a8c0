"""The result of an audit. As JSON it is also the stored format, of which `saved` reads the facts back."""

from dataclasses import dataclass, field

from iostall.audit.facts import Host

FORMAT, VERSION = "iostall-audit", 1
ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
NETWORK_ADMIN, HOST_ADMIN, STORAGE_ADMIN, USER = (
    "network administrator",
    "host administrator",
    "storage administrator",
    "user",
)


@dataclass(frozen=True)
class Finding:
    check: str
    severity: str
    where: list[str]  # hosts and switches
    title: str
    evidence: list[str]
    remedy: str
    who: list[str]


@dataclass(frozen=True)
class Missing:
    check: str
    where: list[str]
    reason: str


@dataclass(frozen=True)
class Looked:
    """A check had what it needs to judge at least one thing."""

    check: str


Outcome = Finding | Missing | Looked


@dataclass(frozen=True, kw_only=True)
class PortFacts:
    """As it was read, for people and for the next comparison."""

    name: str
    description: str = ""
    on_path: bool = False
    bundle: str | None = None
    mtu_bytes: int | None = None
    bytes_per_second: float | None = None
    vlans: str = ""
    pfc_priorities: list[int] | None = None
    ecn: str | None = None
    classification: str | None = None


@dataclass(frozen=True, kw_only=True)
class SwitchFacts:
    name: str
    dialect: str
    files: list[str] = field(default_factory=list)
    storage_vlans: list[int] = field(default_factory=list)
    ports: list[PortFacts] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    where: str
    setting: str
    before: str | None
    after: str | None
    affects_matrix: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    file: str
    changes: list[Change]
    not_compared: list[str]
    rerun_matrix: bool | None  # None where nothing changed in what could be compared, and some could not


@dataclass(frozen=True, kw_only=True)
class Audit:
    format: str = FORMAT
    version: int = VERSION
    time: str
    verdict: str  # pass, fail or inconclusive
    findings: list[Finding]
    missing: list[Missing]
    passed: list[str]  # the checks that found nothing and missed nothing
    baseline: Comparison | None
    hosts: list[Host]
    switches: list[SwitchFacts]
