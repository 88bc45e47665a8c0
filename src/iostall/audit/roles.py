"""What a VLAN, a port or a class is for. A configuration tells that only through the names that people gave."""

import re

STORAGE, RDMA, UPLINK = "storage", "RDMA", "uplink"
PXE, BACKUP, COLLECTIVES = RIVALS = ("PXE", "backup", "collectives")

_WORDS = {
    STORAGE: "storage[a-z]*|stor|stg|nfs|lustre|lnet|gpfs|weka|vast|ceph|beegfs|nvme|nvmeof|nas|san|oss|mds"
    "|ddn|netapp|filer|isilon|iscsi|fs|pfs|filesystem|file system|checkpoints?|ckpt",
    RDMA: "roce|rocev|rdma|lossless",
    UPLINK: "uplinks?|spines?|core|isl|peerlink|peer link|p2p",
    PXE: "i?pxe[a-z]*|netboot|tftp|provision(?:ing|er)?|kickstart|imaging|maas",
    BACKUP: "backup[a-z]*|bkup|bkp|veeam|commvault|netbackup|rubrik|bacula",
    COLLECTIVES: "[nr]ccl|collectives?|all ?reduce|mpi|gpu fabric|compute fabric",
}
_RIVAL = "|".join(_WORDS[role] for role in RIVALS)
# "No backup here" and "backup uplink" name no backup traffic.
_MISLEADING = re.compile(
    rf"\b(?:no|not|without)(?: (?:or |and )?(?:{_RIVAL}))+\b"
    r"|\bbackup (?=(?:up|peer )?link|path|port|spine|route)"
)


def roles(name: str) -> set[str]:
    words = " ".join(re.findall(r"p2p|[a-z]+", name.lower()))
    words = _MISLEADING.sub("", re.sub(r"^backup (?:storage|nas|nfs)\b", "backup", words))
    return {role for role, pattern in _WORDS.items() if re.search(rf"\b(?:{pattern})\b", words)}


def rivals(name: str) -> list[str]:
    found = roles(name)
    return [role for role in RIVALS if role in found]
