"""The forms in which Cumulus Linux is configured, each turned into the words of `nv set` commands.

nv set interface swp1-4 link mtu 9216       `nv config show -o commands`, and the same tree as YAML or JSON
iface swp1 / mtu 9216                       /etc/network/interfaces
net add interface swp1-4 mtu 9216           NCLU, up to release 4
pfc.storage.cos_list = [3]                  qos_features.conf, or traffic.conf up to release 4
"""

import re
from collections.abc import Iterator
from typing import Any

from iostall.audit.switches import ranges
from iostall.errors import FormatError

Words = tuple[str, ...]

YAML_START = re.compile(r"^ *- +(?:set|header):", re.M)
_MOST_SETTINGS = 500_000
_BRIDGE = ("bridge", "domain", "br_default")
_ATTRIBUTES = {
    "mtu": ("link", "mtu"),
    "link-speed": ("link", "speed"),
    "alias": ("description",),
    "address": ("ip", "address"),
    "address-virtual": ("ip", "vrr", "address"),
    "ip-address": ("ip", "address"),
    "bond-slaves": ("bond", "member"),
    "bridge-access": (*_BRIDGE, "access"),
    "bridge-vids": (*_BRIDGE, "vlan"),
    "bridge-trunk-vlans": (*_BRIDGE, "vlan"),
    "bridge-pvid": (*_BRIDGE, "untagged"),
    "vlan-id": ("vlan",),
    "vxlan-id": ("vni",),
}
_GROUP_KINDS = {"pfc": "pfc", "ecn_red": "congestion-control", "ecn": "congestion-control", "source": "mapping"}
_PFC_KEYS = {"port_buffer_bytes": "port-buffer", "xoff_size": "xoff-threshold", "cable_length": "cable-length"}


def from_commands(text: str) -> list[Words]:
    settings: list[Words] = []
    for verb, rest in re.findall(r"^(?:\S+[$#] *| *)(?:sudo +)?nv +(set|unset) +(.*)", text, re.M):
        words = tuple(word.strip("'\"") for word in re.findall(r"'[^']*'|\"[^\"]*\"|\S+", rest))
        for setting in _for_each_interface(words):
            if verb == "set":
                settings.append(setting)
            else:
                settings = [kept for kept in settings if kept[: len(setting)] != setting]
    return settings


def from_yaml(text: str) -> list[Words]:
    start = YAML_START.search(text)
    if not start:
        return []
    import yaml

    body = re.split(r"^[^\s-]", text[start.start() :], maxsplit=1, flags=re.M)[0]  # up to the next prompt
    try:
        return from_tree(yaml.load(body, yaml.BaseLoader))  # all text, so that `on` stays a word
    except yaml.YAMLError as error:
        raise FormatError(f"it is not valid YAML: {' '.join(str(error).split())}") from None


def from_tree(document: Any) -> list[Words]:
    settings: list[Words] = []
    for part in document if isinstance(document, list) else [document]:
        for words in _leaves(part.get("set", part) if isinstance(part, dict) else {}, ()):
            settings += _for_each_interface(words)
            if len(settings) > _MOST_SETTINGS:
                raise FormatError("it holds more settings than any switch")
    return settings


def _leaves(node: Any, path: Words) -> Iterator[Words]:
    if isinstance(node, dict) and node:
        for key, child in node.items():
            yield from _leaves(child, (*path, str(key)))
    elif isinstance(node, (dict, list)) or node in (None, ""):
        yield path
    else:
        yield (*path, str(node))


def _for_each_interface(words: Words) -> list[Words]:
    if len(words) < 2 or words[0] != "interface":
        return [words]
    return [("interface", name, *words[2:]) for name in ranges.linux_names(words[1])]


def from_interfaces(text: str) -> list[Words]:
    """The stanzas of ifupdown2, and the commands of NCLU that write them."""
    attributes = []
    name = None
    for line in text.splitlines():
        key, _, rest = " ".join(line.split()).partition(" ")
        if key == "iface":
            name = rest.partition(" ")[0]
            attributes.append((name, "", ""))
        elif key in ("auto", "interface", "source", "!"):
            name = None
        elif name:
            attributes.append((name, key, rest))
    for kind, listed, rest in re.findall(r"\bnet add (interface|bond|vlan|bridge|vxlan) +(\S+) *(.*)", text):
        key, _, rest = re.sub(r"^(bridge(?: trunk)?|bond|link|ip|vxlan) ", _hyphenated, rest.strip()).partition(" ")
        names = [f"vlan{n}" for n in ranges.numbers(listed)] if kind == "vlan" else ranges.linux_names(listed)
        if kind == "bridge":
            key = key.removeprefix("bridge-")
        attributes += [(name, key, rest) for name in names]
    bridges = {name for name, key, _ in attributes if key in ("bridge-ports", "ports")}
    if len(bridges) > 1:  # bridges without VLANs keep their ports apart in a way that the model lacks
        attributes = [attribute for attribute in attributes if attribute[0] not in bridges]
    return [words for name, key, rest in attributes for words in _translate(name, key, rest, name in bridges)]


