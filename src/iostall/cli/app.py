"""The command line as Typer parses it."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from iostall import __version__
from iostall.cli.overview import NAMES, overview

_TAKE_A_COMMAND = ("run", "isolate")  # whose options are not ours


class _Commands(Mapping[str, Any]):
    """Each is made when it is asked for, from the function or the `app` of its module. All would slow every start."""

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)

    def __getitem__(self, name: str) -> Any:
        if name not in NAMES:
            raise KeyError(name)
        symbol, holder = name + "_" * iskeyword(name), typer.Typer(rich_markup_mode=None)
        module = import_module(f"iostall.cli.{symbol}")
        if hasattr(module, "app"):
            holder.add_typer(module.app, name=name)
        else:
            settings = {"allow_interspersed_args": False} if name in _TAKE_A_COMMAND else None
            holder.command(name, context_settings=settings)(getattr(module, symbol))
        return typer.main.get_group(holder).commands[name]


class _Root(TyperGroup):
    # Any, because these are Click's types or Typer's own, depending on its release.
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "commands": _Commands()})

    def list_commands(self, ctx: Any) -> list[str]:
        return NAMES

    def get_help(self, ctx: Any) -> str:
        return overview()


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
