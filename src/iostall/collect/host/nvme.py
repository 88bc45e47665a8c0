"""NVMe and NVMe over Fabrics, from /sys/class/nvme, debugfs and the drive's SMART log.

    nvme0/{state,transport,queue_count,sqsize}      live, tcp, 9, 1023
    nvme0/nvme0n1/inflight                          reads and writes that the driver holds

``queue_count`` includes the admin queue, and ``sqsize`` is the depth less 1. With native multipath, controller 1's path
to nvme0n1 is a hidden disk, nvme0c1n1.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from iostall.collect.host.source import AbsentError, Source, UnavailableError, Values, known_sum
from iostall.errors import FormatError
from iostall.formats import nvme
from iostall.system import commands
from iostall.system.procfs import KernelFile, listed, read_number, read_optional

_CONTROLLER = re.compile(r"nvme\d+")
_DISK = re.compile(r"(nvme\d+)(?:c\d+)?(n\d+)")
_SMART_COMMANDS = {"nvme": "smart-log --output-format=json", "smartctl": "--json --attributes"}


@dataclass(frozen=True)
class _Controller:
    name: str
    folder: str
    disks: dict[str, str]  # for each disk, the folder of this controller's path to it

    def text(self, attribute: str) -> str:
        return read_optional(f"{self.folder}/{attribute}")


def _subsystems(sys: Path) -> dict[str, list[_Controller]]:
    """The controllers of one subsystem are paths to the same disks."""
    controllers = f"{sys}/class/nvme"
    subsystems = f"{sys}/class/nvme-subsystem"
    places = {name: (name, f"{controllers}/{name}") for name in listed(controllers)}
    for subsystem in listed(subsystems):
        names = filter(_CONTROLLER.fullmatch, listed(f"{subsystems}/{subsystem}"))
        places |= {name: (subsystem, f"{subsystems}/{subsystem}/{name}") for name in names}
    found: dict[str, list[_Controller]] = {}
    for name, (subsystem, folder) in places.items():
        matches = filter(None, map(_DISK.fullmatch, listed(f"{controllers}/{name}")))
        disks = {match[1] + match[2]: f"{controllers}/{name}/{match[0]}" for match in matches}
        controller = _Controller(name, folder, disks)
        if controller.disks or controller.text("cntrltype") in ("io", ""):  # not a discovery controller
            found.setdefault(subsystem, []).append(controller)
    if not found:
        raise AbsentError("no NVMe controller")
    return found


def _controllers(sys: Path) -> list[_Controller]:
    return [controller for controllers in _subsystems(sys).values() for controller in controllers]


def _in_flight(disk: str) -> int | None:
    return known_sum(int(word) for word in read_optional(f"{disk}/inflight").split() if word.isdecimal())


class Nvme(Source):
    """One entity for each disk, over all its paths. A subsystem that shows no disk is an entity itself."""

    table = "nvme"
    columns = ("in_flight_commands", "capacity_commands", "queues", "paths", "paths_down")
    gauges = columns
    period_seconds = 1.0

    def __init__(self, sys: Path) -> None:
        self._sys = sys
        self._paths: dict[str, list[_Controller]] = {}

    def read(self) -> dict[str, Values]:
        paths = {}
        for subsystem, controllers in _subsystems(self._sys).items():
            disks = sorted({disk for controller in controllers for disk in controller.disks})
            for disk in disks or [subsystem]:
                paths[disk] = controllers
        self._paths = paths
        return {disk: self._read(disk, controllers) for disk, controllers in self._paths.items()}

    def describe(self, key: str) -> dict[str, object]:
        controllers = self._paths[key]
        transports = sorted({controller.text("transport") for controller in controllers} - {""})
        names = [controller.name for controller in controllers]
        return {"name": key, "transport": ",".join(transports) or None, "controllers": names}

    @staticmethod
    def _read(disk: str, controllers: list[_Controller]) -> Values:
        down = 0
        sizes = []
        for controller in controllers:
            access = read_optional(f"{controller.disks[disk]}/ana_state") if disk in controller.disks else ""
            is_down = controller.text("state") != "live" or access == "persistent-loss"
            if is_down:
                down += 1
            count = read_number(f"{controller.folder}/queue_count")
            size = read_number(f"{controller.folder}/sqsize")
            if count and size:
                is_usable = not is_down and access != "inaccessible"  # a standby path is inaccessible, but not down
                sizes.append((count - 1 if is_usable else 0, size + 1))
        return (
            known_sum(_in_flight(controller.disks[disk]) for controller in controllers if disk in controller.disks),
            known_sum(queues * depth for queues, depth in sizes),
            known_sum(queues for queues, _ in sizes),
            len(controllers),
            down,
        )


class NvmeQueues(Source):
    """Each hardware queue. The kernel walks every tag to list a queue's requests, so idle disks are skipped."""

    table = "nvme_queues"
    columns = nvme.QUEUE_COLUMNS
    gauges = columns
    period_seconds = 5.0
    is_sparse = True

    def __init__(self, sys: Path) -> None:
        self._sys = sys

    def read(self) -> dict[tuple[str, str], Values]:
        controllers = _controllers(self._sys)
        debugfs = self._sys / "kernel/debug/block"
        try:
            os.listdir(debugfs)
        except OSError as error:
            raise PermissionError("the backlog of each queue is in debugfs, which root must mount and read") from error
        readings: dict[tuple[str, str], Values] = {}
        for controller in controllers:
            for disk, folder in controller.disks.items():
                path = debugfs / os.path.basename(folder)
                is_idle = _in_flight(folder) == 0 and controller.text("state") == "live"
                for queue in (name for name in listed(path) if name.startswith("hctx")):
                    name = queue[4:] if path.name == disk else f"{controller.name}/{queue[4:]}"
                    with contextlib.suppress(FileNotFoundError):  # a reset recreates the queues
                        readings[disk, name] = (0, 0, 0) if is_idle else _read_queue(path / queue)
        return readings

    def describe(self, key: tuple[str, str]) -> dict[str, object]:
        return {"name": key[0], "queue": key[1]}


def _read_queue(folder: Path) -> Values:
    return nvme.parse_queue(KernelFile(folder / "busy").text(), KernelFile(folder / "dispatch").text())


class NvmeSmart(Source):
    """The SMART log of local drives. An array behind a fabric has its own monitoring, and is sent no commands."""

    table = "nvme_smart"
    columns = nvme.SMART_COLUMNS
    gauges = ("critical_warning", "temperature_celsius", "spare_percent", "used_percent")
    period_seconds = 60.0

    def __init__(self, sys: Path) -> None:
        self._sys = sys

    def read(self) -> dict[str, Values]:
        local = [controller for controller in _controllers(self._sys) if controller.text("transport") == "pcie"]
        if not local:
            raise AbsentError("no local NVMe drive")
        if os.geteuid():
            raise PermissionError("only root may ask a drive for its SMART log")
        command = _smart_command()
        readings: dict[str, Values] = {}
        problem: Exception = UnavailableError("no drive is live")
        for name in (controller.name for controller in local if controller.text("state") == "live"):
            try:
                readings[name] = nvme.parse_smart(commands.output_of(*command, f"/dev/{name}"))
            except (FormatError, TimeoutError) as error:
                problem = UnavailableError(f"{name}: {error}")
        if not readings:
            raise problem
        return readings

    def describe(self, key: str) -> dict[str, object]:
        return {"name": key}


def _smart_command() -> list[str]:
    for name, arguments in _SMART_COMMANDS.items():
        if program := commands.find(name):
            return [program, *arguments.split()]
    raise UnavailableError("neither nvme-cli nor smartctl is installed")
