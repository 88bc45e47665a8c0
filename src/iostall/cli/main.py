"""The entry point: the only place that prints an error and picks the exit code for it."""

import io
import sys

from iostall.cli.app import app
from iostall.errors import IostallError
from iostall.units import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            # Escape the characters that the terminal's encoding lacks.
            errors="backslashreplace" if sys.stdout.errors == "strict" else None,
            # A closed pipe then fails a print, which ends the command quietly. A flush at exit would print an error.
            line_buffering=True,
        )
    try:
        app(prog_name="iostall")
    except IostallError as error:
        print(f"iostall: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
