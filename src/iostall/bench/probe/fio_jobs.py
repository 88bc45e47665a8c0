"""The fio jobs that equal a probe's points: a file for the user to run, and fio as the probe's own engine."""

import re
import subprocess
from dataclasses import asdict

from iostall.bench.probe.result import Point
from iostall.errors import FormatError
from iostall.formats import fio
from iostall.system.channel import Message, StoppedError
from iostall.system.child_task import die_with_parent

FILES = 8


def job_file(path: str, points: list[Point], size_bytes: int, seconds: float, direct: bool) -> str:
    """The text of a fio job file for the points. It makes files of its own, and its last job removes them."""
    # fio expands variables in a value, runs what looks like arithmetic through bc, and splits at colons.
    plain = re.fullmatch(r"/[\w./+@,-]*", path, re.A)
    lines = ["; The points of one `iostall probe`. Run it with: fio probe.fio", "[global]"]
    lines.append(f"directory={path}" if plain else "; Run it in the folder to test, whose name fio would misread.")
    lines += ["filename_format=iostall-probe.$filenum", f"size={size_bytes}", *_common(seconds, direct)]
    for point in points:
        lines += ["", *_section(point.operation, point.request_bytes, point.depth, direct)]
    lines += ["", "[remove-the-files]", "stonewall", "rw=read", "time_based=0", "number_ios=1", "unlink=1"]
    return "\n".join(lines) + "\n"


def measure(folder: str, operation: str, request_bytes: int, depth: int, seconds: float, direct: bool) -> Message:
    """Run fio on the files that are in ``folder`` already. It may hang, so call it in a child process."""
    lines = ["[global]", "filename_format=$filenum", "allow_file_create=0", *_common(seconds, direct)]
    job = "\n".join([*lines, *_section(operation, request_bytes, depth, direct), ""])
    done = subprocess.run(
        ["fio", "--output-format=json", "-"],
        input=job,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=die_with_parent,
    )
    try:
        found = fio.parse(done.stdout)
    except FormatError as error:
        raise StoppedError(str(error)) from None
    if not found:
        raise StoppedError("fio moved no data")
    return asdict(found[0])


def _common(seconds: float, direct: bool) -> list[str]:
    return [
        f"nrfiles={FILES}",
        "file_service_type=random",
        f"direct={int(direct)}",
        f"ioengine={'libaio' if direct else 'psync'}",  # without direct I/O, libaio keeps one request in flight
        f"runtime={max(1, round(seconds * 1000))}ms",
        *("time_based", "thread", "group_reporting", "norandommap", "randrepeat=0", "refill_buffers"),
    ]


def _section(operation: str, request_bytes: int, depth: int, direct: bool) -> list[str]:
    name = f"[{operation}-{request_bytes // 1024}k-depth{depth}]"
    lines = [
        name,
        "stonewall",
        f"rw=rand{operation}",
        f"bs={request_bytes}",
        f"{'iodepth' if direct else 'numjobs'}={depth}",
    ]
    if operation == "write":
        lines.append("sync=1")
    return lines
