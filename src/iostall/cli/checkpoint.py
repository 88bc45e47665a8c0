"""iostall checkpoint"""

import contextlib
import importlib.util
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from iostall.cli.benchmark import progress_since
from iostall.errors import IostallError
from iostall.units import parse_duration, parse_size

app = typer.Typer(help="Flush, watch, verify and rehearse checkpoints.", no_args_is_help=True, rich_markup_mode=None)
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="Give up after this long.")]
Policy = Annotated[str | None, typer.Option(metavar="FILE", help="From `matrix --tune`. [default: IOSTALL_POLICY]")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="URL", help="A Valkey or Redis server. [default: IOSTALL_COORDINATOR]")
]


@app.command()
def push(
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="A finished checkpoint folder on this node.")],
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    destination: Annotated[str, typer.Argument(metavar="DEST", help="As for cp: the copy, or a folder to put it in.")],
    wait: Annotated[bool, typer.Option(help="Wait until it is durable. The agent goes on either way.")] = True,
    policy: Policy = None,
    coordinator: Coordinator = None,
    timeout: Timeout = "1h",
) -> None:
    """Flush a folder of any framework: paced, checked, and complete or absent.

    It prints where the copy will be. LOCAL may be removed as soon as that is printed. A folder that is still being
    written is refused, and so is a DEST that holds a different checkpoint.
    """
    from iostall.checkpoint.store.agent_session import AgentSession
    from iostall.checkpoint.store.local import REPORTED
    from iostall.checkpoint.store.push import queue_folder
    from iostall.pacing.agent_client import AgentClient

    seconds = parse_duration(timeout)
    store, checkpoint, target = queue_folder(local, destination, policy, coordinator)
    with contextlib.closing(AgentClient.starting_one()) as contact:
        contact.update_queue(store.root)
    print(target, flush=True)
    if wait:
        with contextlib.closing(AgentSession(store)) as link:
            try:
                link.await_durable(checkpoint.name, True, seconds)
            finally:
                if checkpoint.failure:
                    checkpoint.mark(REPORTED)


@app.command()
def status(json: Json = False) -> None:
    """Show this node's queues, the governor's state and the age of the newest durable checkpoint."""
    from iostall.checkpoint.agent.status import read_status
    from iostall.render.as_json import as_json
    from iostall.render.checkpoints import show_status
    from iostall.render.terminal import make_console

    result = read_status()
    return print(as_json(result)) if json else show_status(make_console(stderr=False), result)


@app.command()
def drain(
    destination: Annotated[
        str | None, typer.Argument(metavar="DEST", help="Only the queues for this folder or inside it.")
    ] = None,
    timeout: Timeout = "10min",
) -> None:
    """Flush this node's queues at full priority, and wait. The exit code is 1 if any is not durable in time."""
    from iostall.checkpoint.agent.draining import drain_node
    from iostall.pacing.settings import folder_path
    from iostall.system.children import say

    only = None if destination is None else folder_path(destination, "DEST")
    drain_node(parse_duration(timeout), only, say)


@app.command()
def verify(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="One checkpoint, or a run's folder.")],
    json: Json = False,
) -> None:
    """Read every byte back and check it. The exit code is 1 if any is wrong."""
    from iostall.checkpoint.store import verify as verifying
    from iostall.render.as_json import as_json
    from iostall.render.checkpoints import show_verification
    from iostall.render.terminal import make_console

    result = verifying.verify(directory)
    print(as_json(result)) if json else show_verification(make_console(stderr=False), result)
    raise typer.Exit(0 if result.sound else 1)


@app.command()
def drill(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A folder on shared storage.")],
    local: Annotated[Path, typer.Option(metavar="DIR", help="A folder on each node's own disk.")] = Path("/var/tmp"),
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of the state.")] = "64MiB",
    policy: Policy = None,
    coordinator: Coordinator = None,
    timeout: Timeout = "10min",
    json: Json = False,
) -> None:
    """Rehearse saves, faults and restores on data of its own, alone or under torchrun.

    It writes only to scratch folders that it makes and removes. The exit code is 1 if an exercise fails.
    """
    options = {"policy": policy, "coordinator": coordinator, "timeout": parse_duration(timeout)}
    size_bytes, is_first = parse_size(size), os.environ.get("RANK", "0") == "0"
    if importlib.util.find_spec("torch") is None:
        raise IostallError("the drill needs PyTorch beside iostall")
    from iostall.checkpoint.drill import run_drill
    from iostall.render.as_json import as_json
    from iostall.render.checkpoints import show_drill
    from iostall.render.terminal import make_console

    result = run_drill(
        Path(directory), local, size_bytes, options, progress_since(time.monotonic()) if is_first else lambda _: None
    )
    if is_first:
        print(as_json(result)) if json else show_drill(make_console(stderr=False), result)
    raise typer.Exit(0 if result.passed else 1)
