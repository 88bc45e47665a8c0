"""The queues of the local disks, /dev/shm, and what GPUDirect Storage needs."""

from collections.abc import Iterator

from iostall.audit.facts import Disk, Gds, Host, Mount
from iostall.audit.path import Fabric
from iostall.audit.result import HOST_ADMIN, NOTE, USER, WARNING, Checked, Finding, Missing, Outcome
from iostall.units import format_size, spell_size

_LEAST_READAHEAD_BYTES = 128 << 10
_LEAST_REQUESTS = 32
_LEAST_SHM_BYTES = 1 << 30  # for each GPU
_GDS_DRIVERS = {
    "nfs": ("NFS",),
    "nfs4": ("NFS",),
    "lustre": ("DDN EXAScaler", "Lustre"),
    "gpfs": ("IBM Spectrum Scale",),
    "wekafs": ("WekaFS",),
    "beegfs": ("BeeGFS",),
    **dict.fromkeys(("ext4", "xfs"), ("NVMe", "NVMe P2PDMA", "NVMeOF")),
}


def check_disks(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        if not host.disks and any(not mount.remote for mount in host.mounts):
            yield Missing("block_queue", [host.name], "the kernel shows no disk below the mount")
        for disk in host.disks:
            yield from _queue(disk, [host.name])


def _queue(disk: Disk, where: list[str]) -> Iterator[Outcome]:
    check = "block_queue"
    queue = f"/sys/block/{disk.name}/queue"
    if disk.pci and None in (disk.scheduler, disk.nr_requests):  # stacked devices, such as RAID, have neither
        yield Missing(check, where, f"not all of {queue} can be read")
    yield Checked(check)
    if disk.name.startswith("nvme") and disk.scheduler not in (None, "none"):
        evidence = [f"{disk.name} uses {disk.scheduler}"]
        remedy = f"Write none to {queue}/scheduler, by a udev rule."
        severity = WARNING if disk.scheduler in ("bfq", "cfq") else NOTE
        yield Finding(check, severity, where, "A scheduler slows an NVMe disk", evidence, remedy, [HOST_ADMIN])
    if disk.readahead_bytes is not None and disk.readahead_bytes < _LEAST_READAHEAD_BYTES:
        evidence = [f"{disk.name} reads {spell_size(disk.readahead_bytes)} ahead"]
        remedy = f"Write 1024 or more to {queue}/read_ahead_kb, unless the reads are small and random."
        yield Finding(check, WARNING, where, "A disk reads too little ahead", evidence, remedy, [HOST_ADMIN])
    if disk.nr_requests and disk.nr_requests < _LEAST_REQUESTS:
        evidence = [f"{disk.name} has nr_requests {disk.nr_requests}"]
        remedy = f"Write 256 to {queue}/nr_requests. Without a scheduler, the device's own depth is the limit."
        yield Finding(check, WARNING, where, "A disk's queue is short", evidence, remedy, [HOST_ADMIN])


def check_shm(fabric: Fabric) -> Iterator[Outcome]:
    for host in fabric.hosts:
        if host.shm_bytes is None:
            yield Missing("shm", [host.name], "/dev/shm is not a mount of its own")
            continue
        yield Checked("shm")
        if host.shm_bytes < _LEAST_SHM_BYTES * max(1, len(host.gpus)):
            evidence = [f"it holds {format_size(host.shm_bytes)}, and loaders pass every batch through it"]
            remedy = "Give it several GB for each GPU: `docker run --shm-size=32g`, or an emptyDir with medium: Memory."
            severity = WARNING if host.shm_bytes < _LEAST_SHM_BYTES else NOTE
            yield Finding("shm", severity, [host.name], "/dev/shm is small", evidence, remedy, [USER])


def check_gds(fabric: Fabric) -> Iterator[Outcome]:
    """Gives only notes, since most jobs never use GPUDirect Storage."""
    for host in fabric.hosts:
        gds = host.gds
        if not gds:
            yield Missing("gds", [host.name], "no NVIDIA GPU was seen")
            continue
        if gds.drivers:
            yield Checked("gds")
        else:
            yield Missing("gds", [host.name], f"the drivers' support: {host.why_unknown('drivers')}")
        if evidence := [line for mount in host.mounts for line in _obstacles(host, gds, mount)]:
            remedy = (
                "If the job uses cuFile: load nvidia-fs, boot with iommu=pt, and use a client with GDS support over "
                "RDMA, on a NIC under the GPU's PCIe switch. `iostall probe` measures whether it pays."
            )
            title = "GPUDirect Storage is not ready"
            yield Finding("gds", NOTE, [host.name], title, list(dict.fromkeys(evidence)), remedy, [HOST_ADMIN])


def _obstacles(host: Host, gds: Gds, mount: Mount) -> Iterator[str]:
    is_supported = any((gds.drivers or {}).get(name) for name in _GDS_DRIVERS.get(mount.fstype, ()))
    if not gds.module_loaded and not is_supported:  # NVMe can do without it since CUDA 12.8
        yield "the module nvidia-fs is not loaded"
    if gds.iommu_translates:
        yield "the IOMMU translates every transfer between devices"
    if gds.drivers and not is_supported:
        yield f"gdscheck lists no support for {mount.point} ({mount.fstype})"
    if mount.fstype in ("nfs", "nfs4", "lustre") and not mount.uses_rdma:
        yield f"{mount.point} does not use RDMA"
    for nic in host.stack(mount):
        if nic.rdma and nic.rdma.nearest_gpu in ("NODE", "SYS"):
            yield f"{nic.rdma.name} shares no PCIe bridge with a GPU ({nic.rdma.nearest_gpu})"
