"""Nodes that differ from their peers. One slow node holds up every step and every checkpoint."""

from collections.abc import Iterator

from iostall.audit import settings
from iostall.audit.checks import remedies
from iostall.audit.naming import name_all
from iostall.audit.path import Fabric
from iostall.audit.result import HOST_ADMIN, WARNING, Checked, Finding, Missing, Outcome


def check(fabric: Fabric) -> Iterator[Outcome]:
    if len(fabric.hosts) < 2:
        yield Missing("peers", [], "it needs the saved audits of other hosts")
        return
    yield Checked("peers")
    tables = {host.name: settings.of_host(host) for host in fabric.hosts}
    outliers: dict[tuple[str, ...], list[str]] = {}
    for key in dict.fromkeys(key for table in tables.values() for key in table):
        hosts: dict[str, list[str]] = {}
        for name, table in tables.items():
            value = settings.look_up(table, key)
            if value is not None and settings.has_owner(table, key):
                hosts.setdefault(value, []).append(name)
        ranked = sorted(hosts, key=lambda value: -len(hosts[value]))
        for value in ranked[1:]:
            line = f"{key} is {value}, but {ranked[0]} on {name_all(hosts[ranked[0]])}"
            outliers.setdefault(tuple(hosts[value]), []).append(line)
    for names, evidence in outliers.items():
        yield Finding(
            "peers", WARNING, list(names), "Nodes differ from their peers", evidence, remedies.LIKE_PEERS, [HOST_ADMIN]
        )
