"""A rank's orders in a probe, beside those for storage load."""

import os
from collections.abc import Callable
from functools import partial

from iostall.bench.load.layout import file_path
from iostall.bench.load.loads import Loads
from iostall.bench.probe import fio_jobs, gpu, network
from iostall.bench.ranks.context import RankContext
from iostall.system.channel import Message

_NETWORK_TIMEOUT_SECONDS = 60
_GPU_TIMEOUT_SECONDS = 300


class ProbeOrders:
    def __init__(self, context: RankContext, loads: Loads) -> None:
        self._context = context
        self._loads = loads

    def orders(self) -> list[Callable[..., Message | None]]:
        if self._context.setup.kind != "probe":
            return []
        return [self.own_address, self.serve_peers, self.measure_link, self.run_fio, self.measure_gpu]

    def own_address(self, interface: str | None) -> Message:
        """The address of the named interface, or else of the interface that leads to rank 0."""
        if interface:
            return {"address": network.address_of(interface)}
        context = self._context
        if context.rank == 0:
            return {"address": context.setup.placement.address}
        return {"address": context.leader.connection.getsockname()[0]}

    def serve_peers(self, port: int, token: str) -> None:
        address = self._context.setup.placement.listen_address
        self._context.start("iostall-peer", partial(network.serve, address, port, token.encode()))

    def measure_link(self, address: str, port: int, token: str, seconds: float) -> Message:
        work = partial(network.measure, address, port, token.encode(), seconds)
        return self._context.run(work, "the network test", seconds + _NETWORK_TIMEOUT_SECONDS)

    def run_fio(self, operation: str, request_bytes: int, depth: int, seconds: float, direct: bool) -> Message:
        folder = os.path.dirname(self._files()[0])
        write_or_read = "write" if operation == "write" else "read"
        work = partial(fio_jobs.measure, folder, write_or_read, int(request_bytes), int(depth), seconds, direct)
        return self._context.run(work, f"fio in {folder}", seconds)

    def measure_gpu(self) -> Message:
        """The answer is empty on a node without a GPU."""
        if not gpu.is_present():
            return {}
        return self._context.run(partial(gpu.measure, self._files()), "the GPU test", _GPU_TIMEOUT_SECONDS)

    def _files(self) -> list[str]:
        return [file_path(f"{self._loads.folder}/dataset", file) for file in range(len(self._loads.file_sizes))]
