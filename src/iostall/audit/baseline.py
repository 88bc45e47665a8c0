"""What changed since a saved audit, and whether the matrix that was measured then still holds."""

from typing import TypeVar

from iostall.audit import settings
from iostall.audit.facts import Host
from iostall.audit.result import Change, Comparison, SwitchFacts
from iostall.audit.saved import Saved
from iostall.audit.settings import Settings

T = TypeVar("T", Host, SwitchFacts)

_BESIDE_THE_PATH = ("shm_bytes", "gds.")


def compare(file: str, before: Saved, after: Saved) -> Comparison:
    """A policy's fingerprint is among the settings, so whatever makes a policy stale is found here too."""
    changes, gaps = list[Change](), list[str]()
    for name, then, now in _pairs(before.hosts, after.hosts):
        if then and now:
            differences = _differences(name, settings.of_host(then), settings.of_host(now), gaps)
            changes += [Change(name, *one, not one[0].startswith(_BESIDE_THE_PATH)) for one in differences]
        elif now and before.hosts:
            changes.append(Change(name, "host", "absent", "present", True))
        else:
            gaps.append(f"{name} is {'not' if now else 'only'} in the baseline")
    for name, old, new in _pairs(before.switches, after.switches):
        if old and new:
            on_path = {"storage_vlans"} | {port.name for port in old.ports + new.ports if port.on_path}
            differences = _differences(name, settings.of_switch(old), settings.of_switch(new), gaps)
            changes += [Change(name, *one, one[0].partition(" ")[0] in on_path) for one in differences]
        else:
            gaps.append(f"{name} is {'not' if new else 'only'} in the baseline")
    rerun = any(change.affects_matrix for change in changes) or (None if gaps else False)
    return Comparison(file=file, changes=changes, not_compared=gaps, rerun_matrix=rerun)


def _pairs(before: list[T], after: list[T]) -> list[tuple[str, T | None, T | None]]:
    """One is compared with one whatever their names, since the next job seldom gets the same node."""
    if len(before) == len(after) == 1:
        return [(after[0].name, before[0], after[0])]
    then, now = ({one.name: one for one in side} for side in (before, after))
    return [(name, then.get(name), now.get(name)) for name in then | now]


def _differences(name: str, then: Settings, now: Settings, gaps: list[str]) -> list[tuple[str, str, str]]:
    """Each setting with its old and new value. What can no longer be seen is added to ``gaps``."""
    differences, unseen = [], []
    for key in dict.fromkeys([*then, *now]):
        old, new = settings.look_up(then, key), settings.look_up(now, key)
        if old is None or not (settings.has_owner(then, key) and settings.has_owner(now, key)):
            continue
        if new is None:
            unseen.append(key)
        elif old != new:
            differences.append((key, old, new))
    if unseen:
        gaps.append(f"{name}: {', '.join(unseen)} could not be seen this time")
    return differences
