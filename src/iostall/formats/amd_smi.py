"""AMD GPUs, as `amd-smi metric` or `monitor` and `rocm-smi` print them.

    {"gpu_data": [{"gpu": 0, "usage": {"gfx_activity": {"value": 41, "unit": "%"}}, ...}]}
    {"card0": {"GPU use (%)": "0", "VRAM Total Used Memory (B)": "6750208", ...}, "system": {...}}

Keys change between releases. amd-smi's MB are MiB. rocm-smi's "GPU memory use (%)" was activity in old releases and
the share allocated in later ones, so it is not read.
"""

import re
from collections.abc import Iterator
from typing import Any

from iostall.errors import FormatError
from iostall.formats.tool_json import document, number

# For each column: the fields that may hold it, best first, each with the factor from its unit.
FIELDS: dict[str, dict[str, int]] = {
    "busy_percent": dict.fromkeys(
        ["usage.gfx_activity", "usage.gfx_usage", "gfx_activity", "gfx_usage", "gfx", "GPU use (%)"], 1
    ),
    "copy_percent": dict.fromkeys(
        ["usage.umc_activity", "umc_activity", "mem_usage", "GPU Memory Read/Write Activity (%)"], 1
    ),
    "memory_bytes": {
        **dict.fromkeys(["mem_usage.used_vram", "used_vram", "vram_used", "fb_used"], 1 << 20),
        "VRAM Total Used Memory (B)": 1,
    },
    "clock_mhz": {
        **dict.fromkeys(["clock.gfx_0.clk", "clock.gfx.cur_clk", "gfx_0_clk", "gfx_cur_clk", "gfx_clk"], 1),
        **dict.fromkeys(["gfx_clock", "sclk clock speed:"], 1),
    },
    "temperature_celsius": {
        **dict.fromkeys(["temperature.hotspot", "hotspot", "hotspot_temperature", "temperature.edge", "edge"], 1),
        **dict.fromkeys(["Temperature (Sensor junction) (C)", "Temperature (Sensor edge) (C)"], 1),
    },
    "power_milliwatts": {
        **dict.fromkeys(["power.socket_power", "power.average_socket_power", "socket_power", "power_usage"], 1000),
        **dict.fromkeys(["Current Socket Graphics Package Power (W)", "Average Graphics Package Power (W)"], 1000),
    },
}
COLUMNS = tuple(FIELDS)


def parse(text: str) -> dict[str, tuple[int | None, ...]]:
    """Each GPU's values in the order of ``COLUMNS``, by the GPU's number. The text is either tool's JSON."""
    gpus = {}
    for fields in gpus_in(document(text.lstrip("\ufeff"))):
        gpus[str(fields["gpu"])] = tuple(_value(fields, column) for column in COLUMNS)
    if not any(value is not None for values in gpus.values() for value in values):
        raise FormatError("the answer holds no GPU's figures")
    return gpus


def gpus_in(output: Any) -> list[dict[str, Any]]:
    """Each GPU's fields, with its number as ``gpu`` and the names of nested ones joined by dots."""
    if isinstance(output, dict):  # amd-smi: one GPU, or a list under gpu_data
        output = [output] if "gpu" in output else output.get("gpu_data", output)
    if isinstance(output, dict):  # rocm-smi: one key for each card
        cards = {name: card for name, card in output.items() if re.fullmatch(r"card\d+", name)}
        output = [{**card, "gpu": name.removeprefix("card")} for name, card in cards.items() if isinstance(card, dict)]
    records = output if isinstance(output, list) else []
    flat = (dict(_leaves(record, "")) for record in records if isinstance(record, dict))
    return [fields for fields in flat if "gpu" in fields]


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif "value" in value:
            yield prefix + key, value["value"]
        else:
            yield from _leaves(value, f"{prefix}{key}.")


def _value(fields: dict[str, Any], column: str) -> int | None:
    values = (number(fields.get(name), factor) for name, factor in FIELDS[column].items())
    return next((value for value in values if value is not None), None)
