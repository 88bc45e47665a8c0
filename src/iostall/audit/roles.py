"""Guesses what a VLAN, a port or a class is for. A configuration shows that only in the names that people gave."""

import re

STORAGE = "storage"
RDMA = "RDMA"
UPLINK = "uplink"
PXE = "PXE"
BACKUP = "backup"
COLLECTIVES = "collectives"
RIVALS = (PXE, BACKUP, COLLECTIVES)  # traffic that competes with storage

# The words between [a-z]* are distinctive enough to match inside a longer word, as in LustreData or NightlyBackup.
_WORDS = {
    STORAGE: "[a-z]*(?:storage|lustre|gpfs|weka|beegfs|netapp|isilon)[a-z]*|(?:nfs|ceph|ddn)[a-z]*|stor|stg|lnet"
    "|vast|vastdata|nvme|nvmeof|nas|san|oss|mds|filer|iscsi|fs|pfs|filesystem|file system|checkpoints?|ckpt",
    RDMA: "roce|rocev|rdma|lossless",
    UPLINK: "uplinks?|spines?|core|isl|peerlink|peer link|p2p",
    PXE: "[a-z]*(?:pxe|netboot|tftp|provision|kickstart)[a-z]*|imaging|maas|xcat|warewulf",
    BACKUP: "[a-z]*(?:(?<!no)backup|veeam|commvault|rubrik|bacula)[a-z]*|bkup|bkp",
    COLLECTIVES: "[nr]ccl|collectives?|all ?reduce|mpi|gpu fabric|compute fabric",
}
_RIVAL = "|".join(_WORDS[role] for role in RIVALS)
# "No backup here" and "backup uplink" name no backup traffic.
_MISLEADING = re.compile(
    rf"\b(?:no|not|without)(?: (?:or |and )?(?:{_RIVAL}))+\b"
    r"|\bbackup (?=(?:up|peer )?link|path|port|spine|route)"
)
_MANAGEMENT = re.compile(r"mgmt|management|ipmi|idrac|(?<![a-z])(?:bmc|ilo|oob)(?![a-z])")


def roles(name: str) -> set[str]:
    """``storage-mgmt`` only manages the servers, while ``storage + mgmt`` carries both."""
    found = _mentioned(name)
    parts = [part for part in re.split(r"[,;+&/]|\band\b", name.lower()) if STORAGE in _mentioned(part)]
    only_manages = parts and all(map(_MANAGEMENT.search, parts)) and found.isdisjoint(RIVALS)
    return found - {STORAGE} if only_manages else found


def _mentioned(name: str) -> set[str]:
    words = " ".join(re.findall(r"p2p|[a-z]+", name.lower()))
    words = _MISLEADING.sub("", re.sub(r"^backup ?(?:storage|nas|nfs)\b", "backup", words))
    return {role for role, pattern in _WORDS.items() if re.search(rf"\b(?:{pattern})\b", words)}


def rivals(name: str) -> list[str]:
    found = roles(name)
    return [role for role in RIVALS if role in found]
