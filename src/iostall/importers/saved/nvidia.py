"""`nvidia-smi`: its table, `--query-gpu --format=csv`, `dmon` and `-q -x`; and `dcgmi dmon`.

    timestamp, index, utilization.gpu [%], memory.used [MiB]
    2024/03/15 13:57:59.791, 0, 98 %, 7310 MiB

Their times have no zone. Columns and tags vary by driver.
"""

import csv
import re
from collections.abc import Iterator
from itertools import pairwise
from xml.etree import ElementTree

from iostall.errors import FormatError
from iostall.importers.saved.gpu_fields import add_gpu
from iostall.importers.saved.readings import Readings

CSV_HEADER = re.compile(
    r"(?i:\b(utilization\.(gpu|memory)|memory\.used|power\.draw|temperature\.gpu|clocks\.(cur|sm)"
    r"|clocks_(event|throttle)_reasons\.\w+ *(,|$)))"
)

_IDENTITY = ("index", "pci.bus_id", "uuid", "serial")
_NOT_MEASURES = re.compile(
    r"version|serial|^(name|index)$|^pci\.(?![rt]x_util|pci_gpu_link|replay)|_id$|number$|^supported_"
)
_TABLE_GPU = re.compile(r"\| +(\d+) +[^|]+\| +[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:")
_TABLE_FIGURES = re.compile(
    r"\| *\S+ +(?P<temp>\S+) +\S+ +(?P<pwr>\S+) / +\S+ *\| *(?P<fb>\S+)(?: / +\S+)? *\| *(?P<sm>\S+) "
)
_LOG = re.compile(r"<nvidia_smi_log>.*?(?:</nvidia_smi_log>|\Z)", re.S)


def read_csv(text: str, out: Readings) -> None:
    header: list[str] = []
    separator = ","
    for line in text.splitlines():
        if CSV_HEADER.search(line):
            separator = max(",;\t", key=line.count)
            header = [re.sub(r" ?\[.*\]", "", cell).lower() for cell in _cells(line, separator)]
            continue
        cells = _cells(line, separator)
        if len(cells) > len(header):
            cells = line.strip().split(", ")  # a comma with no space after it is the locale's
        if len(cells) == len(header):
            _add_csv_row(out, dict(zip(header, cells, strict=True)))
        elif header and len(cells) > 1:
            out.note("some of its rows do not have the header's cells, and were left out")
    if not set(_IDENTITY) & set(header):
        out.note("no column tells GPUs apart, so all rows count as GPU 0; add index to --query-gpu")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for row in csv.reader([line], delimiter=separator, skipinitialspace=True) for cell in row]


def _add_csv_row(out: Readings, row: dict[str, str]) -> None:
    column = next((name for name in ("timestamp", "time") if name in row), None)
    if column:
        moment = out.clock.moment(row.pop(column))
        if not moment:
            return
        out.at(moment)
    labels = {"gpu": next((row[name] for name in _IDENTITY if name in row), "0")}
    add_gpu(out, {name: cell for name, cell in row.items() if not _NOT_MEASURES.search(name)}, labels)


def read_table(text: str, out: Readings) -> None:
    """What nvidia-smi prints by default. A GPU's figures are on the line below its number, and go by dmon's names."""
    for above, line in pairwise(map(str.strip, text.splitlines())):
        gpu = _TABLE_GPU.match(above)
        if not gpu:
            continue
        if figures := _TABLE_FIGURES.match(line):
            add_gpu(out, figures.groupdict(), {"gpu": gpu[1]})


def read_dmon(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        cells = line.replace("#", " ").replace(", ", " ").split()
        if "gpu" in cells[:3]:
            header = cells
        elif len(cells) == len(header) and "#" not in line:
            row = dict(zip(header, cells, strict=True))
            date = row.pop("Date", "")
            time = row.pop("Time", "")
            gpu = row.pop("gpu")
            if gpu.isdecimal():
                out.at(out.clock.moment(f"{date} {time}"))
                add_gpu(out, row, {"gpu": gpu})


def read_dcgmi(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        if found := re.match(r"\s*# ?(?:Entity|GPU)\s(.*)", line):
            header = found[1].split()
        elif row := re.match(r"\s*(?:GPU(?:-([A-Z]+))? +)?(\d+)\s(.*)", line):
            entity_type = row[1] or ""  # I for a MIG instance, for example
            cells = row[3].split()
            if len(cells) == len(header):
                add_gpu(out, dict(zip(header, cells, strict=True)), {"gpu": entity_type + row[2]})


def read_xml(text: str, out: Readings) -> None:
    """Only the root element is parsed, so no DTD is fetched and no entity is expanded."""
    for log in _LOG.findall(text):
        if not log.endswith("</nvidia_smi_log>"):
            out.note("its XML is cut off; the GPUs before the cut were read")
            before, last_gpu_end, _ = log.rpartition("</gpu>")
            log = before + last_gpu_end if last_gpu_end else "<nvidia_smi_log>"
            log += "</nvidia_smi_log>"
        try:
            root = ElementTree.fromstring(log)
        except ElementTree.ParseError as error:
            raise FormatError(f"its XML is damaged: {error}") from None
        out.at(out.clock.moment(root.findtext("timestamp", "")))
        for index, gpu in enumerate(root.findall("gpu")):
            cells = {name: cell for name, cell in _leaves(gpu, "") if not _NOT_MEASURES.search(name)}
            add_gpu(out, cells, {"gpu": str(index)})


def _leaves(element: ElementTree.Element, prefix: str) -> Iterator[tuple[str, str]]:
    for child in element:
        if not len(child):
            yield prefix + child.tag, (child.text or "").strip()
        elif child.tag not in ("processes", "accounted_processes", "mig_devices"):
            yield from _leaves(child, f"{prefix}{child.tag}.")
