"""iostall matrix"""

import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.cli.benchmark import Directory, lead_ranks, progress_since, split_list, write_page
from iostall.cli.outputs import EXIT_CODES, Html, Json, print_result
from iostall.errors import IostallError

if TYPE_CHECKING:
    from iostall.bench.matrix.result import Matrix
    from iostall.formats.settings import Table

_PRESETS_HELP = "A built-in workload: large-samples, small-files, sharded-checkpoints or retrieval. May be repeated."


def matrix(
    directory: Directory = "",
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="Measure your own training: the command of one rank."),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A TOML file with the workload, the pass criteria and the safety limits."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run short trials, which end within three minutes, or eight with --tune.")
    ] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Find the safe write rate, and write policy.toml.")] = False,
    like: Annotated[
        str | None, typer.Option(metavar="RECORDING", help="Take the workload from a job recorded by `iostall run`.")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_PRESETS_HELP)] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Pace the writes by this policy. [default: IOSTALL_POLICY]")
    ] = None,
    phases: Annotated[
        str | None, typer.Option(metavar="E,F", help="Run only these phases, with their baselines. [default: A to H]")
    ] = None,
    ramp: Annotated[
        str | None,
        typer.Option(metavar="16,32,64", help="First write a checkpoint from each of these numbers of nodes."),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=256,
            help="How many local ranks to start if there is no launcher. [default: 2; 1 with a command]",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")] = False,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Print the configuration as a commented file, and stop.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="The folder for the recording. [default: iostall-matrix-<time>]"
        ),
    ] = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Measure how storage traffic slows a job's collectives, and pass or fail the result against set limits.

    Start the command on every rank with torchrun or srun, or alone. In DIR it writes only to a scratch folder that
    it creates.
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
        if placement.rank == 0:
            print(as_text(settings), end="")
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
    with lead_ranks(setup, output, html) as group:
        result, stop = run_matrix(group, request, started, progress_since(started))
        print_result(result, show_matrix, json)
        if html is not None:
            write_page(group, html, lambda: _page(result))
        folder = Path(result.recording or "")
        if result.tuning and result.tuning.confirmed:
            say(f"the policy is in {folder / POLICY_FILE}")
        say(f"recorded; see every figure with: iostall report --all {shlex.quote(str(folder))}")
        if stop and stop.cause == "interrupt":
            group.exit_code = stop.exit_code
        else:
            group.exit_code = EXIT_CODES[result.verdict]


def _page(result: "Matrix") -> str:
    from iostall.bench.as_scope import benchmark_as_scope
    from iostall.bench.recorded import find_benchmark
    from iostall.render.html.pages import matrix_page

    directories = [Path(result.recording or "")]
    recorded = find_benchmark(directories)
    if not recorded:
        raise IostallError(f"something else has been recorded in {result.recording} meanwhile")
    return matrix_page(result, benchmark_as_scope(recorded, directories))


def _layers(
    quick: bool, tune: bool, presets: list[str], like: str | None, file: str | None
) -> list[tuple[str, "Table"]]:
    """The sources of settings, each with its name for error messages. Later ones override earlier ones."""
    from iostall.bench import config
    from iostall.bench.workload import derive_workload
    from iostall.formats.settings import read_file
    from iostall.system.children import warn

    layers: list[tuple[str, Table]] = []
    if quick:
        layers.append(("--quick", config.QUICK))
        if tune:
            layers.append(("--quick", config.QUICK_TUNE))
    layers += [(f"--preset {name}", config.preset(name)) for name in presets]
    if like:
        workload = derive_workload(Path(like))
        layers.append((f"--like {like}", workload.table))
        if workload.unseen:
            warn(f"{like} shows no {', '.join(workload.unseen)}; the defaults are used instead")
        if workload.no_bytes_reason:
            warn(
                f"{like} does not show the bytes of the job's collectives, because {workload.no_bytes_reason}. They "
                "are sized by the time that the job waited for them, which is too small if they overlap its compute. "
                "To correct that, set training.collective_size in --config"
            )
    if file:
        layers.append((file, read_file(Path(file))))
    return layers


def _options(phases: str | None, ramp: str | None) -> list[tuple[str, "Table"]]:
    layers: list[tuple[str, Table]] = []
    if phases is not None:
        letters = list(phases.upper().replace(",", "").replace(" ", ""))
        layers.append(("--phases", {"run": {"phases": letters}}))
    if ramp is not None:
        layers.append(("--ramp", {"ramp": {"groups": split_list(ramp)}}))
    return layers
