"""Runs `iostall audit` in this process, on the example's switches."""

from pathlib import Path

from typer.testing import CliRunner

from iostall.cli.app import app
from tests.support.running import ROOT

STORM = ROOT / "examples/storm"


def switch(name, *replacements):
    text = next(STORM.glob(f"switches/{name}.*")).read_text()
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(name).write_text(text)
    return ["--switch", name]


def invoke(*arguments):
    return CliRunner().invoke(app, ["audit", *arguments], catch_exceptions=False)
