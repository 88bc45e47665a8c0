"""Removes secrets from a part as it is read. Release 0.1.0 stored some, and nothing that is derived may hold them."""

import re
from typing import Any

from iostall.formats.addresses import redact_mount_source, redact_url
from iostall.formats.redact import HIDDEN, redact_command

Record = dict[str, Any]
Journal = dict[str, list[Record]]

_URL_WITHOUT_SCHEME = re.compile(r"[\w.-]+(?::\d+)?/(?=.)")  # what was stored of https://user@host/path
_LAST_LINE = re.compile(r"(?<=; its last line: ).*", re.S)  # of the user's training, in a benchmark's messages


def scrub(manifest: Record, journal: Journal) -> None:
    """Changes the manifest and the journal in place."""
    mount_points = [mount["point"] for mount in journal.get("mount", [])]
    manifest["command"] = redact_command([str(word) for word in manifest["command"]], mount_points)
    if "imported" in manifest:
        _scrub_import(manifest, journal)
        return
    holders = [*journal.get("mount", []), *(member["topology"] for member in journal.get("member", []))]
    for holder in holders:
        source = str(holder.get("source", ""))
        safe = redact_mount_source(source)
        if str(holder.get("fstype")).startswith("fuse"):
            server = _URL_WITHOUT_SCHEME.match(safe)
            if server:
                safe = server[0] + HIDDEN
        if safe != source:  # a benchmark's policy and caveats repeat it
            _replace(journal, re.compile(re.escape(source)), safe)
    if "bench" in manifest and not manifest.get("redacted"):
        # The training may have printed its environment, which is unknown by now. So none of its lines is safe.
        for record in journal.get("log", []):
            if record.get("output"):
                record["text"] = HIDDEN
        _replace(journal, _LAST_LINE, HIDDEN)


def _scrub_import(manifest: Record, journal: Journal) -> None:
    manifest["imported"]["file"] = redact_url(manifest["imported"]["file"])
    manifest["host"] = redact_url(manifest["host"])
    for series in journal.get("series", []):
        series["host"] = redact_url(series["host"])
        series["labels"] = {name: redact_url(str(value)) for name, value in series["labels"].items()}


def _replace(value: Any, pattern: re.Pattern[str], replacement: str) -> Any:
    """Replaces the pattern in every string inside a value. Lists and dictionaries are changed in place."""
    if isinstance(value, str):
        return pattern.sub(lambda _: replacement, value)
    if isinstance(value, list):
        value[:] = [_replace(item, pattern, replacement) for item in value]
    elif isinstance(value, dict):
        value.update({key: _replace(item, pattern, replacement) for key, item in value.items()})
    return value
