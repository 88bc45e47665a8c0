"""What surrounds a tool's output in a saved terminal: prompts, the output of `date`, and a last line cut short."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from iostall.importers.saved.clock import Clock, is_moment

_PROMPT = re.compile(
    r"^(?:\$ )?(?:\([\w.-]+\) )?(?:"
    r"\[?[\w.-]{1,64}@(?P<host>[\w.-]{1,255})(?:[: ][^\n$#%>]{0,200})?[$#%>]"  # user@host:~$ and [user@host ~]$
    r"|(?P<switch>[A-Za-z][\w.-]{0,64})(?:\([\w-]+\))?[#>](?= ?sh| *$| ?exit| ?term)"
    r"|PS [A-Z]:[^>\n]*>|(?:ba)?sh-[\d.]+[$#]|\$(?= |$)"
    r") ?(?P<command>.*)$",
    re.M,
)
_NEAR_CHARACTERS = 1 << 20
_STAMP = re.compile(r"^[-=#*\[ ]{0,40}(?:(?i:date|time|timestamp)[:=] ?)?(\w[^\n]{8,44}\w)[-=#*\] ]{0,40}$", re.M)


@dataclass(frozen=True)
class Section:
    """The output of one command."""

    host: str
    command: str
    text: str


def sections(text: str) -> Iterator[Section]:
    host = ""
    command = ""
    start = 0
    # A long file with no prompt near either end is one command's, and need not be searched.
    is_session = _PROMPT.search(text, 0, _NEAR_CHARACTERS) or _PROMPT.search(text, max(0, len(text) - _NEAR_CHARACTERS))
    if is_session:
        for prompt in _PROMPT.finditer(text):
            yield Section(host, command, text[start : prompt.start()])
            host = prompt["host"] or prompt["switch"] or host
            command = prompt["command"].strip()
            start = prompt.end() + 1
    yield Section(host, command, text[start:])


def dated_pieces(text: str, clock: Clock) -> Iterator[tuple[float | None, str]]:
    """Split at the lines that hold only a date and time, as a loop of `date` and a command leaves them."""
    moment = None
    start = 0
    for stamp in _STAMP.finditer(text):
        if (":" in stamp[1] or stamp[1][0].isdecimal()) and is_moment(stamp[1]):
            yield moment, text[start : stamp.start()]
            moment = clock.moment(stamp[1])
            start = stamp.end() + 1
    yield moment, text[start:]


def is_cut_short(text: str) -> bool:
    """Whether the last line is a table's row whose last number has fewer decimals than that of a row above it."""
    *above, last = text[-4096:].split("\n")
    cut = re.search(r" \d+[.,]?(\d*)$", last)
    if not cut or ", " in last or len(last.split()) < 4:
        return False
    for line in reversed(above):
        if len(line.split()) != len(last.split()):
            continue
        if whole := re.search(r" \d+[.,](\d+) *$", line):
            return len(cut[1]) < len(whole[1])
    return False
