"""iostall audit"""

import os
from pathlib import Path
from typing import Annotated

import typer

from iostall.cli.outputs import EXIT_CODES, print_result
from iostall.errors import IostallError


def audit(
    saved: Annotated[
        list[str] | None, typer.Argument(metavar="SAVED", help="Audits of other hosts, saved with `audit --json`.")
    ] = None,
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    path: Annotated[
        str | None,
        typer.Option("--path", metavar="MOUNT", help="Audit this host's path to this mount, or a folder on it."),
    ] = None,
    switches: Annotated[
        list[str] | None,
        typer.Option("--switch", metavar="FILE", help="A saved NX-OS, EOS, SONiC or Cumulus Linux configuration."),
    ] = None,
    vlans: Annotated[
        list[int] | None,
        typer.Option(
            "--vlan",
            metavar="ID",
            min=1,
            max=4094,
            help="The storage VLAN. [default: inferred from the hosts and VLAN names]",
        ),
    ] = None,
    buffer: Annotated[
        str | None,
        typer.Option("--switch-buffer", metavar="SIZE", help="Each switch's buffer for the storage traffic class."),
    ] = None,
    ping: Annotated[bool, typer.Option("--ping", help="Measure the MTU by pinging the server of --path.")] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="SAVED", help="Show what changed since this saved audit.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON. Redirect it to a file to save the audit.")] = False,
) -> None:
    """Check the path to storage, from this host through the switches, and report who can fix each problem.

    This host is audited if you give --path, or give no files. The audit changes nothing and logs in to no switch.
    The exit code is 0 for pass, 1 for fail and 3 for inconclusive.
    """
    from iostall.audit.gather.host import read_host
    from iostall.audit.gather.machine import Machine
    from iostall.audit.run import Inputs, run_audit
    from iostall.audit.saved import read_saved
    from iostall.formats.text import read_text
    from iostall.render.audit import show_audit

    if path == "":
        raise IostallError("--path is empty")
    if ping and not path:
        raise IostallError("--ping needs --path, which names the mount whose server is pinged")
    if (vlans or buffer) and not switches:
        raise IostallError(f"{'--vlan' if vlans else '--switch-buffer'} needs a --switch")
    buffer_bytes = None if buffer is None else _read_buffer(buffer)
    before = (baseline, read_saved(Path(baseline))) if baseline is not None else None
    texts = {file: read_text(Path(file)) for file in switches or []}
    hosts = []
    for file in saved or []:
        found = read_saved(Path(file)).hosts
        if not found:
            raise IostallError(f"{file} holds no host; save a host's audit with `audit --path MOUNT --json`")
        hosts += found
    if path or not (saved or switches):
        if not path and before and before[1].hosts:
            path = before[1].hosts[0].path  # the same mount as in the baseline
        own = read_host(Machine(Path("/proc"), Path("/sys"), os.environ), path, ping=ping)
        hosts = [own, *hosts]
    result = run_audit(
        Inputs(hosts=hosts, switch_texts=texts, vlans=vlans or [], buffer_bytes=buffer_bytes, baseline=before)
    )
    print_result(result, show_audit, json)
    raise typer.Exit(EXIT_CODES[result.verdict])


def _read_buffer(text: str) -> int:
    from iostall.formats.settings import SIZE

    try:
        return int(SIZE.read(text))
    except IostallError as error:
        raise IostallError(f"--switch-buffer: {error}") from None
