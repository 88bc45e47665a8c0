"""Where GPUs, NICs, disks, interrupts and the process lie among the NUMA nodes."""

from collections.abc import Iterator

from iostall.audit.facts import Host, Interface
from iostall.audit.path import Fabric
from iostall.audit.result import HOST_ADMIN, NOTE, USER, WARNING, Checked, Finding, Missing, Outcome
from iostall.audit.switches.ranges import numbers
from iostall.units import format_ranges

_SEVERAL_INTERRUPTS = 4


def check_numa(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        if not host.node_cpus:
            yield Missing("numa", [host.name], "the kernel shows no NUMA nodes")
        elif len(host.node_cpus) == 1:
            yield Checked("numa")
        else:
            yield from _placement(host)


def _placement(host: Host) -> Iterator[Outcome]:
    where = [host.name]
    gpus = set(host.gpu_nodes)
    kinds: dict[str, dict[str, int | None]] = {
        "storage NIC": {nic.name: nic.pci.numa_node if nic.pci else None for nic in host.nics},
        "NVMe disk": {
            disk.name: disk.pci.numa_node for disk in host.disks if disk.pci and disk.name.startswith("nvme")
        },
    }
    unknown = [name for devices in kinds.values() for name, node in devices.items() if node is None]
    if host.gpus and not gpus:
        unknown.append("the GPUs")
    if not host.process_cpus:
        unknown.append("the process")
    if unknown:
        yield Missing("numa", where, f"the kernel gives no NUMA node for {', '.join(unknown)}")
    yield Checked("numa")
    process = _nodes(host, host.process_cpus or "")
    process_line = f"the process may run only on CPUs {host.process_cpus}, of node {format_ranges(list(process))}"
    if process and gpus and not process & gpus:
        evidence = [process_line, f"its GPUs are on node {format_ranges(list(gpus))}"]
        remedy = (
            "Bind each rank to its GPU's node: `numactl --cpunodebind=N --membind=N`, or `srun --gpu-bind=closest`."
        )
        yield Finding("numa", WARNING, where, "The process is far from its GPUs", evidence, remedy, [USER])
    for kind, devices in kinds.items():
        nodes = {node for node in devices.values() if node is not None}
        if not nodes:
            continue
        devices_line = f"every {kind} ({', '.join(devices)}) is on node {format_ranges(list(nodes))}"
        if gpus - nodes:
            evidence = [
                devices_line,
                f"the GPUs of node {format_ranges(list(gpus - nodes))} reach it across the sockets",
            ]
            remedy = f"Put a {kind} on each node that has GPUs. Until then, run the I/O on CPUs of the {kind}'s node."
            severity = NOTE if gpus & nodes else WARNING
            yield Finding(
                "numa", severity, where, f"GPUs have no {kind} on their node", evidence, remedy, [HOST_ADMIN, USER]
            )
        elif process and not process & nodes:
            remedy = f"Run it on the {kind}'s node: `numactl --cpunodebind={min(nodes)} --membind={min(nodes)}`."
            yield Finding(
                "numa", NOTE, where, f"The process is far from the {kind}", [process_line, devices_line], remedy, [USER]
            )


def _nodes(host: Host, cpus: str) -> set[int]:
    wanted = set(numbers(cpus))
    return {int(node) for node, own in host.node_cpus.items() if node.isdecimal() and wanted.intersection(numbers(own))}


def check_interrupts(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        for nic in host.nics:
            if nic.irq_cpus:
                yield from _interrupts(host, nic, nic.irq_cpus)
            else:
                yield Missing("irq", [host.name], f"the kernel shows no interrupts for {nic.name}")


def _interrupts(host: Host, nic: Interface, irq_cpus: list[str]) -> Iterator[Outcome]:
    """Interrupts on other NUMA nodes are normal for a driver with a queue for every CPU, if some stay local."""
    yield Checked("irq")
    where = [host.name]
    node = nic.pci.numa_node if nic.pci else None
    cpus = {cpu for listed in irq_cpus for cpu in numbers(listed)}
    available = {cpu for listed in host.node_cpus.values() for cpu in numbers(listed)}
    remedy = "Spread them over the CPUs of the NIC's own node, through irqbalance or /proc/irq/*/smp_affinity_list."
    if len(cpus) == 1 and min(len(irq_cpus), len(available)) >= _SEVERAL_INTERRUPTS:
        evidence = [f"all {len(irq_cpus)} interrupts of {nic.name} go to CPU {min(cpus)}"]
        yield Finding("irq", WARNING, where, "One CPU takes all of a NIC's interrupts", evidence, remedy, [HOST_ADMIN])
    elif str(node) in host.node_cpus and not cpus.intersection(numbers(host.node_cpus[str(node)])):
        evidence = [f"{nic.name} is on node {node}, but its interrupts go to CPUs {format_ranges(list(cpus))}"]
        yield Finding("irq", WARNING, where, "A NIC's interrupts go to another node", evidence, remedy, [HOST_ADMIN])
