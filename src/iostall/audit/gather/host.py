"""All the facts of one host."""

import dataclasses
import errno
import os
import re
import socket
import sys

from iostall.audit.facts import Gds, Host, Mount
from iostall.audit.gather import network, routes, storage
from iostall.audit.gather.machine import Machine, NoAnswerError, pci_device, read_number
from iostall.errors import IostallError, NotMeasurableError
from iostall.formats import gpu_paths, mountinfo
from iostall.pacing.policy import fingerprint_of
from iostall.system.procfs import KernelFile, read_optional
from iostall.system.topology import describe_topology

_NVIDIA = "0x10de"
_AMD = "0x1002"
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_NOT_DATA = re.compile(r"fuse\.(gvfsd|portal|lxcfs|snapfuse)")
_RESOLVE = """
import os, sys
try:
    real = os.path.realpath(sys.argv[1], strict=True)
    os.statvfs(real)
    sys.stdout.buffer.write(os.fsencode(real))
except OSError as error:
    print(error.errno, end="")
"""
_USERS_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def read_host(machine: Machine, path: str | None, *, ping: bool) -> Host:
    """Without a path, reads every remote mount and the disks of the root file system."""
    real = None
    answers = None
    if path:
        real, answers = _resolve(machine, os.path.abspath(path))
    table = mountinfo.parse(KernelFile(machine.proc / "self/mountinfo").text())
    containing = mountinfo.containing(table, real or "/")
    entries = [containing] if containing else []
    if not real:
        entries += [entry for entry in table if entry.remote and not _NOT_DATA.match(entry.fstype)]
    entries = list({entry.point: entry for entry in entries}.values())
    options = storage.read_options(machine)
    safe_folder = real if answers else None
    mounts = [storage.read_mount(machine, entry, options.get(entry.point, {}), safe_folder) for entry in entries]
    gpus = [
        folder
        for folder in sorted(machine.sys.glob("bus/pci/devices/*"))
        if read_optional(folder / "vendor") in (_NVIDIA, _AMD) and read_optional(folder / "class")[:6] in _GPU_CLASSES
    ]
    has_nvidia = any(read_optional(folder / "vendor") == _NVIDIA for folder in gpus)
    topology = None
    if has_nvidia:
        topology = machine.read_tool("gpu_nodes", gpu_paths.parse_topology, "nvidia-smi", "topo", "-m")
    devices = list(filter(None, map(pci_device, gpus)))
    if topology and topology.numa_nodes:
        gpu_nodes = topology.numa_nodes
    else:
        gpu_nodes = sorted({gpu.numa_node for gpu in devices if gpu.numa_node is not None})
    names = [mount.route.interface for mount in mounts if mount.route]
    fingerprint = fingerprint_of([describe_topology(machine.proc, machine.sys, real or "/")])
    cpus = re.search(r"Cpus_allowed_list:\s*(\S+)", read_optional(machine.proc / "self/status"))
    traffic_class = machine.environment.get("NCCL_IB_TC", "")
    host = Host(
        name=socket.gethostname(),
        path=real,
        client_version=fingerprint.client_version or "",
        links=list(fingerprint.links or ()),
        mounts=[dataclasses.replace(mount, answers=answers) for mount in mounts],
        interfaces=network.read_interfaces(machine, names, topology.nearest_gpu if topology else {}),
        disks=storage.read_disks(machine, entries),
        gpus=devices,
        gpu_nodes=gpu_nodes,
        node_cpus=_node_cpus(machine),
        process_cpus=cpus[1] if cpus else None,
        shm_bytes=_shm_bytes(machine, options.get("/dev/shm")),
        tcp_ecn=read_number(machine.proc / "sys/net/ipv4/tcp_ecn"),
        gds=_gds(machine) if has_nvidia else None,
        collective_devices=network.collective_devices(machine),
        collective_dscp=int(traffic_class) >> 2 if traffic_class.isdecimal() else None,
    )
    mounts = [_probed(machine, host, mount) if ping else mount for mount in host.mounts]
    return dataclasses.replace(host, mounts=mounts, reasons=dict(machine.reasons))


def _node_cpus(machine: Machine) -> dict[str, str]:
    found = {}
    for node in sorted(machine.sys.glob("devices/system/node/node*")):
        if cpus := read_optional(node / "cpulist"):
            found[node.name.removeprefix("node")] = cpus
    return found


def _resolve(machine: Machine, path: str) -> tuple[str, bool]:
    """The path without its symbolic links, and whether its file system answers."""
    try:
        answer = machine.run(sys.executable, "-I", "-S", "-c", _RESOLVE, path)
    except NoAnswerError:
        machine.reasons["answers"] = "it did not answer in time"
        return path, False
    if not answer.isdecimal():
        return answer, True
    if int(answer) in _USERS_ERRORS:
        raise IostallError(f"--path {path}: {os.strerror(int(answer))}")
    machine.reasons["answers"] = os.strerror(int(answer))
    return path, False


def _probed(machine: Machine, host: Host, mount: Mount) -> Mount:
    route = mount.route
    if not route:
        return mount

    def probe() -> int:
        own = next((interface.mtu_bytes for interface in host.stack(mount)), None)
        if not own:
            raise NotMeasurableError(f"the MTU of {route.interface} is not known")
        return routes.probe_mtu(route.server, min(own, route.mtu_bytes or own))

    probed = machine.try_read("probed_mtu_bytes", probe)
    return dataclasses.replace(mount, route=dataclasses.replace(route, probed_mtu_bytes=probed))


def _shm_bytes(machine: Machine, options: dict[str, str] | None) -> int | None:
    """The kernel leaves out a size that is the default, which is half of the memory."""
    if options is None:
        return None
    kibibytes = options.get("size", "").removesuffix("k")
    if kibibytes.isdecimal() and int(kibibytes):
        return int(kibibytes) * 1024
    memory = re.search(r"MemTotal:\s*(\d+)", read_optional(machine.proc / "meminfo"))
    return int(memory[1]) * 512 if memory else None


def _gds(machine: Machine) -> Gds:
    domains = {read_optional(path) for path in machine.sys.glob("kernel/iommu_groups/*/type")}
    return Gds(
        module_loaded=(machine.sys / "module/nvidia_fs").exists(),
        iommu_translates=any(domain.startswith("DMA") for domain in domains) and "identity" not in domains,
        drivers=machine.read_tool("drivers", gpu_paths.parse_gds_drivers, "gdscheck", "-p"),
    )