def _hyphenated(match: re.Match[str]) -> str:
    return match[0].replace(" ", "-")


def _translate(name: str, key: str, rest: str, is_bridge: bool) -> Iterator[Words]:
    if is_bridge:
        if key.endswith("ports"):
            yield from (("interface", port, *_BRIDGE) for port in ranges.linux_names(rest.replace("glob ", "")))
        elif key.endswith(("vids", "pvid")):
            yield (*_BRIDGE, "vlan" if key.endswith("vids") else "untagged", rest)
    elif key == "link-down" and rest != "no":
        yield ("interface", name, "link", "state", "down")
    elif key == "storage-optimized":
        yield ("qos", "roce", "mode", "lossless" if rest == "pfc" else "lossy")
    elif key in _ATTRIBUTES:
        yield ("interface", name, *_ATTRIBUTES[key], rest.replace("glob ", ""))
    elif not key:
        yield ("interface", name)


def from_features(text: str) -> list[Words]:
    keys = {key: rest.strip(" []") for key, rest in re.findall(r"^ *(\w+\.[\w.-]+) *= *([^#\n]*)", text, re.M)}
    settings: list[Words] = [("qos", "roce", "mode", mode) for mode in re.findall(r"\bnet add roce (\w+)", text)]
    groups = [
        ("congestion-control", "default-global", "default_ecn_red_conf"),
        ("mapping", "default-global", "traffic"),
    ]
    for prefix, kind in _GROUP_KINDS.items():
        for group in re.findall(r"[\w-]+", keys.get(f"{prefix}.port_group_list", "")):
            ports = keys.get(f"{prefix}.{group}.port_set", "")
            groups.append((kind, "default-global" if ports == "allports" else group, f"{prefix}.{group}"))
            if ports != "allports":
                settings += [("interface", port, "qos", kind, "profile", group) for port in ranges.linux_names(ports)]
    for kind, profile, prefix in groups:
        own = {key.removeprefix(f"{prefix}."): rest for key, rest in keys.items() if key.startswith(f"{prefix}.")}
        settings += [("qos", kind, profile, *words) for words in _profile(kind, own)]
    for key, queue in keys.items():
        if match := re.fullmatch(r"cos_egr_queue\.cos_(\d)\.uc", key):
            mapping = ("switch-priority", match[1], "traffic-class", queue)
            settings.append(("qos", "egress-queue-mapping", "default-global", *mapping))
    return settings


def _profile(kind: str, keys: dict[str, str]) -> Iterator[Words]:
    if kind == "pfc":
        yield ("switch-priority", keys.get("cos_list", ""))
        yield from ((word, keys[key]) for key, word in _PFC_KEYS.items() if key in keys)
        yield from ((way, "disable") for way in ("tx", "rx") if keys.get(f"{way}_enable") == "false")
    elif kind == "congestion-control" and keys:
        queues = ("traffic-class", keys.get("egress_queue_list") or keys.get("cos_list") or "0")
        yield ("traffic-class", "0", "ecn", "disable")  # the list replaces the default
        yield (*queues, "ecn", "disable" if keys.get("ecn_enable") == "false" else "enable")
        for end in ("min", "max"):
            if size := keys.get(f"{end}_threshold_bytes"):
                yield (*queues, f"{end}-threshold", size)
    elif kind == "mapping":
        if sources := keys.get("packet_priority_source_set"):
            trusted = [word for source, word in (("802.1p", "l2"), ("dscp", "l3")) if source in sources]
            yield ("trust", "both" if len(trusted) == 2 else "".join(trusted) or "port")
        for key, marks in keys.items():
            if match := re.fullmatch(r"cos_(\d)\.priority_source\.(dscp|8021p)", key):
                yield (match[2].replace("8021p", "pcp"), marks, "switch-priority", match[1])
            elif key == "port_default_priority":
                yield ("port-default-sp", marks)
