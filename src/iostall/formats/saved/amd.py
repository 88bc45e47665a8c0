"""`rocm-smi` and `amd-smi metric` or `monitor`, with --json or --csv.

    {"card0": {"GPU use (%)": "98", "VRAM Total Used Memory (B)": "6750208"}}
    [{"gpu": 0, "usage": {"gfx_activity": {"value": 98, "unit": "%"}}}]

Values may be strings, and the keys' wording changes between releases.
"""

import csv
import re
from collections.abc import Iterator
from typing import Any

from iostall.formats.saved.cells import documents
from iostall.formats.saved.gpu_fields import add_gpu
from iostall.formats.saved.readings import Readings

_NOT_MEASURES = re.compile(r"version|serial|\bID\b|^Card |Topology|^\d+$|^(gpu|device|timestamp)$", re.I)


def read_json(text: str, out: Readings) -> None:
    for document in documents(text, out.notes):
        gpus = document.get("gpu_data", document) if isinstance(document, dict) else document
        if isinstance(gpus, dict):
            gpus = [gpus] if "gpu" in gpus else [{"gpu": n, **card} for n, card in gpus.items() if n.startswith("card")]
        for gpu in gpus:
            _add(out, dict(_leaves(gpu, "")))


def read_csv(text: str, out: Readings) -> None:
    header: list[str] = []
    # Early releases print a list, commas and all, in one unquoted cell.
    for cells in csv.reader(re.sub(r"\[[^][\n]*\]", "N/A", text).splitlines()):
        if {"gpu", "device"} & set(cells[:2]):
            header = cells
        elif len(cells) == len(header) > 1:
            _add(out, dict(zip(header, cells, strict=True)))


def _add(out: Readings, fields: dict[str, Any]) -> None:
    if "timestamp" in fields:
        out.at(out.clock.moment(str(fields["timestamp"])))
    labels = {"gpu": str(fields.get("gpu", fields.get("device", 0))).removeprefix("card")}
    add_gpu(out, {name: cell for name, cell in fields.items() if not _NOT_MEASURES.search(name)}, labels)


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif "value" in value:
            yield prefix + key, value["value"]
        else:
            yield from _leaves(value, f"{prefix}{key}.")
