"""The Typer application: the list of commands, the main help page, and the options that precede a command."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from iostall import __version__

# Each command's summary, under its heading in `iostall --help`.
_SECTIONS = {
    "Find a stall": {
        "demo": "Try iostall on a small training job. It needs no GPU.",
        "run": "Run a job unchanged, record it, and report why it stalled.",
        "watch": "Show live figures for a node, a process or a Slurm job.",
        "report": "Diagnose a recording, even while its job is running.",
        "fleet": "Rank many jobs, their mounts and their hosts by GPU-hours lost.",
        "import": "Add the saved output of other tools to a recording.",
    },
    "Prove it": {
        "isolate": "Measure what a job would gain from faster storage or loading.",
        "plan": "Calculate whether the storage can keep up with a job.",
        "audit": "Check the hosts and switches on the path to storage.",
        "probe": "Measure storage at several request sizes and queue depths.",
        "matrix": "Measure how storage traffic slows collectives, and tune a policy.",
        "handoff": "Pack a recording to send to a storage or cloud provider.",
        "selftest": "Test iostall itself on this hardware, against known answers.",
    },
    "Fix it": {
        "stage": "Fill, inspect and clear the node-local data cache.",
        "checkpoint": "Flush, monitor, verify and rehearse checkpoints.",
        "agent": "Run this user's checkpoint flush agent as a service.",
        "compare": "Compare two recordings to see what a change gained.",
    },
}
_OPTIONS = {
    "--version": "Show the version.",
    "--install-completion": "Install completion for the current shell.",
    "--show-completion": "Print the completion script for the current shell.",
    "-h, --help": "Show this page. After a command, show its options.",
}
_NAMES = [name for summaries in _SECTIONS.values() for name in summaries]
_WRAPPING_COMMANDS = ("run", "isolate")  # options after their first argument belong to the user's command


class _LazyCommands(Mapping[str, Any]):
    """Builds a command on first use, from the function or the `app` in its module. Building all would slow start-up."""

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)

    def __getitem__(self, name: str) -> Any:
        if name not in _NAMES:
            raise KeyError(name)
        symbol = f"{name}_" if iskeyword(name) else name
        module = import_module(f"iostall.cli.{symbol}")
        parent = typer.Typer(rich_markup_mode=None)
        if hasattr(module, "app"):
            parent.add_typer(module.app, name=name)
        else:
            settings = {"allow_interspersed_args": False} if name in _WRAPPING_COMMANDS else None
            parent.command(name, context_settings=settings)(getattr(module, symbol))
        return typer.main.get_group(parent).commands[name]


class _Root(TyperGroup):
    # The types are Any because they are Click's or Typer's own, depending on Typer's release.
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "commands": _LazyCommands()})

    def list_commands(self, ctx: Any) -> list[str]:
        return _NAMES

    def get_help(self, ctx: Any) -> str:
        """Groups the commands by purpose, which Typer's plain help cannot do."""
        lines = ["Usage: iostall COMMAND [ARGS]...", "", "  Find, prove and fix storage stalls in training jobs."]
        for title, summaries in _SECTIONS.items():
            lines += _help_section(title, summaries, max(map(len, _NAMES)))
        lines += _help_section("Options", _OPTIONS, max(map(len, _OPTIONS)))
        lines += ["", "Start with: iostall run -- python train.py"]
        return "\n".join(lines)


def _help_section(title: str, summaries: dict[str, str], name_width: int) -> list[str]:
    rows = [f"  {name:{name_width}}  {summary}" for name, summary in summaries.items()]
    return ["", f"{title}:", *rows]


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"iostall {__version__}")
        raise typer.Exit


@app.callback()
def _options(_: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Typer takes the options that stand before a command from this signature."""
