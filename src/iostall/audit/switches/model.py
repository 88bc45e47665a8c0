"""A switch as the checks see it. None always means that the files do not say."""

from dataclasses import dataclass, field

PRIORITIES = range(8)
DSCPS = range(64)
ALL_VLANS = frozenset(range(1, 4095))


@dataclass(frozen=True)
class Ecn:
    """The queue lengths at which marking starts, and at which every packet is marked."""

    min_bytes: int | None = None
    max_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Qos:
    """Vendors number their classes in their own ways, so every setting here is given by its egress queue."""

    pfc_mode: str = "off"  # "off", "on", or "auto" if it is negotiated with the neighbour
    pfc: dict[int, int] | None = None  # the queue of each priority that is paused
    ecn: dict[int, Ecn] | None = None  # by queue
    by_dscp: dict[int, int] | None = None  # empty where the mark is not trusted
    by_pcp: dict[int, int] | None = None
    default_queue: int = 0
    has_other_rules: bool = False  # such as access lists, which may override the two maps
    classes: dict[str, int] = field(default_factory=dict)  # the queue of each named class
    class_mtu_bytes: int | None = None  # of the no-drop class, where it has one of its own
    queue_limit_bytes: dict[int, int] = field(default_factory=dict)
    headroom_bytes: int | None = None  # for what still arrives after a pause was sent
    cable_meters: int | None = None


@dataclass(frozen=True, kw_only=True)
class Port:
    """A bundle (a bond or port channel) has no Port. Its members do, with the settings that they inherit."""

    name: str
    description: str = ""
    bundle: str | None = None
    logical: bool = False  # a VLAN's interface or a subinterface, which has no queues
    routed: bool = False
    addresses: tuple[str, ...] = ()
    vlans: frozenset[int] = frozenset()
    mtu_bytes: int | None = None
    mtu_is_default: bool = False
    bytes_per_second: float | None = None
    qos: Qos = field(default_factory=Qos)


@dataclass(frozen=True, kw_only=True)
class Switch:
    dialect: str
    name: str = ""
    files: tuple[str, ...] = ()
    ports: list[Port] = field(default_factory=list)  # without those that are shut down, unused or for management
    vlan_names: dict[int, str] = field(default_factory=dict)
    tunnelled_vlans: frozenset[int] = frozenset()  # carried over the routed ports by VXLAN
    buffer_bytes: int | None = None
    idle_ecn_policies: tuple[str, ...] = ()  # defined, and attached to nothing
    gaps: tuple[str, ...] = ()  # why some values are None
