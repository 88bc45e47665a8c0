"""Runs the command line, and finds the source and the fixtures."""

import json
import subprocess
import sys
from pathlib import Path

import typer.main

import iostall
from iostall.cli.app import app

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/fixtures/format-1"
PACKAGE = Path(iostall.__file__).parent
IOSTALL = [sys.executable, "-m", "iostall"]


def run(*arguments, exit_codes=(0,)):
    """Returns the command's standard output."""
    result = subprocess.run([*IOSTALL, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert result.returncode in exit_codes, result.stdout + result.stderr
    return result.stdout


def run_json(*arguments, job=(), exit_codes=(0,)):
    """`job` is the training command, for the commands that take one after `--`."""
    arguments = [*arguments, "--json"]
    if job:
        arguments += ["--", *job]
    return json.loads(run(*arguments, exit_codes=exit_codes))


def commands(name="iostall", command=None):
    """Yields each command's full name and its Click object."""
    if command is None:
        command = typer.main.get_command(app)
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", subcommand)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
