"""iostall demo"""

import importlib.util
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from iostall.errors import IostallError, NotMeasurableError


def demo(
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Keep the demo's two recordings in this folder."),
    ] = None,
) -> None:
    """Train a small model with a slow data loader, diagnose the stall, fix it and compare the two runs.

    The demo needs PyTorch, but no GPU and no root. Its findings depend on this machine's disk.
    """
    from iostall.cli.compare import compare
    from iostall.cli.report import report
    from iostall.render.terminal import make_console

    if importlib.util.find_spec("torch") is None:
        raise IostallError(f"the demo needs PyTorch beside iostall: {shlex.quote(sys.executable)} -m pip install torch")
    console = make_console(stderr=False)
    job = [sys.executable, str(Path(__file__).parents[1] / "demo/train.py")]
    # Not /tmp, which is often in memory.
    parent = "/var/tmp" if Path("/var/tmp").is_dir() else None
    with tempfile.TemporaryDirectory(prefix="iostall-demo-", dir=parent) as scratch:
        recordings = {name: (output or Path(scratch)) / name for name in ("before", "after")}
        for name, what in (
            ("before", "1. Training on images that are read row by row from an uncached file, without workers"),
            ("after", "2. The same training, with one read for each image and a worker"),
        ):
            console.print(f"\n{what}\n", style="bold")
            command = [sys.executable, "-m", "iostall", "run", "-o", str(recordings[name]), "--", *job, scratch, name]
            result = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
            if result.returncode or not recordings[name].is_dir():
                print(result.stderr, file=sys.stderr)
                raise NotMeasurableError("the demo's training failed or was not recorded; its messages are above")
            print()
            report([recordings[name]])
        console.print("\n3. iostall compare before after\n", style="bold")
        compare(recordings["before"], recordings["after"])
    print("\nNow try your own job: iostall run -- python train.py")
