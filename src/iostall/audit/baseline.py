"""What changed since a saved audit, and whether the matrix that was measured then still holds."""

from typing import TypeVar

from iostall.audit import settings
from iostall.audit.facts import Host
from iostall.audit.result import Change, Comparison, SwitchFacts
from iostall.audit.saved import Saved
from iostall.audit.settings import Settings

T = TypeVar("T", Host, SwitchFacts)

_OFF_THE_PATH = ("shm_bytes", "gds.")  # prefixes of the host settings that do not affect the matrix


def compare(file: str, before: Saved, after: Saved) -> Comparison:
    """A policy's fingerprint is among the settings, so whatever makes a policy stale is found here too."""
    changes: list[Change] = []
    gaps: list[str] = []
    for name, then, now in _pairs(before.hosts, after.hosts):
        if then and now:
            for key, was, value in _differences(name, settings.of_host(then), settings.of_host(now), gaps):
                changes.append(Change(name, key, was, value, affects_matrix=not key.startswith(_OFF_THE_PATH)))
        elif now and before.hosts:
            changes.append(Change(name, "host", "absent", "present", affects_matrix=True))
        else:
            gaps.append(f"{name} is {'not' if now else 'only'} in the baseline")
    for name, old, new in _pairs(before.switches, after.switches):
        if old and new:
            on_path = {"storage_vlans"} | {port.name for port in old.ports + new.ports if port.on_path}
            for key, was, value in _differences(name, settings.of_switch(old), settings.of_switch(new), gaps):
                changes.append(Change(name, key, was, value, affects_matrix=key.partition(" ")[0] in on_path))
        else:
            gaps.append(f"{name} is {'not' if new else 'only'} in the baseline")
    rerun: bool | None = any(change.affects_matrix for change in changes)
    if gaps and not rerun:
        rerun = None
    return Comparison(file=file, changes=changes, not_compared=gaps, rerun_matrix=rerun)


def _pairs(before: list[T], after: list[T]) -> list[tuple[str, T | None, T | None]]:
    """Pairs items by name. Two single items pair under any names, since the next job seldom gets the same node."""
    if len(before) == len(after) == 1:
        return [(after[0].name, before[0], after[0])]
    then = {item.name: item for item in before}
    now = {item.name: item for item in after}
    return [(name, then.get(name), now.get(name)) for name in then | now]


def _differences(name: str, then: Settings, now: Settings, gaps: list[str]) -> list[tuple[str, str, str]]:
    """Each changed setting with its old and new value. Those that can no longer be read are added to ``gaps``."""
    differences = []
    unseen = []
    for key in dict.fromkeys([*then, *now]):
        old = settings.look_up(then, key)
        new = settings.look_up(now, key)
        if old is None or not (settings.has_owner(then, key) and settings.has_owner(now, key)):
            continue
        if new is None:
            unseen.append(key)
        elif old != new:
            differences.append((key, old, new))
    if unseen:
        gaps.append(f"{name}: {', '.join(unseen)} could not be seen this time")
    return differences
