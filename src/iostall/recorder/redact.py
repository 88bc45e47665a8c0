"""Keeps secrets out of the lines that a benchmark's training prints, since programs echo their arguments.

Free text cannot be reduced to known words. So every argument and every environment value that is not known to be
harmless is removed wherever it occurs, as is each URL's password and path.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from iostall.formats.addresses import redact_url
from iostall.formats.redact import HIDDEN, redact_command

_SHORTEST_VALUE = 4  # shorter ones occur by chance in most lines
_HARMLESS_VALUES = frozenset({"true", "false", "none"})
_HARMLESS_VARIABLES = re.compile(
    r"HOME|(?:OLD)?PWD|(?:LD_LIBRARY_|PYTHON)?PATH|SHELL|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX|USER|LOGNAME|HOSTNAME|LANG|_"
    r"|MASTER_(?:ADDR|PORT)|NCCL_DEBUG|(?:NCCL|GLOO)_SOCKET_IFNAME|SLURM_JOB_ID|SLURMD_NODENAME"
)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://\S+")

# A program can also read a secret from a file. These catch the usual ones.
_LABELLED_SECRET = re.compile(
    r"""((?:secret|passw(?:or)?d|passphrase|credential|token|authorization|cookie|signature|(?:api|access)[_-]?key)"""
    r"""["']?\s*[=:]\s*|\bBearer\s+)(?:"[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token)\s+)?[^\s&]+)""",
    re.I,
)
_KNOWN_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|wandb_v1_)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{12,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*|[A-Za-z0-9+]{32,}=*)|-----BEGIN[\s\S]*"
)


class OutputRedactor:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        values = {*_argument_values(command), *_environment_values(environment)}
        hidden = [value for value in values if len(value) >= _SHORTEST_VALUE and value.lower() not in _HARMLESS_VALUES]
        self._values = sorted(hidden, key=len, reverse=True)

    def redact(self, line: str) -> str:
        for value in self._values:
            line = line.replace(value, "\0")  # HIDDEN itself could hold the next value
        line = _URL.sub(lambda url: redact_url(url[0]), self._without_cut_value(line).replace("\0", HIDDEN))
        return _KNOWN_TOKEN.sub(HIDDEN, _LABELLED_SECRET.sub(rf"\1{HIDDEN}", line))

    def _without_cut_value(self, line: str) -> str:
        """Hides the start of a value at the end of the line, since a long line may have been cut within one."""
        cuts = [len(line)]
        for value in self._values:
            starts = (found.start() for found in re.finditer(re.escape(value[:_SHORTEST_VALUE]), line))
            cuts += [start for start in starts if value.startswith(line[start:])]
        return line if min(cuts) == len(line) else line[: min(cuts)] + HIDDEN


def _argument_values(command: Sequence[str]) -> Iterator[str]:
    """Each hidden word, and the pieces into which a program or a shell may split it."""
    for word, kept in zip(command, redact_command(command), strict=True):
        if word == kept:
            continue
        pieces = [word, word.partition("=")[2], *word.split(), *re.split(r"""[\s"'=:,;@&?(){}\[\]]+""", word)]
        if word.startswith("-") and not word.startswith("--"):
            pieces.append(word[2:])  # -pPASSWORD
        yield from (piece for piece in pieces if piece not in kept)


def _environment_values(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if not _HARMLESS_VARIABLES.fullmatch(name):
            yield from value.splitlines()
            yield from re.findall(r"://[^:]*:(.*)@", value)  # a URL's password
