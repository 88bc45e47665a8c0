"""The entry point: the only place that prints an error and picks the exit code for it."""

import io
import sys
from typing import Annotated

import typer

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

app = typer.Typer(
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show a character gets its escape
        sys.stdout.reconfigure(errors="backslashreplace" if sys.stdout.errors == "strict" else None)
    try:
        app(prog_name="iostall")
    except IostallError as error:
        print(f"iostall: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
