"""The remedy for each constraint that the matrix can name."""

_CLASSES = "A separate traffic class would protect the collectives, but not the loader's tail."
_AGAIN = " Then run the matrix again; it also shows which interface carried which traffic."

_REMEDIES = {
    "link.saturated": (
        "Add capacity (a faster link, or another rail for storage), or overlap less{pacing}. VLANs and QoS add no "
        "bandwidth. "
    )
    + _CLASSES,
    "link.hot": (
        "Bind the storage client or the collectives to the idle interface (the mount's address or LNet settings, "
        "NCCL_IB_HCA, NCCL_SOCKET_IFNAME), or spread them over both."
    ),
    "pcie.hot": (
        "Bind the storage client or the collectives to a NIC below another PCIe root port, or move the card to a "
        "wider slot or the traffic to another rail."
    ),
    "host.cpu": (
        "This is CPU contention on the host, and no network or storage change will fix it. Give the ranks more "
        "cores, pin storage clients and interrupts away from them, or run fewer clients."
    ),
    "path.loss": (
        "Stagger the writers or limit their rate{pacing}, and ask the provider about buffers and ECN where the "
        "writes converge (`iostall handoff`)."
    ),
    "path.tail": (
        "No host link is full, so the queue is in the fabric or the storage. Pace the storage traffic{pacing}, or "
        "ask the provider for QoS (`iostall handoff`). "
    )
    + _CLASSES,
    "path.unknown": (
        "The links' use could not be measured, so a full one is not ruled out. `iostall probe` under the launcher "
        "measures what they carry. Add capacity if one is full, or else pace the storage traffic{pacing}."
    ),
    "uplink.saturated": (
        "The nodes share a narrower link, or the storage takes no more. Add capacity there, or let fewer nodes write "
        "at once{pacing}. VLANs and QoS add no bandwidth. `iostall handoff` packs the evidence."
    ),
    "storage.limit": (
        "No full host link was seen. `iostall probe` tells too little concurrency from slow storage and from the "
        "network; "
        "`iostall handoff` packs the evidence for the provider."
    ),
    "pace.too_slow": (
        "The policy's rate cannot move this checkpoint in time. Tune again, save less or less often, or add capacity."
    ),
    "training.itself": (
        "The limit is broken with no storage load at all. `iostall run` on the job, or `iostall probe` under the "
        "launcher, says why."
    ),
}


def remedy_for(code: str, *, has_writes: bool) -> str:
    """Tuning paces only writes, so it is suggested only where a failing phase has some."""
    pacing = ": `iostall matrix --tune` finds the rate that is safe" if has_writes else ""
    return _REMEDIES[code].format(pacing=pacing) + _AGAIN
