"""The entry point: the only place that prints an error and picks the exit code for it."""

import io
import os
import sys

from iostall.cli.overview import overview


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace" if sys.stdout.errors == "strict" else None,  # for what a terminal cannot show
            line_buffering=True,  # a closed pipe then ends the command quietly, and not Python's exit with a message
        )
    if sys.argv[1:] in (["--help"], ["-h"]):
        _help()
    else:
        _command()


def _help() -> None:
    try:
        print(overview(), flush=True)
    except BrokenPipeError:
        os._exit(1)  # an ordinary exit would flush again


def _command() -> None:
    from iostall.cli.app import app
    from iostall.errors import IostallError
    from iostall.units import printable

    try:
        app(prog_name="iostall")
    except IostallError as error:
        print(f"iostall: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
