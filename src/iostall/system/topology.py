"""How a host is connected to its peers and to one mount, from /proc and /sys alone."""

import os
import re
from pathlib import Path
from typing import Any

from iostall.formats import mountinfo
from iostall.formats.addresses import redact_mount_source
from iostall.system.links import describe_interface, describe_rdma_port, read_shaped_rates
from iostall.system.procfs import KernelFile, read_optional

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
_CLIENT_VERSIONS = {"lustre": "fs/lustre/version", "beegfs": "module/beegfs/version", "nfs": "module/sunrpc/version"}


def describe_topology(proc: Path, sys: Path, real_path: str) -> dict[str, Any]:
    """``real_path`` has no symbolic links."""
    mount = mountinfo.containing(mountinfo.parse(KernelFile(proc / "self/mountinfo").text()), real_path)
    fstype = mount.fstype if mount else "unknown"
    module_version = read_optional(sys / _CLIENT_VERSIONS.get(fstype.rstrip("4"), f"module/{fstype}/version"))
    kernel = f"Linux {os.uname().release}"
    return {
        "mount": mount.point if mount else "/",
        "fstype": fstype,
        "source": redact_mount_source(mount.source) if mount else "",
        "remote": bool(mount and mount.remote),
        "in_memory": bool(mount and not mount.is_storage),
        "client_version": f"{module_version}, {kernel}" if module_version else kernel,
        "links": links(proc, sys),
    }


def links(proc: Path, sys: Path) -> list[dict[str, Any]]:
    """The interfaces that have a route, and the RDMA ports that are active."""
    routed = {line.split()[0] for line in KernelFile(proc / "net/route").text().splitlines()[1:]}
    shaped_rates = read_shaped_rates()
    found = []
    for name in sorted(routed):
        folder = sys / "class/net" / name
        if name != "lo" and not (folder / "bridge").exists():
            mtu = read_optional(folder / "mtu")
            interface = describe_interface(sys, name, shaped_rates)
            found.append({**interface, "mtu": int(mtu) if mtu.isdecimal() else None, **_pcie(folder / "device")})
    for port in sorted(sys.glob("class/infiniband/*/ports/*")):
        if "ACTIVE" in read_optional(port / "state"):
            found.append({**describe_rdma_port(port), **_pcie(port.parents[1] / "device")})
    return found


def _pcie(device: Path) -> dict[str, object]:
    """Devices below one root port share its lanes to the CPU."""
    gigatransfers = read_optional(device / "current_link_speed").partition(" ")[0]  # 16.0 GT/s PCIe
    width = read_optional(device / "current_link_width")
    rate = None
    if gigatransfers.replace(".", "", 1).isdecimal() and width.isdecimal():
        encoding_efficiency = 0.8 if float(gigatransfers) < 8 else 128 / 130  # 8b/10b before PCIe 3.0
        rate = float(gigatransfers) * 125e6 * int(width) * encoding_efficiency
    path = _PCI_ADDRESS.findall(os.path.realpath(device))
    return {"pcie_root_port": path[0] if len(path) > 1 else None, "pcie_bytes_per_second": rate or None}
