"""SONiC: config_db.json or `show runningconfiguration all`, with nested tables or with flat `TABLE|key` names.

    "PORT_QOS_MAP": {"Ethernet0,Ethernet4": {"pfc_enable": "3,4"}},
    "QUEUE": {"Ethernet0|3-4": {"wred_profile": "[WRED_PROFILE|LOSSLESS]"}}

The schema is in doc/Configuration.md of sonic-swss. A port has an MTU of 9100 unless it says otherwise.
"""

from typing import Any

from iostall.audit.switches import ranges
from iostall.audit.switches.model import PRIORITIES, Ecn, Port, Qos, Switch

DIALECT = "SONiC"
_DEFAULT_MTU = 9100

Row = dict[str, str]


def recognises(document: Any) -> bool:
    tables = {"PORT", "PORT_QOS_MAP", "DEVICE_METADATA", "QUEUE", "WRED_PROFILE"}
    return isinstance(document, dict) and any(key.partition("|")[0] in tables for key in document)


def parse(documents: list[dict[str, Any]]) -> Switch:
    return _Database(documents).switch()


class _Database:
    def __init__(self, documents: list[dict[str, Any]]) -> None:
        self._tables: dict[str, dict[str, Row]] = {}
        self._gaps: list[str] = []
        for document in documents:
            for name, content in document.items():
                table, _, key = name.partition("|")
                if key:
                    rows = {key: content}
                elif isinstance(content, dict):
                    rows = content
                else:
                    rows = {}
                self._tables.setdefault(table, {})
                for key, row in rows.items():
                    if isinstance(row, dict):
                        self._add(table, key, row["value"] if isinstance(row.get("value"), dict) else row)

    def _add(self, table: str, key: str, row: dict[str, Any]) -> None:
        """One key can name several ports, and a range of queues."""
        fields = {}
        for name, value in row.items():
            if isinstance(value, list):
                fields[name] = ",".join(map(str, value))
            elif value is not None:
                fields[name] = str(value)
        names, bar, rest = key.partition("|")
        for name in names.split(","):
            for tail in map(str, ranges.numbers(rest) if table in ("QUEUE", "BUFFER_PG") else [rest]):
                self._tables[table].setdefault(name.strip() + bar + tail, {}).update(fields)

    def _table(self, table: str) -> dict[str, Row]:
        return self._tables.get(table, {})

    def _row(self, table: str, key: str | None) -> Row:
        """Older releases refer to a row as [TABLE|key]."""
        return self._table(table).get((key or "").strip("[]").removeprefix(f"{table}|"), {})

    def _under(self, table: str, name: str) -> list[str]:
        return [key.partition("|")[2] for key in self._table(table) if key.startswith(f"{name}|")]

    def switch(self) -> Switch:
        ports = []
        for name, row in self._table("PORT").items():
            if port := self._port(name, row):
                ports.append(port)
        vlans = {}
        vlan_names = {}
        for name in self._table("VLAN"):
            number = _number(name.removeprefix("Vlan"))
            if not number:
                continue
            vlans[name] = number
            if port := self._vlan_interface(name, number):
                ports.append(port)
            if words := _words(self._row("VLAN", name), "alias"):
                vlan_names[number] = words
        pools = [row for name, row in self._table("BUFFER_POOL").items() if "lossless" in name]
        used = {row.get("wred_profile", "").strip("[]").rpartition("|")[2] for row in self._table("QUEUE").values()}
        profiles = self._table("WRED_PROFILE")
        tunnelled = {row.get("vlan") for row in self._table("VXLAN_TUNNEL_MAP").values()}
        return Switch(
            dialect=DIALECT,
            name=self._row("DEVICE_METADATA", "localhost").get("hostname", ""),
            ports=ports,
            vlan_names=vlan_names,
            tunnelled_vlans=frozenset(number for name, number in vlans.items() if name in tunnelled),
            buffer_bytes=min(filter(None, (_number(row.get("size")) for row in pools)), default=None),
            idle_ecn_policies=tuple(name for name, row in profiles.items() if _marking(row) and name not in used),
            gaps=tuple(dict.fromkeys(self._gaps)),
        )

    def _port(self, name: str, row: Row) -> Port | None:
        bundles = self._table("PORTCHANNEL")
        bundle = next((channel for channel in bundles if name in self._members("PORTCHANNEL", channel)), None)
        outer = bundles.get(bundle or "", {})
        outer_name = bundle or name
        if "down" in (row.get("admin_status"), outer.get("admin_status")):
            return None
        interfaces = "PORTCHANNEL_INTERFACE" if bundle else "INTERFACE"
        addresses = self._under(interfaces, outer_name)
        known = {*self._table("VLAN"), *(key.partition("|")[0] for key in self._table("VLAN_MEMBER"))}
        vlans = [vlan.removeprefix("Vlan") for vlan in known if outer_name in self._members("VLAN", vlan)]
        mtus = [_number(level["mtu"]) or 0 for level in (row, outer) if "mtu" in level]
        neighbour = self._row("DEVICE_NEIGHBOR", name).get("name")
        return Port(
            name=name,
            description=", ".join(dict.fromkeys(filter(None, (_words(row), _words(outer), neighbour)))),
            bundle=bundle,
            routed=bool(addresses) or outer_name in self._table(interfaces),
            addresses=tuple(addresses),
            vlans=frozenset(filter(None, map(_number, vlans))),
            mtu_bytes=min(mtus, default=_DEFAULT_MTU) or None,
            mtu_is_default=not mtus,
            bytes_per_second=(_number(row.get("speed")) or 0) * 125e3 or None,
            qos=self._qos(name),
        )

    def _members(self, table: str, name: str) -> list[str]:
        return self._under(f"{table}_MEMBER", name) + self._row(table, name).get("members", "").split(",")

    def _vlan_interface(self, name: str, number: int) -> Port | None:
        row = self._row("VLAN", name)
        addresses = self._under("VLAN_INTERFACE", name)
        if not addresses or row.get("admin_status") == "down":
            return None
        return Port(
            name=name,
            logical=True,
            routed=True,
            addresses=tuple(addresses),
            vlans=frozenset([number]),
            mtu_bytes=_number(row.get("mtu", str(_DEFAULT_MTU))),
            mtu_is_default="mtu" not in row,
        )

    def _qos(self, name: str) -> Qos:
        if not {"PORT_QOS_MAP", "DEVICE_METADATA"} & set(self._tables):
            self._gaps.append("the table PORT_QOS_MAP is not in the files")
            return Qos()
        row = self._row("PORT_QOS_MAP", "global") | self._row("PORT_QOS_MAP", name)
        queues = self._map("TC_TO_QUEUE_MAP", row.get("tc_to_queue_map")) or {}
        paused = self._map("MAP_PFC_PRIORITY_TO_QUEUE", row.get("pfc_to_queue_map")) or {}
        priorities = ranges.numbers(row.get("pfc_enable", ""))
        by_dscp = self._map("DSCP_TO_TC_MAP", row.get("dscp_to_tc_map"))
        by_pcp = self._map("DOT1P_TO_TC_MAP", row.get("dot1p_to_tc_map"))
        is_known = by_dscp is not None or by_pcp is not None
        buffers = [self._row("BUFFER_PG", f"{name}|{priority}").get("profile") for priority in priorities]
        headrooms = [_number(self._row("BUFFER_PROFILE", profile).get("xoff")) for profile in buffers]
        cables = [table[name] for table in self._table("CABLE_LENGTH").values() if name in table]
        return Qos(
            pfc_mode="on" if priorities else "off",
            pfc={priority: paused.get(priority, priority) for priority in priorities},
            ecn=self._ecn(name),
            by_dscp={mark: queues.get(to, to) for mark, to in (by_dscp or {}).items()} if is_known else None,
            by_pcp={mark: queues.get(to, to) for mark, to in (by_pcp or {}).items()} if is_known else None,
            headroom_bytes=min((size for size in headrooms if size is not None), default=None),
            cable_meters=_number(cables[0].removesuffix("m")) if cables else None,
        )

    def _map(self, table: str, key: str | None) -> dict[int, int] | None:
        found = {}
        for listed, text in self._row(table, key).items():
            for source in ranges.numbers(listed):
                target = _number(text)
                if target is not None:
                    found[source] = target
        return found or None

    def _ecn(self, name: str) -> dict[int, Ecn] | None:
        found = {}
        for queue in PRIORITIES:
            if profile := self._row("QUEUE", f"{name}|{queue}").get("wred_profile"):
                row = self._row("WRED_PROFILE", profile)
                if not row:
                    self._gaps.append(f"the WRED profile {profile} is not defined")
                    return None
                if ecn := _marking(row):
                    found[queue] = ecn
        return found


def _marking(profile: Row) -> Ecn | None:
    """Packets are green unless a policer has coloured them."""
    mode = profile.get("ecn", "")
    if (mode == "ecn_all" or "green" in mode) and profile.get("wred_green_enable", "").lower() != "false":
        return Ecn(_number(profile.get("green_min_threshold")), _number(profile.get("green_max_threshold")))
    return None


def _words(row: Row, *more: str) -> str:
    return ", ".join(row[key] for key in (*more, "description") if row.get(key))


def _number(text: str | None) -> int | None:
    return next(iter(ranges.numbers(text or "")), None)
