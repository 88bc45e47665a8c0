"""How the ranks agree. It has gloo connections of its own, so it never takes part in the training's collectives."""

import datetime
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from iostall.checkpoint import gloo
from iostall.errors import CheckpointError, IostallError

T = TypeVar("T")


class Peers:
    """For one thread at a time. The group is not registered, so it outlives destroy_process_group."""

    def __init__(self, timeout_seconds: float, *, alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        self._group: Any = None
        # Longer than any wait of a peer's that has a timeout of its own.
        self._timeout = datetime.timedelta(seconds=2 * timeout_seconds + 60)
        self.address: str | None = None  # or the interface, on which this rank listens
        if not alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._group, self.address = _reaching(lambda: gloo.connect(self._timeout))

    def gather(self, value: T) -> list[T]:
        """Everyone's, for everyone."""
        if not self._group:
            return [value]
        data = pickle.dumps(value)
        longest = int(max(size.item() for size in self._all_gather(torch.tensor([len(data)], device="cpu"))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(one.numpy()) for one in self._all_gather(padded)]

    def collect(self, data: bytes) -> list[bytes]:
        """Everyone's, for rank 0 alone."""
        sizes, found = self.gather(len(data)), [data]
        if self.rank:
            self.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), 0)
            return []
        for rank in range(1, self.size):
            self.receive(received := torch.empty(sizes[rank], dtype=torch.uint8, device="cpu"), rank)
            found.append(received.numpy().tobytes())
        return found

    def together(self, work: Callable[[], T]) -> list[T]:
        """Everyone's result. If the work fails anywhere, it fails everywhere."""
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        outcomes = self.gather((result, failure and _describe(failure)))
        for rank, (_, problem) in enumerate(outcomes):
            if problem:
                raise CheckpointError(f"rank {rank}: " * (self.size > 1) + str(problem)) from failure
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def on(self, is_mine: bool, work: Callable[[], object]) -> None:
        """Work for some ranks, whose failure is everyone's."""

        def attempt() -> None:
            if is_mine:
                work()

        self.together(attempt)

    def from_rank(self, rank: int, work: Callable[[], T]) -> T:
        return cast(T, self.together(lambda: work() if rank == self.rank else None)[rank])

    def start_vote(self, yes: bool) -> Callable[[], bool]:
        """Without waiting. What it returns says whether anyone said yes."""
        votes = torch.tensor([int(yes)], device="cpu")
        work = self._group and _reaching(lambda: self._group.allreduce([votes]))

        def count() -> bool:
            if work:
                _reaching(work.wait)
            return bool(votes.item())

        return count

    def send(self, tensor: Any, rank: int) -> None:
        _reaching(lambda: self._group.send([tensor], rank, 0).wait(self._timeout))

    def receive(self, tensor: Any, rank: int) -> None:
        _reaching(lambda: self._group.recv([tensor], rank, 0).wait(self._timeout))

    def _all_gather(self, tensor: Any) -> list[Any]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        _reaching(lambda: self._group.allgather([gathered], [tensor]).wait())
        return gathered


def _reaching(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except RuntimeError as error:
        raise CheckpointError(f"another rank has died, or did not make the same call: {error}") from error


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: " * bool(error.filename) + error.strerror
    return str(error) if isinstance(error, IostallError) else repr(error)
