"""The entry point: the only place that prints an error and picks the exit code for it."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from iostall import __version__
from iostall.cli import checkpoint, stage
from iostall.cli.agent import agent
from iostall.cli.audit import audit
from iostall.cli.compare import compare
from iostall.cli.demo import demo
from iostall.cli.handoff import handoff
from iostall.cli.import_ import import_files
from iostall.cli.isolate import isolate
from iostall.cli.matrix import matrix
from iostall.cli.plan import plan
from iostall.cli.probe import probe
from iostall.cli.report import report
from iostall.cli.run import run
from iostall.cli.watch import watch
from iostall.errors import IostallError
from iostall.units import printable

# How --help lists the commands, each with a summary that fits one line.
_SECTIONS = {
    "Find a stall": {
        "demo": "See it work on a small job. It needs no GPU.",
        "run": "Run a job unchanged, record it, and say why it stalled.",
        "watch": "Show a node, a process or a Slurm job live.",
        "report": "Diagnose a recording, finished or still growing.",
        "import": "Add other tools' outputs to a recording.",
    },
    "Prove it": {
        "isolate": "Find out what faster storage, or a faster loader, would buy.",
        "plan": "Work out on paper whether the storage can keep up.",
        "audit": "Check hosts and switches along the path to storage.",
        "probe": "Sweep request size and queue depth on one path.",
        "matrix": "Measure collectives against storage traffic, and tune a policy.",
        "handoff": "Pack a recording for a provider.",
    },
    "Fix it": {
        "stage": "Fill, inspect and clear the node-local cache.",
        "checkpoint": "Flush, watch, verify and rehearse checkpoints.",
        "agent": "Run this user's flush agent as a service.",
        "compare": "Say what a change bought, with its uncertainty.",
    },
}


class _InSections(TyperGroup):
    # Any, because these are Click's types or Typer's own, depending on its release.
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])


app = typer.Typer(
    cls=_InSections,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(report)
app.command()(compare)
app.command(context_settings={"allow_interspersed_args": False})(isolate)
app.command()(watch)
app.command("import")(import_files)
app.command()(audit)
app.command()(plan)
app.command()(probe)
app.command()(matrix)
app.command()(handoff)
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(stage.app, name="stage")
app.command()(agent)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"iostall {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find, prove and fix storage stalls in training jobs."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace" if sys.stdout.errors == "strict" else None,  # for what a terminal cannot show
            line_buffering=True,  # a closed pipe then ends the command quietly, and not Python's exit with a message
        )
    try:
        app(prog_name="iostall")
    except IostallError as error:
        print(f"iostall: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
