"""iostall matrix"""

import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.cli.benchmark import Directory, leading, leave_page, progress_since, split_list
from iostall.cli.outputs import Html, Json, print_result
from iostall.errors import IostallError

if TYPE_CHECKING:
    from iostall.bench.matrix.result import Matrix
    from iostall.formats.settings import Table

_EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
_PRESETS_HELP = "large-samples, small-files, sharded-checkpoints or retrieval. May be repeated."


def matrix(
    directory: Directory = "",
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Your own training, as one rank.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="The workload, the gate and the ceilings, in TOML.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Short trials, which end within three minutes.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Find the safe write rate, and write policy.toml.")] = False,
    like: Annotated[
        str | None, typer.Option(metavar="RECORDING", help="Take the workload from a job that `run` traced.")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_PRESETS_HELP)] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Pace the writes by this policy. [default: IOSTALL_POLICY]")
    ] = None,
    phases: Annotated[
        str | None, typer.Option(metavar="E,F", help="Only these phases, with their baselines. [default: A to H]")
    ] = None,
    ramp: Annotated[
        str | None, typer.Option(metavar="16,32,64", help="First let growing groups of nodes write a checkpoint.")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=256, help="Local ranks, without a launcher. [default: 2; 1 with a command]"
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")] = False,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Print the configuration as a commented file, and stop.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Where the recording goes. [default: iostall-matrix-<time>]"
        ),
    ] = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Measure collectives against storage traffic, and gate the result.

    Start it on every rank with torchrun or srun, or alone. It writes only to a scratch folder that it makes in DIR.
    The exit code is 0 for pass, 1 for fail and 3 for inconclusive.
    """
    started = time.monotonic()
    from iostall.bench.config import build_config
    from iostall.bench.matrix.dry_run import plan_dry_run
    from iostall.bench.matrix.run import POLICY_FILE, Request, run_matrix
    from iostall.bench.ranks.context import Setup
    from iostall.bench.ranks.placement import count_nodes, find_placement
    from iostall.formats.settings import as_text
    from iostall.pacing.policy import find_policy
    from iostall.render.matrix import show_matrix, show_rehearsal
    from iostall.system.children import say

    placement = find_placement(os.environ, ranks, default_ranks=1 if command else 2)
    layers = _layers(quick, tune, preset or [], None if placement.rank else like, config)
    settings = build_config([*layers, *_options(phases, ramp)])
    if print_config:
        print(as_text(settings) * (not placement.rank), end="")
        return
    if not directory:
        raise IostallError("the folder to test is missing; for example: iostall matrix /shared/scratch --quick")
    found = find_policy(policy) if policy or not tune else None
    sets_interval = any("interval" in table.get("checkpoint", {}) for name, table in layers if name != "--quick")
    request = Request(
        config=settings, policy=found, tune=tune, command=tuple(command or ()), sets_interval=sets_interval
    )
    setup = Setup(
        kind="matrix",
        directory=directory,
        command=command or [],
        placement=placement,
        timeout_seconds=settings.safety.timeout_seconds,
        start_timeout_seconds=settings.safety.start_timeout_seconds,
    )
    if dry_run:
        if not placement.rank:
            print_result(plan_dry_run(setup, request, count_nodes(os.environ, placement)), show_rehearsal, json)
        return
    with leading(setup, output, html) as crew:
        result, stop = run_matrix(crew, request, started, progress_since(started))
        print_result(result, show_matrix, json)
        if html is not None:
            leave_page(crew, html, lambda: _page(result))
        folder = Path(result.recording or "")
        if result.tuning and result.tuning.confirmed:
            say(f"the policy is in {folder / POLICY_FILE}")
        say(f"recorded; see every figure with: iostall report --all {shlex.quote(str(folder))}")
        crew.exit_code = stop.exit_code if stop and stop.cause == "interrupt" else _EXIT_CODES[result.verdict]


def _page(result: "Matrix") -> str:
    from iostall.bench.as_scope import benchmark_as_scope
    from iostall.bench.recorded import find_benchmark
    from iostall.render.html.pages import matrix_page

    directories = [Path(result.recording or "")]
    if not (recorded := find_benchmark(directories)):
        raise IostallError(f"something else has been recorded in {result.recording} meanwhile")
    return matrix_page(result, benchmark_as_scope(recorded, directories))


def _layers(
    quick: bool, tune: bool, presets: list[str], like: str | None, file: str | None
) -> list[tuple[str, "Table"]]:
    from iostall.bench import config
    from iostall.bench.workload import derive_workload
    from iostall.formats.settings import read_file
    from iostall.system.children import warn

    layers = [("--quick", config.QUICK)] * quick + [("--quick", config.QUICK_TUNE)] * (quick and tune)
    layers += [(f"--preset {name}", config.preset(name)) for name in presets]
    if like:
        likeness = derive_workload(Path(like))
        layers.append((f"--like {like}", likeness.table))
        if likeness.unseen:
            warn(f"{like} shows no {', '.join(likeness.unseen)}; the defaults stand in")
    return layers + ([(file, read_file(Path(file)))] if file else [])


def _options(phases: str | None, ramp: str | None) -> list[tuple[str, "Table"]]:
    layers: list[tuple[str, Table]] = []
    if phases is not None:
        layers.append(("--phases", {"run": {"phases": list(phases.upper().replace(",", "").replace(" ", ""))}}))
    if ramp is not None:
        layers.append(("--ramp", {"ramp": {"groups": split_list(ramp)}}))
    return layers
