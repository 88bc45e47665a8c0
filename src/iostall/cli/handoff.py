"""iostall handoff"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from iostall.errors import IostallError


def handoff(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A recording of `matrix`, `probe` or `run`. Write DIR@N for attempt N."),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The .tar.gz, .tar or .zip to write.")],
    redact: Annotated[bool, typer.Option("--redact", help="Mask host names, user names and paths.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Pack a recording into an archive for your storage or cloud provider.

    The archive includes a summary of the problem and the questions to ask. The summary is also printed.
    """
    from iostall.bench.handoff.archive import pack
    from iostall.system.children import say

    if output.is_dir():
        raise IostallError(f"{output} is a folder; name a file")
    if os.path.lexists(output) and not force:
        raise IostallError(f"{output} exists; name another file, or add --force")
    if not output.parent.is_dir():
        raise IostallError(f"cannot write {output}: the folder {output.parent} does not exist")
    try:
        with tempfile.TemporaryDirectory(prefix="iostall-handoff-") as folder:
            summary, hosts = _fill(Path(folder), directory, redact)
            pack(Path(folder), output)
    except OSError as error:
        raise IostallError(f"cannot make {output}: {error}") from error
    print(summary, end="")
    if hosts:
        key = ", ".join(f"{mask} is {host}" for mask, host in hosts.items())
        say(f"keep this key to the masked hosts, which is not in the archive: {key}")
    say(f"wrote {output}")


def _fill(folder: Path, directory: Path, redact: bool) -> tuple[str, dict[str, str]]:
    """Writes the archive's contents into ``folder``. Returns the summary, and the real host behind each mask."""
    from iostall.bench.handoff.contents import copy_recording, write_counters, write_logs
    from iostall.bench.matrix.evaluation import Evaluation
    from iostall.bench.matrix.result import Matrix
    from iostall.bench.probe.evaluation import evaluate_probe
    from iostall.bench.probe.result import Probe
    from iostall.bench.recorded import find_benchmark, find_chosen_benchmark
    from iostall.diagnose.attempts import qualified
    from iostall.diagnose.diagnosis import diagnose, earlier_attempts
    from iostall.diagnose.report import OtherAttempt, Report
    from iostall.formats.settings import as_text
    from iostall.recording.jobs import choose_attempt
    from iostall.recording.reader import open_parts
    from iostall.render.as_json import as_json
    from iostall.render.handoff import summarize
    from iostall.system.children import say

    copy = folder / "recording"
    others: list[OtherAttempt] = []
    if benchmark := find_chosen_benchmark(directory):
        chosen = benchmark.parts
    else:
        choice = choose_attempt(directory)
        chosen = choice.attempt.parts
        if choice.notice:
            say(choice.notice)
            others, _ = earlier_attempts(choice.attempts, [choice.directory], choice.imported)
    hosts = copy_recording(chosen, copy, redact=redact)
    result: Matrix | Probe | Report
    benchmark = find_benchmark([copy])
    if not benchmark:
        result = diagnose([copy]).report
        result = replace(result, verdict=qualified(result.verdict, others))
    elif benchmark.kind == "probe":
        result = evaluate_probe(benchmark)
    else:
        evaluation = Evaluation(benchmark)
        result = evaluation.result()
        (folder / "config.toml").write_text(as_text(evaluation.config), "utf-8")
    (folder / "result.json").write_text(as_json(result) + "\n")
    parts = open_parts([copy])[0]
    write_logs(parts, folder / "logs")
    write_counters(parts, folder / "counters")
    summary = summarize(result, os.listdir(folder), redacted=redact)
    (folder / "SUMMARY.md").write_text(summary, "utf-8")
    return summary, hosts
