"""The result of an audit. Its JSON is also the stored format, from which `saved` reads the facts back."""

from dataclasses import dataclass, field

from iostall.audit.facts import Host

FORMAT = "iostall-audit"
VERSION = 1
ERROR = "error"
WARNING = "warning"
NOTE = "note"
SEVERITIES = (ERROR, WARNING, NOTE)
NETWORK_ADMIN = "network administrator"
HOST_ADMIN = "host administrator"
STORAGE_ADMIN = "storage administrator"
USER = "user"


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
    """A check lacked an input, and so could not judge something."""

    check: str
    where: list[str]
    reason: str


@dataclass(frozen=True)
class Checked:
    """A check had the inputs to judge at least one thing."""

    check: str


Outcome = Finding | Missing | Checked


@dataclass(frozen=True, kw_only=True)
class PortFacts:
    """A port's settings as they were read, for display and for comparison with a later audit."""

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
    rerun_matrix: bool | None  # None if no change affects the matrix, but some settings could not be compared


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
