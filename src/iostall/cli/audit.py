"""iostall audit"""

import os
from pathlib import Path
from typing import Annotated

import typer

from iostall.errors import IostallError, NotMeasurableError


def audit(
    saved: Annotated[
        list[str] | None, typer.Argument(metavar="SAVED", help="What `audit --json` printed on other hosts.")
    ] = None,
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    path: Annotated[
        str | None, typer.Option("--path", metavar="MOUNT", help="Audit this host's way to a mount or a folder on it.")
    ] = None,
    switches: Annotated[
        list[str] | None,
        typer.Option("--switch", metavar="FILE", help="A saved configuration: NX-OS, EOS, SONiC or Cumulus Linux."),
    ] = None,
    vlans: Annotated[
        list[int] | None,
        typer.Option("--vlan", metavar="ID", min=1, max=4094, help="Of storage. [default: from hosts and names]"),
    ] = None,
    buffer: Annotated[
        str | None, typer.Option("--switch-buffer", metavar="SIZE", help="What a switch has for the storage class.")
    ] = None,
    ping: Annotated[bool, typer.Option("--ping", help="Measure the MTU by pinging the server of --path.")] = False,
    baseline: Annotated[str | None, typer.Option(metavar="SAVED", help="Show what changed since this audit.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, which is also how an audit is saved.")] = False,
) -> None:
    """Check the path to storage, from this host through the switches, and say who can mend what.

    This host is read if --path is given, or no file is. Nothing is changed, and no switch is logged in to.
    """
    from iostall.audit.gather.host import read_host
    from iostall.audit.gather.machine import Machine
    from iostall.audit.run import Inputs, run_audit
    from iostall.audit.saved import read_saved
    from iostall.formats.text import read_text
    from iostall.render.as_json import as_json
    from iostall.render.audit import show_audit
    from iostall.render.terminal import make_console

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
        if not (found := read_saved(Path(file)).hosts):
            raise IostallError(f"{file} holds no host; save the audit on one, with --path")
        hosts += found
    if path or not (saved or switches):
        path = path or next((host.path for host in (before[1].hosts if before else [])), None)
        own = read_host(Machine(Path("/proc"), Path("/sys"), os.environ), path, ping=ping)
        hosts = [own, *hosts]
    result = run_audit(
        Inputs(hosts=hosts, switch_texts=texts, vlans=vlans or [], buffer_bytes=buffer_bytes, baseline=before)
    )
    if json:
        print(as_json(result))
    else:
        show_audit(make_console(stderr=False), result)
    raise typer.Exit({"pass": 0, "fail": 1, "inconclusive": NotMeasurableError.exit_code}[result.verdict])


def _read_buffer(text: str) -> int:
    from iostall.formats.settings import SIZE

    try:
        return int(SIZE.read(text))
    except IostallError as error:
        raise IostallError(f"--switch-buffer: {error}") from None
