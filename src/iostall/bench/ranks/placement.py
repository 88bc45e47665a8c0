"""Which rank this process is, by its launcher's variables, and how the ranks find rank 0."""

import contextlib
import datetime
import os
import re
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

from iostall.errors import IostallError
from iostall.system.channel import Message, StoppedError
from iostall.system.deadline import call_in_child
from iostall.units import format_duration

# SLURM_NTASKS is set in a batch script too, where nothing has been launched. The step's own count is not.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_SMALL_SEGMENT_BYTES = 1200  # orders must get through on a path whose MTU is broken


@dataclass(frozen=True)
class Placement:
    rank: int
    ranks: int
    address: str = "127.0.0.1"
    port: int = 0
    launched: bool = False  # else this process starts all ranks
    store_key: str | None = None  # set if torchrun's store occupies the port; the key there holds another port

    @property
    def listen_address(self) -> str:
        if re.fullmatch(r"localhost|127\.[\d.]+", self.address):
            return socket.gethostbyname(self.address)
        return ""


def find_placement(environment: Mapping[str, str], local_ranks: int | None, default_ranks: int) -> Placement:
    names = next((pair for pair in _VARIABLES if all(name in environment for name in pair)), None)
    if names is None:
        return Placement(0, local_ranks or default_ranks)
    rank = _whole_number(environment, names[0])
    ranks = _whole_number(environment, names[1])
    if rank >= ranks:
        raise IostallError(f"{names[0]} is {rank}, which is not below {names[1]}, {ranks}")
    if ranks == 1:
        return Placement(0, local_ranks or default_ranks)
    if local_ranks:
        raise IostallError(f"--ranks is for running alone, and a launcher has started {ranks} ranks ({names[1]})")
    address = environment.get("MASTER_ADDR") or first_host(environment.get("SLURM_STEP_NODELIST", ""))
    if not address:
        raise IostallError("MASTER_ADDR is not set; set it to the host of rank 0")
    if "MASTER_PORT" in environment or "SLURM_JOB_ID" not in environment:
        port = _whole_number(environment, "MASTER_PORT", "29500")
    else:
        job_id = _whole_number(environment, "SLURM_JOB_ID")
        step_id = _whole_number(environment, "SLURM_STEP_ID", "0")
        port = 20000 + (job_id * 16 + step_id) % 9000
    if not 0 < port < 65536:
        raise IostallError(f"MASTER_PORT is {port}, which is not a port")
    shares_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    key = f"iostall/port/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}" if shares_store else None
    return Placement(rank, ranks, address, port, True, key)


def count_nodes(environment: Mapping[str, str], placement: Placement) -> int:
    """The launcher's count of nodes, or else one for each rank. A real run counts the nodes that join."""
    if not placement.launched:
        return 1
    for name in ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES"):
        if name in environment:
            return max(1, _whole_number(environment, name))
    return placement.ranks


def first_host(node_list: str) -> str:
    """The first host of a Slurm host list such as ``rack[1-2]-gpu[08-15,20],login``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def listen(address: str, port: int) -> socket.socket:
    dual_stack = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    return socket.create_server((address, port), family=family, dualstack_ipv6=dual_stack, backlog=4096)


def listen_for_ranks(placement: Placement, timeout_seconds: float) -> socket.socket:
    """Open the socket on which rank 0 accepts the other ranks."""
    try:
        listener = listen(placement.listen_address, 0 if placement.store_key else placement.port)
    except OSError as error:
        raise IostallError(
            f"cannot listen on port {placement.port}: {os.strerror(error.errno or 0)}; set MASTER_PORT"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SMALL_SEGMENT_BYTES)
    if placement.store_key:
        _port_from_store(placement, timeout_seconds, listener.getsockname()[1])
    return listener


def connect_to_leader(placement: Placement, timeout_seconds: float) -> socket.socket:
    deadline = time.monotonic() + timeout_seconds
    port = _port_from_store(placement, timeout_seconds) if placement.store_key else placement.port
    while True:
        try:
            return socket.create_connection((placement.address, port), min(10, timeout_seconds))
        except OSError as error:
            if time.monotonic() > deadline:
                raise StoppedError(
                    f"rank 0 was not reached at {placement.address}:{port} within {format_duration(timeout_seconds)}: "
                    f"{error}"
                ) from None
            time.sleep(0.2)


def configure_connection(connection: socket.socket, timeout_seconds: float) -> socket.socket:
    connection.settimeout(timeout_seconds)
    with contextlib.suppress(OSError):  # a local pair has no such option
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _port_from_store(placement: Placement, timeout_seconds: float, own_port: int | None = None) -> int:
    def exchange() -> Message:  # in a child, so that PyTorch stays out of the process that forks the load
        from torch.distributed import TCPStore

        store = TCPStore(placement.address, placement.port, timeout=datetime.timedelta(seconds=timeout_seconds))
        if own_port:
            store.set(placement.store_key, str(own_port))
        return {"port": int(store.get(placement.store_key))}

    return int(call_in_child(exchange, "rank 0, through torchrun's store,", timeout_seconds)["port"])


def _whole_number(environment: Mapping[str, str], name: str, default: str = "") -> int:
    text = environment.get(name, default).strip()
    if not text.isdecimal():
        raise IostallError(f"{name} is {text!r}, which is not a whole number")
    return int(text)
