"""What changed since a saved audit, and whether the matrix that was measured then still holds."""

from iostall.audit import settings
from iostall.audit.result import Change, Comparison
from iostall.audit.saved import Saved
from iostall.audit.settings import Settings

_BESIDE_THE_PATH = ("shm_bytes", "gds.")


def compare(file: str, before: Saved, after: Saved) -> Comparison:
    """A policy's fingerprint is among the settings, so whatever makes a policy stale is found here too."""
    changes, not_compared = list[Change](), list[str]()
    hosts = [{host.name: settings.of_host(host) for host in side.hosts} for side in (before, after)]
    if len(hosts[0]) == len(hosts[1]) == 1:  # the next job seldom gets the same node
        hosts[0] = dict(zip(hosts[1], hosts[0].values(), strict=True))
    switches = [{one.name: settings.of_switch(one) for one in side.switches} for side in (before, after)]
    on_path = {(one.name, port.name) for one in before.switches + after.switches for port in one.ports if port.on_path}
    for then, now in (hosts, switches):
        for name in dict.fromkeys([*then, *now]):
            if name not in now:
                not_compared.append(f"{name} is only in the baseline")
            elif name not in then and then and now is hosts[1]:
                changes.append(Change(name, "host", "absent", "present", True))
            elif name not in then:
                not_compared.append(f"{name} is not in the baseline")
            else:
                differences, unseen = _differences(then[name], now[name])
                not_compared += [f"{name}: {', '.join(unseen)} could not be seen this time"] * bool(unseen)
                for key, old, new in differences:
                    is_host, owner = now is hosts[1], key.partition(" ")[0]
                    matters = not key.startswith(_BESIDE_THE_PATH) if is_host else (name, owner) in on_path
                    changes.append(Change(name, key, old, new, matters or key == "storage_vlans"))
    rerun = any(change.affects_matrix for change in changes)
    return Comparison(
        file=file, changes=changes, not_compared=not_compared, rerun_matrix=rerun or (None if not_compared else False)
    )


def _differences(then: Settings, now: Settings) -> tuple[list[tuple[str, str, str]], list[str]]:
    differences, unseen = [], []
    for key in dict.fromkeys([*then, *now]):
        old, new = settings.look_up(then, key), settings.look_up(now, key)
        if old is None or not (settings.has_owner(then, key) and settings.has_owner(now, key)):
            continue
        if new is None:
            unseen.append(key)
        elif old != new:
            differences.append((key, old, new))
    return differences, unseen
