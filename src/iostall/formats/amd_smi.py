"""AMD GPUs, as `amd-smi metric` (JSON or CSV) and `rocm-smi --json` print them.

    {"gpu_data": [{"gpu": 0, "usage": {"gfx_activity": {"value": 41, "unit": "%"}}, ...}]}
    {"card0": {"GPU use (%)": "0", "VRAM Total Used Memory (B)": "6750208", ...}, "system": {...}}

Keys change between releases. amd-smi's MB are MiB. rocm-smi's "GPU memory use (%)" was activity in old releases and
the share allocated in later ones, so it is not read.
"""

import re

from iostall.errors import FormatError
from iostall.formats.tool_json import document, first_number

# For each column: the places where it may be, and the factor from their unit.
_PLACES = {
    "busy_percent": [("usage>gfx_activity|usage>gfx_usage|gfx_activity|gfx_usage|GPU use (%)", 1)],
    "copy_percent": [("usage>umc_activity|umc_activity|mem_usage|GPU Memory Read/Write Activity (%)", 1)],
    "memory_bytes": [("mem_usage>used_vram|used_vram|fb_used", 1 << 20), ("VRAM Total Used Memory (B)", 1)],
    "clock_mhz": [("clock>gfx_0>clk|clock>gfx>cur_clk|gfx_0_clk|gfx_cur_clk|sclk clock speed:", 1)],
    "temperature_celsius": [
        ("temperature>hotspot|temperature>edge|hotspot|edge", 1),
        ("Temperature (Sensor junction) (C)|Temperature (Sensor edge) (C)", 1),
    ],
    "power_milliwatts": [
        ("power>socket_power|power>average_socket_power|socket_power", 1000),
        ("Current Socket Graphics Package Power (W)|Average Graphics Package Power (W)", 1000),
    ],
}
COLUMNS = tuple(_PLACES)

_CELL_END = re.compile(r",(?![^\[\]]*\])")  # early releases leave lists unquoted: 0,98,[0, 0],363


def parse(text: str) -> dict[str, tuple[int | None, ...]]:
    """By the GPU's number."""
    text = text.lstrip("\ufeff")
    records = _from_csv(text) if text.startswith("gpu,") else _from_json(text)
    gpus = {name: tuple(_value(record, column) for column in COLUMNS) for name, record in records.items()}
    if not any(value is not None for values in gpus.values() for value in values):
        raise FormatError("the answer holds no GPU's figures")
    return gpus


def _from_json(text: str) -> dict[str, object]:
    whole = document(text)
    if isinstance(whole, dict):
        whole = [whole] if "gpu" in whole else whole.get("gpu_data", whole)
    if isinstance(whole, dict):
        return {name[4:]: record for name, record in whole.items() if re.fullmatch(r"card\d+", name)}
    records = whole if isinstance(whole, list) else []
    return {str(record["gpu"]): record for record in records if isinstance(record, dict) and "gpu" in record}


def _from_csv(text: str) -> dict[str, object]:
    header, *rows = (_CELL_END.split(line.strip()) for line in text.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows if len(row) == len(header)}


def _value(record: object, column: str) -> int | None:
    values = (first_number(record, places, factor) for places, factor in _PLACES[column])
    return next((value for value in values if value is not None), None)
