"""Link speeds, PCIe links and the offloads of the NICs."""

from collections.abc import Iterator

from iostall.audit.facts import Host, Interface, PciDevice
from iostall.audit.naming import group, name_ports
from iostall.audit.path import Fabric, StoragePath
from iostall.audit.result import ERROR, HOST_ADMIN, NETWORK_ADMIN, NOTE, WARNING, Checked, Finding, Missing, Outcome
from iostall.audit.switches import eos, nxos
from iostall.units import figure

_BOTH_ADMINS = [HOST_ADMIN, NETWORK_ADMIN]
_CABLES = "Check the cable, the transceiver and the speed that is set at both ends."
_SLOT = "Reseat the card or move it to a slot of its full width and generation, and check the slot's BIOS settings."


def spell_speed(bytes_per_second: float) -> str:
    return f"{figure(bytes_per_second / 125e6)} Gbit/s"


def ask_for_speeds(path: StoragePath) -> str:
    """The end of a message about unknown speeds. Only NX-OS and EOS have a parser for `show interface`."""
    return "; add `show interface`" if path.switch.dialect in (nxos.DIALECT, eos.DIALECT) else " is not in the files"


def check_speeds(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        for nic in host.nics:
            yield from _speed_of_nic(host, nic)
    for path in fabric.paths:
        yield from _speeds_of_switch(path)


def _speed_of_nic(host: Host, nic: Interface) -> Iterator[Outcome]:
    check = "link_speed"
    where = [host.name]
    speed = nic.bytes_per_second
    if not nic.is_up:
        yield Finding(check, ERROR, where, "A storage link is down", [f"{nic.name} is down"], _CABLES, _BOTH_ADMINS)
        return
    if not speed:
        yield Missing(check, where, f"the driver of {nic.name} gives no speed")
        return
    siblings = [name for bond in host.interfaces if nic.name in bond.lowers for name in bond.lowers]
    members = [member for member in host.nics if member.name in siblings]
    fastest = max(members, key=lambda member: member.bytes_per_second or 0, default=nic)
    runs = f"{nic.name} runs at {spell_speed(speed)}"
    if (fastest.bytes_per_second or 0) > speed:
        evidence = [f"{runs}, and {fastest.name} in the same bond at {spell_speed(fastest.bytes_per_second or 0)}"]
        yield Finding(check, WARNING, where, "The links of a bond differ in speed", evidence, _CABLES, _BOTH_ADMINS)
    elif not nic.max_bytes_per_second:
        yield Missing(check, where, f"the best speed of {nic.name}: {host.why_unknown('max_bytes_per_second')}")
    elif nic.max_bytes_per_second >= 2 * speed:  # a 40G card that also lists 56 Gbit/s modes is not reported
        evidence = [f"{runs}, and supports {spell_speed(nic.max_bytes_per_second)}"]
        severity = WARNING if nic.max_bytes_per_second >= 4 * speed else NOTE
        yield Finding(check, severity, where, "A link runs below its best speed", evidence, _CABLES, _BOTH_ADMINS)
    yield Checked(check)


def _speeds_of_switch(path: StoragePath) -> Iterator[Outcome]:
    check = "link_speed"
    where = [path.switch.name]
    members = [port for port in path.qos_ports if port.bundle]
    if unknown := [port for port in members if not port.bytes_per_second]:
        yield Missing(check, where, f"the speed of {name_ports(unknown)}{ask_for_speeds(path)}")
    for bundle, ports in group([port for port in members if port not in unknown], lambda port: port.bundle).items():
        yield Checked(check)
        speeds = group(ports, lambda port: port.bytes_per_second or 0)
        if len(speeds) > 1:
            evidence = [f"{name_ports(alike)} of {bundle}: {spell_speed(speed)}" for speed, alike in speeds.items()]
            yield Finding(
                check, WARNING, where, "The links of a bond differ in speed", evidence, _CABLES, [NETWORK_ADMIN]
            )


def check_pcie(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        for nic in host.nics:
            yield from _pcie_link(host, nic.name, nic.pci, nic.bytes_per_second)
        for disk in host.disks:
            if disk.pci and disk.name.startswith("nvme"):
                yield from _pcie_link(host, disk.name, disk.pci, None)
        for gpu in host.gpus:
            yield from _pcie_link(host, "the GPU", gpu, None)


def _pcie_link(host: Host, name: str, pci: PciDevice | None, needed: float | None) -> Iterator[Outcome]:
    """An idle GPU lowers the speed of its link by itself, but not the width."""
    where = [host.name]
    if not (pci and pci.lanes and pci.max_lanes and pci.gigatransfers and pci.max_gigatransfers):
        yield Missing("pcie", where, f"the kernel shows no PCIe link for {name}")
        return
    yield Checked("pcie")
    carried = pci.gigatransfers * 125e6 * pci.lanes * (0.8 if pci.gigatransfers < 8 else 128 / 130)
    is_narrow = pci.lanes < pci.max_lanes
    is_short = carried < (needed or 0)
    if is_narrow or is_short or (pci.gigatransfers < pci.max_gigatransfers and pci not in host.gpus):
        evidence = [
            f"{name} at {pci.address} has x{pci.lanes} at {pci.gigatransfers:g} GT/s, "
            f"and is made for x{pci.max_lanes} at {pci.max_gigatransfers:g} GT/s"
        ]
        if is_short:
            evidence.append(f"that carries {spell_speed(carried)} of the link's {spell_speed(needed or 0)}")
        severity = WARNING if is_narrow or is_short else NOTE
        yield Finding(
            "pcie", severity, where, "A PCIe link is slower than its device supports", evidence, _SLOT, [HOST_ADMIN]
        )


def check_offloads(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        for nic in host.nics:
            if nic.offloads is None:
                yield Missing("offloads", [host.name], f"the offloads of {nic.name}: {host.why_unknown('offloads')}")
                continue
            if not nic.pci:
                yield Missing("offloads", [host.name], f"{nic.name} is virtual, and the NIC behind it cannot be seen")
                continue
            yield Checked("offloads")
            if off := [name for name, is_on in nic.offloads.items() if not is_on]:
                is_tcp = any(nic in host.stack(mount) and not mount.uses_rdma for mount in host.mounts)
                remedy = (
                    f"`ethtool -K {nic.name} {' '.join(f'{name} on' for name in off)}`, unless a driver bug forbids it."
                )
                evidence = [f"{nic.name} has {', '.join(off)} off, so the CPU does that work for every packet"]
                yield Finding(
                    "offloads",
                    WARNING if is_tcp else NOTE,
                    [host.name],
                    "NIC offloads are off",
                    evidence,
                    remedy,
                    [HOST_ADMIN],
                )
