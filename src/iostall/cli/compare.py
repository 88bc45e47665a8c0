"""iostall compare"""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A recording.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="One after a change, or on more GPUs.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare the latest attempts of two recordings, as ratios with their uncertainty."""
    from iostall.diagnose import comparison
    from iostall.diagnose.diagnosis import diagnose
    from iostall.render.as_json import as_json
    from iostall.render.changes import show_comparison
    from iostall.render.terminal import make_console

    result = comparison.compare((str(before), diagnose([before])), (str(after), diagnose([after])))
    if json:
        print(as_json(result))
    else:
        show_comparison(make_console(stderr=False), result)
