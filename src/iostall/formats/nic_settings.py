"""What `ethtool DEV`, `ethtool -k DEV`, `mlnx_qos -i DEV` and `dcb -N pfc|app show dev DEV` print.

    Speed: 40000Mb/s                          prio:3 dscp:26,31,30,29,28,27,25,24,
    tcp-segmentation-offload: off [fixed]     enabled     0   0   0   1   0   0   0   0

`ethtool -a` knows only the pauses of the whole link, and reads `off` while PFC is on.
"""

import re

from iostall.errors import FormatError

_OFFLOADS = {
    "rx-checksumming": "rx",
    "tx-checksumming": "tx",
    "tcp-segmentation-offload": "tso",
    "generic-segmentation-offload": "gso",
    "generic-receive-offload": "gro",
}


def parse_best_speed(text: str) -> float | None:
    """The speed of the fastest link mode that the NIC supports, in bytes per second."""
    modes = text.partition("Supported link modes:")[2].partition(":")[0]
    return max((int(megabits) * 125e3 for megabits in re.findall(r"(\d+)base", modes)), default=None)


def parse_link_pause(text: str) -> bool:
    states = re.findall(r"^[RT]X:\s*(on|off)", text, re.M)
    if not states:
        raise FormatError("ethtool printed no pause parameters")
    return "on" in states


def parse_offloads(text: str) -> dict[str, bool]:
    """The offloads that matter to storage and can be changed, under the names that `ethtool -K` takes."""
    rows = re.findall(r"^([\w-]+): (on|off)( \[fixed\])?", text, re.M)
    if not rows:
        raise FormatError("ethtool printed no features")
    return {_OFFLOADS[name]: state == "on" for name, state, fixed in rows if name in _OFFLOADS and not fixed}


def parse_priorities(text: str) -> tuple[list[int], dict[int, list[int]]]:
    """The priorities with PFC, and each priority's DSCPs. A NIC that classifies by PCP has no DSCPs."""
    dscps: dict[int, list[int]] = {}
    if enabled := re.search(r"^\s*enabled((?:\s+[01]){8})", text, re.M):
        paused = [priority for priority, flag in enumerate(enabled[1].split()) if flag == "1"]
        for priority, listed in re.findall(r"prio:(\d) dscp:([\d,]+)", text):
            dscps[int(priority)] = sorted(map(int, re.findall(r"\d+", listed)))
    elif states := re.search(r"^prio-pfc (.*)", text, re.M):
        paused = list(map(int, re.findall(r"(\d):on", states[1])))
        mapping = re.search(r"^dscp-prio .*", text, re.M)
        for dscp, priority in re.findall(r"(\d+):(\d)", mapping[0] if mapping else ""):
            dscps.setdefault(int(priority), []).append(int(dscp))
    else:
        raise FormatError("no PFC configuration was printed")
    return paused, dscps
