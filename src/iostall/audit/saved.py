"""Reads the facts of a saved audit. Its findings are not read, since they are derived again."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from iostall.audit.facts import Host
from iostall.audit.result import FORMAT, VERSION, SwitchFacts
from iostall.errors import FormatError
from iostall.formats.addresses import redact_mount_source
from iostall.formats.text import read_text

_NUMBER_LIMIT = 2**63


@dataclass(frozen=True, kw_only=True)
class Saved:
    hosts: list[Host] = field(default_factory=list)
    switches: list[SwitchFacts] = field(default_factory=list)


@dataclass(frozen=True)
class _Header:
    version: int


class NumberOutOfRange:
    """Replaces NaN, an infinity or a huge number, on which the checks' arithmetic would fail.

    No field accepts this type, so msgspec reports its name and its place. Under an unknown key it does no harm.
    """


def read_saved(path: Path) -> Saved:
    """The file may hold several audits in a row, with terminal output around them."""
    text = read_text(path)
    decoder = json.JSONDecoder(
        parse_int=lambda digits: _in_range(int(digits)),
        parse_float=lambda digits: _in_range(float(digits)),
        parse_constant=lambda _: NumberOutOfRange(),
    )
    audits = []
    start = text.find("{") if FORMAT in text else -1
    while start >= 0:
        try:
            document, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is damaged or cut short: {error}") from None
        if document.get("format") == FORMAT:
            audits.append(_convert(document, path))
        start = text.find("{", end)
    if not audits:
        raise FormatError(
            f"{path} is not a saved audit, which `iostall audit --json` writes. "
            "The configuration of each switch needs a --switch of its own"
        )
    return Saved(
        hosts=[_without_secrets(host) for audit in audits for host in audit.hosts],
        switches=[switch for audit in audits for switch in audit.switches],
    )


def _without_secrets(host: Host) -> Host:
    """Release 0.1.0 saved a mount's source with the settings or the URL that it held."""
    mounts = [
        mount if mount.fstype == "lustre" else dataclasses.replace(mount, source=redact_mount_source(mount.source))
        for mount in host.mounts
    ]
    return dataclasses.replace(host, mounts=mounts)


def _in_range(number: float) -> float | NumberOutOfRange:
    return number if abs(number) < _NUMBER_LIMIT else NumberOutOfRange()


def _convert(document: object, path: Path) -> Saved:
    """Ignores keys that a later release added. An absent key takes its field's default."""
    try:
        version = msgspec.convert(document, _Header).version
        if version > VERSION:
            raise FormatError(
                f"{path} has the format version {version}, and this release reads {VERSION}; upgrade iostall"
            )
        return msgspec.convert(document, Saved)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:  # the second is for a key that is not text
        raise FormatError(f"{path} is a damaged audit: {error}") from None
