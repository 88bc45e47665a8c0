"""Reads the facts of a saved audit. Its findings are not read, since they are derived again."""

import dataclasses
import functools
import json
import math
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iostall.audit.facts import Host
from iostall.audit.result import FORMAT, VERSION, SwitchFacts
from iostall.errors import FormatError
from iostall.formats.addresses import redact_mount_source
from iostall.formats.text import read_text

_hints = functools.cache(typing.get_type_hints)


@dataclass(frozen=True, kw_only=True)
class Saved:
    hosts: list[Host] = field(default_factory=list)
    switches: list[SwitchFacts] = field(default_factory=list)


def read_saved(path: Path) -> Saved:
    """The file may hold several audits in a row, and lines of a terminal around them."""
    text, audits, end = read_text(path), list[Saved](), 0
    while (start := text.find("{", end)) >= 0 and FORMAT in text:
        try:
            document, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is damaged or cut short: {error}") from None
        if document.get("format") != FORMAT:
            continue
        if (version := _decode(int, document.get("version"), f"{path}: audit.version")) > VERSION:
            raise FormatError(
                f"{path} has the format version {version}, and this release reads {VERSION}; upgrade iostall"
            )
        audits.append(_decode(Saved, document, f"{path}: audit"))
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


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Keys that a later release added are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        for one in dataclasses.fields(kind):
            if one.name not in value and one.default is one.default_factory is dataclasses.MISSING:
                raise FormatError(f"{where}.{one.name} is missing")
        hints = _hints(kind)
        return kind(**{key: _decode(hints[key], value[key], f"{where}.{key}") for key in hints if key in value})
    if kind in (int, float) and type(value) in (int, kind) and abs(value) < 2**63 and math.isfinite(value):
        return value
    if kind in (str, bool) and type(value) is kind:
        return value
    raise FormatError(f"{where} cannot be {json.dumps(value)[:40]}")
