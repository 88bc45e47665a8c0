"""What `matrix` and `probe` share."""

import time
from collections.abc import Callable
from pathlib import Path


def output_folder(named: str | None, kind: str) -> Path:
    return Path(named or time.strftime(f"iostall-{kind}-%Y%m%d-%H%M%S"))


def progress_since(started: float) -> Callable[[str], None]:
    """Whole lines, so that they read the same in a terminal and in a job's log."""
    from iostall.launch.children import say

    def progress(line: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        say(f"{minutes}:{seconds:02} {line}")

    return progress


def split_list(text: str) -> list[int | str]:
    """``16, 32`` or ``4KiB,1 MiB``, as the values of a TOML list."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    return [int(word) if word.isascii() and word.isdecimal() else word for word in words]
