"""`nvidia-smi --query-gpu --format=csv`, `nvidia-smi dmon`, `nvidia-smi -q -x` and `dcgmi dmon`.

    timestamp, index, utilization.gpu [%], memory.used [MiB]
    2024/03/15 13:57:59.791, 0, 98 %, 7310 MiB

Their times have no zone. Columns and tags vary by driver.
"""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from iostall.errors import FormatError
from iostall.formats.saved.gpu_fields import add_gpu
from iostall.formats.saved.readings import Readings

_IDENTITY = ("index", "pci.bus_id", "uuid", "serial")
_NOT_MEASURES = re.compile(r"version|serial|^name$|^pci\.(?![rt]x_util|pci_gpu_link|replay)|_id$|number$|^supported_")
_LOG = re.compile(r"<nvidia_smi_log>.*?(?:</nvidia_smi_log>|\Z)", re.S)


def read_csv(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        # nvidia-smi puts a space after each separator, so a comma without one is the locale's.
        cells = [cell.strip(' "') for cell in re.split(r", |[;\t]" if re.search(r", |[;\t]", line) else ",", line)]
        if len(cells) >= len(header) and re.search(r"\b(utilization|memory|power|clocks|temperature)\.[a-z]", line):
            header = [re.sub(r" ?\[.*\]", "", cell) for cell in cells]
        elif len(cells) == len(header):
            row = dict(zip(header, cells, strict=True))
            gpu = next((row[name] for name in _IDENTITY if name in row), "0")
            if "timestamp" in row:
                if not (moment := out.clock.moment(row["timestamp"])):
                    continue
                out.at(moment)
            add_gpu(out, {n: c for n, c in row.items() if n != "index" and not _NOT_MEASURES.search(n)}, {"gpu": gpu})
    if header and not set(_IDENTITY) & set(header):
        out.note("no column tells GPUs apart, so all rows count as GPU 0; add index to --query-gpu")


def read_dmon(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        cells = line.replace("#", " ").replace(", ", " ").split()
        if "gpu" in cells[:3]:
            header = cells
        elif len(cells) == len(header) and "#" not in line:
            row = dict(zip(header, cells, strict=True))
            date, time, gpu = row.pop("Date", ""), row.pop("Time", ""), row.pop("gpu")
            if gpu.isdecimal():
                out.at(out.clock.moment(f"{date} {time}"))
                add_gpu(out, row, {"gpu": gpu})


def read_dcgmi(text: str, out: Readings) -> None:
    header: list[str] = []
    for line in text.splitlines():
        if found := re.match(r"\s*# ?(?:Entity|GPU)\s(.*)", line):
            header = found[1].split()
        elif (row := re.match(r"\s*(?:GPU(-[A-Z]+)? +)?(\d+)\s(.*)", line)) and len(row[3].split()) == len(header):
            labels = {"gpu": f"{(row[1] or '')[1:]}{row[2]}"}
            add_gpu(out, dict(zip(header, row[3].split(), strict=True)), labels)


def read_xml(text: str, out: Readings) -> None:
    """Only the root element is parsed, so no DTD is fetched and no entity is expanded."""
    for log in _LOG.findall(text):
        if not log.endswith("</nvidia_smi_log>"):
            out.note("its XML is cut off; the GPUs before the cut were read")
            log = "".join(log.rpartition("</gpu>")[:2] if "</gpu>" in log else "<nvidia_smi_log>") + "</nvidia_smi_log>"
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
