"""Recognises a saved output by its content, and reads it."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from iostall.errors import FormatError
from iostall.importers.saved import (
    amd,
    benchmarks,
    fio_runs,
    iostat,
    iperf3,
    kernel,
    lctl,
    nfsiostat,
    nvidia,
    profiler,
    prometheus,
    sacct,
    sar,
    switch_json,
    switch_text,
    table,
    vmstat,
)
from iostall.importers.saved.clock import TIME, Clock
from iostall.importers.saved.readings import Readings
from iostall.importers.saved.terminal_log import dated_pieces, is_cut_short, sections

_HEAD_CHARACTERS = 1 << 20  # a format is recognised from this much of the start
_DATE_OUTPUT_CHARACTERS = 999
# What a parser may raise on a file that only resembles its format.
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, csv.Error)


@dataclass(frozen=True)
class Format:
    name: str
    signature: str  # a pattern, in which ^ is the start of a line's text
    read: Callable[[str, Readings], None]
    is_snapshot: bool = False  # it has no times of its own, so a line from `date` above it gives one


# The first format that matches is taken, so the looser signatures come last.
_FORMATS = (
    Format("iostat", r'"sysstat"\s*:', iostat.read_json),
    Format("fio", r'"fio version"\s*:', fio_runs.read_json),
    Format("pytorch-profiler", r'"traceEvents"\s*:|"ph"\s*:\s*"X"', profiler.read),
    Format("iperf3", r'"test_start"\s*:|"version"\s*:\s*"iperf', iperf3.read_json),
    Format("prometheus", r'"resultType"\s*:|"errorType"\s*:', prometheus.read_json),
    Format("sacct", r'"job_id"\s*:', sacct.read_json),
    Format("amd-smi", r'"card\d+"\s*:|"gpu_data"\s*:|"gpu"\s*:\s*\d', amd.read_json, is_snapshot=True),
    Format("nvme-smart", r'"data_units_read"\s*:', kernel.read_smart, is_snapshot=True),
    Format("rdma-statistic", r'"rx_write_requests"\s*:', kernel.read_rdma_json, is_snapshot=True),
    Format(
        "switch",
        r'"(ROW_interface|ROW_module|interfaceCounters|intfQueueCounters|inOctets)"',
        switch_json.read,
        is_snapshot=True,
    ),
    Format("nvidia-smi", r"<nvidia_smi_log>", nvidia.read_xml),
    Format("prometheus", r'^# (HELP|TYPE) \w|^[a-zA-Z_:][\w:]* ?\{\w+ ?= ?"', prometheus.read_text, is_snapshot=True),
    Format("sar", r"^# hostname;interval;timestamp", sar.read_sadf),
    Format("iostat", r"^avg-cpu:|^Device:? .*\b(tps|r/s)\b|^(tps|r/s) .* Device$", iostat.read),
    Format("sar", rf"^{TIME} .*( %idle|[a-z]/s\b| tps | kbmemfree| runq-sz| %s[a-z]+-10| LINUX RESTART)", sar.read),
    Format("vmstat", r"\br +b +swpd ", vmstat.read),
    Format("nfsiostat", r"\brpc bklog\b", nfsiostat.read),
    Format("nvidia-smi", r"^#.{0,30}\bgpu,? .*\b(pwr|sm|fb|rxpci|pviol|pclk)\b", nvidia.read_dmon),
    Format("nvidia-smi", nvidia.CSV_HEADER.pattern, nvidia.read_csv, is_snapshot=True),
    Format("nvidia-smi", r"^\| NVIDIA-SMI \d", nvidia.read_table, is_snapshot=True),
    Format("dcgmi", r"^# ?(Entity|GPU) +[A-Z]{4}", nvidia.read_dcgmi),
    Format(
        "amd-smi",
        r"^(timestamp,)?(gpu|device),.*(gfx|vram|socket_power|GPU use|\(Sensor)",
        amd.read_csv,
        is_snapshot=True,
    ),
    Format("nccl-tests", r"\balgbw +busbw\b", benchmarks.read_nccl, is_snapshot=True),
    Format("perftest", r"#bytes +#iterations", benchmarks.read_perftest, is_snapshot=True),
    Format("gdsio", r"IoType: \w+ XferType:", benchmarks.read_gdsio, is_snapshot=True),
    Format("fio", r": \(groupid=\d+, jobs=\d+\): err=", fio_runs.read_text),
    Format("fio", r"^fio: ", fio_runs.read_json),
    Format("iperf3", r"^\[ ID\](\[Role\])? Interval", iperf3.read_text, is_snapshot=True),
    Format("sacct", r"^(?i:(?=.*\b(JobName|State|Start|End|Elapsed)\b).*\bJobID(Raw)?\b)", sacct.read),
    Format("mountstats", r"^device \S+ mounted on \S+ with fstype", kernel.read_mountstats, is_snapshot=True),
    Format("lustre", r"^snapshot_time|^import:$", lctl.read, is_snapshot=True),
    Format("nvidia-fs", r"^NVFS statistics", kernel.read_nvidia_fs, is_snapshot=True),
    Format("gds-stats", r"^GPU \d+.{0,80} Read: .*posix=", kernel.read_cufile, is_snapshot=True),
    Format("net-dev", r"^Inter-\|| face \|bytes", kernel.read_net_dev, is_snapshot=True),
    Format("net-snmp", r"^(Tcp|TcpExt): [A-Z]", kernel.read_snmp, is_snapshot=True),
    Format("pressure", r"^some avg10=", kernel.read_pressure, is_snapshot=True),
    Format("rdma-statistic", r"^link \S+/\d+\s+(?!state|subnet)[a-z]\w+ \d", kernel.read_rdma, is_snapshot=True),
    Format("diskstats", r"^\d+\s+\d+\s+[A-Za-z]\S*(\s+\d+){11}", kernel.read_diskstats, is_snapshot=True),
    Format(
        "switch",
        r"^[A-Za-z][\w/.:-]*\d is (up|down|administratively)\b|^(Port|IFACE|QUEUE) .*"
        r"(RxPPP|RxPfc|PFC0|TxQ|RX_OK|STORM|RX Pause|FCS|Octets|Discards)|QOS GROUP \d+ +\||^[rt]x-pfc-stats"
        r"|^Total Rx PFC Frames",
        switch_text.read,
        is_snapshot=True,
    ),
    Format(
        "ethtool",
        r"^NIC statistics:|^no stats available|^\w*[rt]x\d*_[\w.]+: \d+$",
        kernel.read_ethtool,
        is_snapshot=True,
    ),
)
_CSV = Format("csv", "", table.read)
_BARE_METRICS = Format(
    "prometheus", r"\A\s*[a-zA-Z][a-zA-Z\d]*_[\w:]+ [-+.\deE]+( \d+)?$", prometheus.read_text, is_snapshot=True
)
_AUDITED = (
    r"^(interface \S+$|hostname \S+$|nv set |net add |iface \S|policy-map |qos (profile|map)|!Command|system qos)"
    r"|^Type \S+ policy-maps|^GPU0\s+GPU1\b|\bCPU Affinity\b"
    r"|\"(PORT|PORT_QOS_MAP|DEVICE_METADATA|WRED_PROFILE|BUFFER_POOL)[\"|]"
)


def read(text: str, clock: Clock, path: str = "") -> tuple[str, Readings]:
    """The format's name and the readings. The outputs of several commands give their names joined by "+".

    The path stands in for a command that was not saved: a copy of Lustre's tree names its targets only there.
    """
    last = text[text.rfind("\n") + 1 :]
    whole_lines = text[: len(text) - len(last)]
    if not is_cut_short(text):
        try:
            name, readings = _read(text, clock, path)
        except FormatError:
            if not whole_lines or not last.strip():
                raise
        else:
            if last[-1:].isdecimal():
                readings.note("its last line has no line end; if the file was cut off, the last number is wrong")
            return name, readings
    name, readings = _read(whole_lines, clock, path)
    readings.note("its last line is cut off, and was left out")
    return name, readings


def _read(text: str, clock: Clock, path: str) -> tuple[str, Readings]:
    out = Readings(clock)
    names = []
    skipped = []  # the commands whose output is of no known format
    moment = None  # the time that `date` last printed
    for section in sections(text):
        out.host = section.host
        out.command = section.command or path
        found = _recognise(section.text[:_HEAD_CHARACTERS])
        if found is None:
            if printed := _printed_date(section.text, clock):
                moment = printed
            elif section.command and section.text.strip():
                skipped.append(section.command)
            continue
        names.append(found.name)
        pieces = dated_pieces(section.text, clock) if found.is_snapshot else [(None, section.text)]
        for stamp, piece in pieces:
            moment = stamp or moment
            if piece is section.text or _matches(found, piece[:_HEAD_CHARACTERS]):
                out.at(moment if found.is_snapshot else None)
                _read_piece(found, piece, out)
    if not names:
        raise FormatError(_explain_unrecognised(text))
    if not (out.series or out.notes or any(event.details for event in out.events)):
        raise FormatError(f"it looks like {names[0]} output, but no whole row of figures was found in it")
    if skipped:
        program = re.split(r"[\s=]", skipped[0])[0]  # its arguments may hold secrets
        out.note(f"the output of `{program}` is of no known kind, and was left out")
    return "+".join(dict.fromkeys(names)), out


def _printed_date(text: str, clock: Clock) -> float | None:
    """The last date in a short output, such as that of `date`."""
    if len(text) >= _DATE_OUTPUT_CHARACTERS:
        return None
    dates = [stamp for stamp, _ in dated_pieces(text, clock) if stamp]
    return dates[-1] if dates else None


def _recognise(head: str) -> Format | None:
    lines = _unindented(head)
    for candidate in _FORMATS:
        if re.search(candidate.signature, lines, re.M):
            return candidate
    if table.recognises(head):
        return _CSV
    if _matches(_BARE_METRICS, head):
        return _BARE_METRICS
    return None


def _matches(file_format: Format, head: str) -> bool:
    return bool(re.search(file_format.signature, _unindented(head), re.M))


def _unindented(head: str) -> str:
    return "\n".join(line.strip() for line in head.split("\n"))


def _read_piece(file_format: Format, text: str, out: Readings) -> None:
    try:
        file_format.read(text, out)
    except _PARSE_ERRORS as error:
        raise FormatError(
            f"it looks like {file_format.name} output, but is cut off or of an unknown form: {error!r}"
        ) from None


def _explain_unrecognised(text: str) -> str:
    head = _unindented(text[:_HEAD_CHARACTERS]).strip()
    if not head:
        return "it is empty"
    if re.search(_AUDITED, head, re.M):
        return "it describes a configuration or a topology, and holds no counters; `iostall audit` reads those"
    first_line = head.partition("\n")[0][:60]
    if re.match(r"\d{4}/\d\d/\d\d [\d:.]+, ", first_line):
        return "it looks like nvidia-smi's CSV without its header; put the names given to --query-gpu on a first line"
    return (
        f"it is no output that iostall knows, and no CSV with a header and a column of times; it begins {first_line!r}"
    )
