"""iostall report"""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iostall.errors import IostallError
from iostall.units import parse_duration

if TYPE_CHECKING:
    from iostall.bench.recorded import Recorded

_TIME_HELP = "a time after the start (10min), or a date and time with its zone (2026-03-01T14:00+01:00)"


def report(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="One recording, or one for each node.")],
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"Leave out the steps before {_TIME_HELP}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Leave out the steps after this time.")] = None,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Which attempt, counted from 1. [default: the latest]")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every finding and mount, not just one screen.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Diagnose a recording, finished or still growing. Of `matrix` and `probe`, show the result again."""
    from iostall.bench.recorded import find_benchmark
    from iostall.diagnose.diagnosis import diagnose
    from iostall.render.as_json import as_json
    from iostall.render.summary import show_summary
    from iostall.render.terminal import make_console

    if (attempt, since, until) == (None, None, None) and (benchmark := find_benchmark(directories)):
        _report_benchmark(benchmark, directories, everything, json)
        return
    result = diagnose(directories, attempt, _moment("--since", since), _moment("--until", until)).report
    if json:
        print(as_json(result))
    else:
        show_summary(make_console(stderr=False), result, everything=everything)


def _report_benchmark(benchmark: "Recorded", directories: list[Path], everything: bool, json: bool) -> None:
    from iostall.bench.as_report import matrix_as_report, probe_as_report
    from iostall.bench.matrix.evaluation import Evaluation
    from iostall.bench.probe.evaluation import evaluate_probe
    from iostall.diagnose.diagnosis import diagnose
    from iostall.render.as_json import as_json
    from iostall.render.matrix import show_matrix
    from iostall.render.probe import show_probe
    from iostall.render.terminal import make_console

    if benchmark.kind == "probe":
        probe = evaluate_probe(benchmark)
        if json:
            print(as_json(probe_as_report(diagnose(directories).report, probe)))
        else:
            show_probe(make_console(stderr=False), probe)
    elif json:
        print(as_json(matrix_as_report(diagnose(directories).report, Evaluation(benchmark).result())))
    else:
        show_matrix(make_console(stderr=False), Evaluation(benchmark).result(), everything=everything)


def _moment(option: str, text: str | None) -> float | datetime | None:
    if text is None:
        return None
    try:
        return parse_duration(text)
    except IostallError:
        pass
    try:
        moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00"))
    except ValueError:
        raise IostallError(f"{option} {text!r} is not {_TIME_HELP}") from None
    if moment.tzinfo is None:
        raise IostallError(
            f"{option} {text!r} has no time zone; end it with Z for UTC, or with an offset such as +01:00"
        )
    return moment
