"""An audit in the terminal."""

from rich.console import Console

from iostall.audit.naming import name_all
from iostall.audit.result import ERROR, NOTE, SEVERITIES, WARNING, Audit, Comparison, Finding, SwitchFacts
from iostall.render.terminal import Rows, labelled, show_rows, text
from iostall.units import format_ranges, plural

_STYLES = {ERROR: "bold red", WARNING: "bold yellow", NOTE: "bold"}
_MOST_LINES = 8
_RERUN = {
    True: "Run the matrix again: the path is not the one that it measured.",
    False: "The matrix need not be run again for anything seen here.",
    None: "Whether the matrix must be run again is not known, since not everything could be compared.",
}


def show_audit(console: Console, audit: Audit) -> None:
    rows = labelled("Hosts", [name_all([host.name for host in audit.hosts])] if audit.hosts else [])
    rows += labelled("Switches", [_describe_switch(switch) for switch in audit.switches])
    for finding in audit.findings:
        rows += [("", text()), *_finding(finding)]
    if audit.baseline:
        rows += [("", text()), *_comparison(audit.baseline)]
    reasons: dict[str, list[str]] = {}
    for missing in audit.missing:
        place = f" ({name_all(missing.where)})" if missing.where else ""
        reasons.setdefault(missing.reason + place, []).append(missing.check)
    rows += [("", text())]
    rows += labelled("Unchecked", [f"{', '.join(checks)}: {reason}" for reason, checks in reasons.items()])
    rows += labelled("Passed", [", ".join(audit.passed)] if audit.passed else [])
    show_rows(console, [*rows, ("Verdict", text((_verdict(audit), "bold")))])


def _describe_switch(switch: SwitchFacts) -> str:
    checked = plural(sum(port.on_path for port in switch.ports), "interface")
    line = f"{switch.name} ({switch.dialect}): {checked} checked"
    if switch.storage_vlans:
        line += f", storage on VLAN {format_ranges(switch.storage_vlans)}"
    return line


def _finding(finding: Finding) -> Rows:
    head = text((finding.title, _STYLES[finding.severity]), f"  [{finding.check}] on {name_all(finding.where)}")
    return [
        (finding.severity.capitalize(), head),
        *labelled("  evidence", _shortened(finding.evidence)),
        ("  remedy", text(finding.remedy)),
        ("  who", text(", ".join(finding.who))),
    ]


def _comparison(comparison: Comparison) -> Rows:
    settings: dict[tuple[str, str], list[str]] = {}  # the ports or disks with each change
    for change in comparison.changes:
        owner, _, setting = change.setting.partition(" ")
        description = f"{setting} was {change.before} and is {change.after}".strip()
        settings.setdefault((change.where, description), []).append(owner)
    lines = [f"{where}: {name_all(owners)} {what}" for (where, what), owners in settings.items()]
    return [
        *labelled("Changed", lines or [f"nothing that was seen, since {comparison.file}"]),
        *labelled("Not compared", _shortened(comparison.not_compared)),
        ("Matrix", text(_RERUN[comparison.rerun_matrix])),
    ]


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 1 else [*lines[:_MOST_LINES], f"and {more} more, which --json lists"]


def _verdict(audit: Audit) -> str:
    counts = [(sum(finding.severity == severity for finding in audit.findings), severity) for severity in SEVERITIES]
    found = ", ".join(plural(count, severity) for count, severity in counts if count)
    if audit.verdict == "fail":
        return f"fail: {found}"
    if audit.verdict == "inconclusive":
        return "inconclusive: too little could be read or measured"
    passed = "pass: no fault in what could be checked"
    return f"{passed}; {found}" if found else passed
