"""Keeps secrets out of the recorded command line. When in doubt, it hides."""

import re
from collections.abc import Mapping

HIDDEN = "<redacted>"

# The end of a name, from the word that gives it away: --hf_token is a secret, --tokenizer and --max_tokens are not.
_NAME = (
    r"(?:(?:secret|passw(?:or)?d|passphrase|credential)[\w.-]*|token(?:[_.-][\w.-]*)?|authorization|cookie|signature"
    r"|apikey|accesskey|connection[_-]?string|(?<![a-z])(?:key|key[_-]?id|pass|pwd|auth|sig|sas|dsn|pat))"
)
_SECRET_NAME = re.compile(_NAME + r"[_-]?\d*$", re.I)
_VALUE = r"""(?:"[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token)\s+)?[^\s&]+)"""
_ASSIGNED = re.compile(rf"""({_NAME}["']?\s*[=:]\s*|(?<!\S)--?[\w.-]*{_NAME}\s+|\bBearer\s+){_VALUE}""", re.I)
_WHOLE_OPTION = re.compile(rf"([\w.+-]*{_NAME}=)", re.I)
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_KNOWN_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|wandb_v1_)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{12,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*|[A-Za-z0-9+]{32,}=*)|-----BEGIN[\s\S]*"
)


def redact_command(command: list[str], environment: Mapping[str, str]) -> list[str]:
    values = [value for name, value in environment.items() if len(value) >= 6 and _is_secret_variable(name)]
    result = []
    for previous, argument in zip(["", *command], command, strict=False):
        if re.fullmatch(r"-[\w.-]+", previous) and _SECRET_NAME.search(previous) and not argument.startswith("--"):
            argument = HIDDEN
        elif option := _WHOLE_OPTION.match(argument):
            argument = option[1] + HIDDEN
        else:  # it may be a whole shell command, a URL or JSON
            for value in sorted(values, key=len, reverse=True):
                argument = argument.replace(value, HIDDEN)
            argument = _KNOWN_SHAPE.sub(HIDDEN, _IN_URL.sub(HIDDEN, _ASSIGNED.sub(rf"\1{HIDDEN}", argument)))
        result.append(argument)
    return result


def _is_secret_variable(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and bool(_SECRET_NAME.search(name))
