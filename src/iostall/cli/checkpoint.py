"""iostall checkpoint"""

import contextlib
import importlib.util
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from iostall.cli.benchmark import progress_since
from iostall.cli.outputs import Json, print_result
from iostall.errors import IostallError
from iostall.units import parse_duration, parse_size

app = typer.Typer(help="Flush, monitor, verify and rehearse checkpoints.", no_args_is_help=True, rich_markup_mode=None)
Timeout = Annotated[str, typer.Option(metavar="TIME", help="Give up after this long.")]
Policy = Annotated[
    str | None, typer.Option(metavar="FILE", help="A pacing policy from `matrix --tune`. [default: IOSTALL_POLICY]")
]
Coordinator = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="A Valkey or Redis server that coordinates the nodes' flushes. [default: IOSTALL_COORDINATOR]",
    ),
]


@app.command()
def push(
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="A finished checkpoint folder on this node.")],
    # Not Path, because Typer would stat it, and it may lie on a mount that hangs.
    destination: Annotated[
        str,
        typer.Argument(metavar="DEST", help="The path or s3:// URL of the copy, or a folder to put it in, as with cp."),
    ],
    wait: Annotated[bool, typer.Option(help="Wait until the copy is durable. The flush continues either way.")] = True,
    policy: Policy = None,
    coordinator: Coordinator = None,
    timeout: Timeout = "1h",
) -> None:
    """Flush any framework's checkpoint folder to shared storage.

    The copy is paced and checksummed, and appears complete or not at all. The command prints the copy's path, and
    from then on you may remove LOCAL. It refuses a folder that is still being written, and a DEST that holds a
    different checkpoint. To have a job's saves flushed with no change to it, use `iostall run --checkpoints`.
    """
    from iostall.checkpoint.store.agent_session import AgentSession
    from iostall.checkpoint.store.local import REPORTED
    from iostall.checkpoint.store.push import queue_folder
    from iostall.pacing.agent_client import AgentClient
    from iostall.storage.s3.variables import secret_variables

    seconds = parse_duration(timeout)
    store, checkpoint, target = queue_folder(local, destination, policy, coordinator)
    aws_secrets = None if isinstance(target, Path) else secret_variables()
    with contextlib.closing(AgentClient.starting_one()) as client:
        client.update_queue(store.root, aws_secrets=aws_secrets)
    print(target, flush=True)
    if wait:
        with contextlib.closing(AgentSession(store, aws_secrets=aws_secrets)) as session:
            try:
                session.await_durable(checkpoint.name, True, seconds)
            finally:
                if checkpoint.failure:
                    checkpoint.mark(REPORTED)


@app.command()
def status(json: Json = False) -> None:
    """Show this node's flush queues.

    The output includes the age of the newest durable checkpoint, and the state of the governor, which slows a flush
    that harms the training.
    """
    from iostall.checkpoint.agent.status import read_status
    from iostall.render.checkpoints import show_status

    print_result(read_status(), show_status, json)


@app.command()
def drain(
    destination: Annotated[
        str | None,
        typer.Argument(metavar="DEST", help="Flush only the checkpoints that go to this folder or URL, or below it."),
    ] = None,
    timeout: Timeout = "10min",
) -> None:
    """Flush this node's queued checkpoints now, and wait.

    They are flushed at full priority. The exit code is 1 if a checkpoint is not durable before the timeout.
    """
    from iostall.checkpoint.agent.draining import drain_node
    from iostall.storage.locations import checked_location
    from iostall.system.children import say

    only = None if destination is None else checked_location(destination, "DEST")
    drain_node(parse_duration(timeout), only, say)


@app.command()
def verify(
    directory: Annotated[
        str, typer.Argument(metavar="DIR", help="The folder or s3:// URL of one checkpoint, or of a run's checkpoints.")
    ],
    json: Json = False,
) -> None:
    """Read checkpoints back in full and check their checksums. The exit code is 1 if one is damaged."""
    from iostall.checkpoint.store import verify as verifying
    from iostall.render.checkpoints import show_verification

    result = verifying.verify(directory)
    print_result(result, show_verification, json)
    raise typer.Exit(0 if result.sound else 1)


@app.command()
def drill(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A folder on shared storage, or an s3:// URL.")],
    local: Annotated[Path, typer.Option(metavar="DIR", help="A folder on each node's own disk.")] = Path("/var/tmp"),
    size: Annotated[
        str, typer.Option("--size", metavar="SIZE", help="The size of the test checkpoint's state.")
    ] = "64MiB",
    policy: Policy = None,
    coordinator: Coordinator = None,
    timeout: Timeout = "10min",
    json: Json = False,
) -> None:
    """Rehearse saves, faults and restores on test data.

    Run the drill alone or under torchrun. It writes only to scratch folders that it creates and removes.
    The exit code is 1 if an exercise fails.
    """
    from iostall.storage.locations import checked_location

    shared = checked_location(directory, "DIR")
    options = {"policy": policy, "coordinator": coordinator, "timeout": parse_duration(timeout)}
    size_bytes = parse_size(size)
    is_first = os.environ.get("RANK", "0") == "0"
    if importlib.util.find_spec("torch") is None:
        raise IostallError("the drill needs PyTorch beside iostall; install iostall in the job's environment")
    from iostall.checkpoint.drill import run_drill
    from iostall.render.checkpoints import show_drill

    progress = progress_since(time.monotonic()) if is_first else lambda _: None
    result = run_drill(shared, local, size_bytes, options, progress)
    if is_first:
        print_result(result, show_drill, json)
    raise typer.Exit(0 if result.passed else 1)
