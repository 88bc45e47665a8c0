"""iostall run"""

import os
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iostall.cli import stage as staging
from iostall.errors import IostallError
from iostall.units import parse_duration

if TYPE_CHECKING:
    from iostall.recorder.checkpoints import RedirectSettings
    from iostall.recording.attempts import Attempt

_PEERS_SECONDS = 3.0  # how long the summary waits for the other nodes' recordings
_GRACE = "25s"  # Slurm and Kubernetes send SIGKILL 30 s after SIGTERM, unless set otherwise
_LARGEST_SUMMARY_BYTES = 2e9  # diagnosing a larger recording would hold the job's allocation for too long


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The job's command.", show_default=False)
    ] = None,
    # Not Path, because Typer would stat these, and they may lie on a mount that hangs.
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="The folder for the recording. Nodes may share it. [default: iostall-<Slurm job id or time>]",
        ),
    ] = None,
    spool: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="A local folder where the recording is written first. [default: TMPDIR, unless it is remote]",
        ),
    ] = None,
    hung_after: Annotated[
        str,
        typer.Option(metavar="TIME", help="Report a storage request as hung if it makes no progress for this long."),
    ] = "5s",
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FOLDER",
            help="The job's checkpoint folder. Its saves go to a local disk first, and are flushed to it in the "
            "background. May be repeated.",
        ),
    ] = None,
    checkpoints_local: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The folder for those saves, on this node's own disk. [default: IOSTALL_STAGE_DIR, or /var/tmp]",
        ),
    ] = None,
    checkpoints_grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help=f"How long after SIGTERM to wait for the flush. [default: {_GRACE}]"),
    ] = None,
    stage: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="Serve the job's reads under this folder or s3:// URL from a local cache. May be repeated.",
        ),
    ] = None,
    stage_dir: staging.Folder = None,
    stage_size: staging.Size = None,
    stage_reserve: staging.Reserve = None,
    stage_include: staging.Include = None,
    stage_exclude: staging.Exclude = None,
    stage_keep: staging.Keep = None,
    stage_peers: staging.Peers = None,
    stage_listen: staging.Listen = None,
    stage_immutable: staging.Immutable = False,
    stage_unchecked: Annotated[
        bool,
        typer.Option(
            "--stage-unchecked", help="For a storage outage: serve cached copies without checking the source."
        ),
    ] = False,
    policy: staging.Policy = None,
) -> None:
    """Run a job unchanged, record it, and report why it stalled.

    If --stage or --checkpoints would make the job faster, the summary ends with the command to run next.
    The summary goes to standard error. The exit code is the job's, or 1 if a checkpoint is not durable.
    """
    from iostall.formats.redact import HIDDEN
    from iostall.recorder.manifest import default_output
    from iostall.recorder.signals import RELAYED, exit_like
    from iostall.recorder.supervisor import RunSettings, run_job
    from iostall.stage.settings import check_settings
    from iostall.system.children import say, warn

    if not command or not command[0]:
        raise IostallError("the command to run is missing; for example: iostall run -- python train.py")
    if any(HIDDEN in word for word in command):
        raise IostallError(f"the command has {HIDDEN} where a report has hidden a value; put your own value back")
    options: dict[str, Any] = {
        "size": stage_size,
        "reserve": stage_reserve,
        "include": stage_include or (),
        "exclude": stage_exclude or (),
        "keep": stage_keep,
        "peers": stage_peers or (),
        "listen": stage_listen,
        "immutable": stage_immutable,
        "unchecked": stage_unchecked,
    }
    given = [name for name, value in {"dir": stage_dir, **options}.items() if value]
    if given and not stage:
        raise IostallError(f"--stage-{given[0]} needs --stage SOURCE")
    if not checkpoints and (checkpoints_local or checkpoints_grace):
        raise IostallError(f"--checkpoints-{'local' if checkpoints_local else 'grace'} needs --checkpoints FOLDER")
    if policy:
        from iostall.pacing.policy import find_policy

        find_policy(policy)
        os.environ["IOSTALL_POLICY"] = os.path.abspath(policy)  # for the job's Checkpointer too
    outcome = run_job(
        RunSettings(
            command=command,
            output=Path(output or default_output(os.environ)),
            spool=Path(spool) if spool else None,
            hung_seconds=parse_duration(hung_after),
            stage=check_settings(stage, stage_dir, **options) if stage else None,
            checkpoints=_redirect(checkpoints, checkpoints_local, checkpoints_grace) if checkpoints else None,
            options=_given_options(context),
            is_output_named=bool(output),
        )
    )

    # The job is over. From here on, nothing may change its exit code, and a signal just cuts the summary short.
    while signal.sigtimedwait(RELAYED, 0):
        pass
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: exit_like(outcome.exit_code))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        if outcome.part:
            _summarize(outcome.part)
            say(f"recorded; see it with: iostall report {shlex.quote(str(outcome.part.parent))}")
    except IostallError as error:
        say(f"no summary: {error}")
    except Exception as error:
        warn(f"the summary failed: {error!r}")
    exit_like(outcome.exit_code)


def _given_options(context: typer.Context) -> list[str]:
    """The words that would set the same options again, without -o."""
    words = []
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if parameter.name in ("command", "output") or not value or value == parameter.default:
            continue
        if value is True:
            words.append(parameter.opts[-1])
            continue
        for item in value if isinstance(value, (list, tuple)) else [value]:
            words += [parameter.opts[-1], str(item)]
    return words


def _redirect(folders: list[str], local: str | None, grace: str | None) -> "RedirectSettings":
    from iostall.recorder.checkpoints import RedirectSettings
    from iostall.stage.settings import local_folder

    def progress() -> Any:
        from iostall.render.draining import drain_progress

        return drain_progress()

    return RedirectSettings.checked(folders, local_folder(local), parse_duration(grace or _GRACE), progress)


def _awaits_other_nodes(attempt: "Attempt") -> bool:
    """Whether a rank is missing or another node is still recording. The first part is this node's own."""
    lacks_ranks = attempt.world_size > 1 and len(attempt.ranks) < attempt.world_size
    return lacks_ranks or not all(part.finished for part in attempt.parts[1:])


def _summarize(own: Path) -> None:
    """Prints the summary. If a job has several `iostall run` processes, only the one with rank 0 prints it."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start an unused thread for each core
    from iostall.diagnose.diagnosis import diagnose_attempt
    from iostall.recording.attempts import group_attempts
    from iostall.recording.reader import Part, open_parts
    from iostall.render.summary import show_summary
    from iostall.render.terminal import make_console

    (alone,) = group_attempts([Part(own)])
    if alone.ranks and 0 not in alone.ranks:
        return
    attempts = [alone]
    attempt = alone
    deadline = time.monotonic() + _PEERS_SECONDS
    while _awaits_other_nodes(attempt):
        attempts = group_attempts(open_parts([own.parent])[0])
        attempt = next(found for found in attempts if any(part.path == own for part in found.parts))
        attempt.parts.sort(key=lambda part: part.path != own)
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    size_bytes = sum(file.stat().st_size for part in attempt.parts for file in part.path.iterdir())
    if size_bytes < _LARGEST_SUMMARY_BYTES:
        report = diagnose_attempt(attempts, attempts.index(attempt) + 1, []).report
        console = make_console(stderr=True)
        console.print()
        show_summary(console, report)
