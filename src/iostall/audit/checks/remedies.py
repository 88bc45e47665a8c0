"""The remedies that change the network. They are kept together, since applying only half of one does harm."""

from iostall.audit.switches import cumulus, eos, nxos, sonic

_MTU_COMMANDS = {
    nxos.DIALECT: "`mtu 9216` on each interface, and in the no-drop class of the network-qos policy",
    eos.DIALECT: "`mtu 9214`, the most that EOS takes, and no lower `l2 mtu`",
    sonic.DIALECT: "`config interface mtu PORT 9216`, and the same mtu in PORTCHANNEL and VLAN",
    cumulus.DIALECT: "`nv set interface PORTS link mtu 9216`",
}
_ECN_COMMANDS = {
    nxos.DIALECT: "`random-detect minimum-threshold 150 kbytes maximum-threshold 3000 kbytes drop-probability 7 "
    "weight 0 ecn` in its class of a queuing policy, attached under `system qos`",
    eos.DIALECT: "`random-detect ecn minimum-threshold 150 kbytes maximum-threshold 1500 kbytes` under its tx-queue",
    sonic.DIALECT: "a WRED_PROFILE with ecn_all, named as the wred_profile of each port's QUEUE",
    cumulus.DIALECT: "`nv set qos roce`, or `nv set qos congestion-control PROFILE traffic-class QUEUE ecn enable`",
}
_TOGETHER = "Change both sides in one window: hosts, storage servers and every hop between them must agree."

LIKE_PEERS = (
    "Set them up as their peers are, or keep them out of jobs until it is clear that the difference is meant. "
    "The MTU, PFC and ECN must also agree with every hop, and ECN must be on wherever PFC is."
)
SEPARATE = (
    "Give storage a fabric of its own. Where that is not possible, give it its own VLAN and a no-drop class "
    "(PFC with ECN), move backup and PXE to other VLANs and classes, and cap the rate of both."
)


def mtu(host_mtu_bytes: int = 9000, dialect: str = "") -> str:
    if host_mtu_bytes > 9200:
        return f"Few switches pass more than 9216: use 9000 on hosts and servers, and 9216 on switches. {_TOGETHER}"
    how = f" ({_MTU_COMMANDS[dialect]})" if dialect else ""
    return (
        f"Set MTU 9216 on every switch port of the path{how}, which leaves room above "
        f"{host_mtu_bytes if host_mtu_bytes > 1500 else 9000} on the hosts and storage servers. {_TOGETHER}"
    )


def ecn(dialect: str) -> str:
    return (
        f"Turn ECN on for the storage queue at every hop: {_ECN_COMMANDS[dialect]}. Make the hosts react to it. "
        "Keep PFC on, as the last resort behind ECN."
    )


def lossless(dialect: str = "") -> str:
    how = f" For ECN on the switch: {_ECN_COMMANDS[dialect]}." if dialect else ""
    return f"Give storage a no-drop class: ECN, and PFC for the same priority, on the NICs and at every hop.{how}"


def same_class(priority: int = 3) -> str:
    return (
        f"Use one mapping on the NICs and at every hop, such as DSCP {8 * priority + 2} to priority {priority}, "
        "trusted by every port, with both PFC and ECN on for that priority's queue."
    )
