"""A DCP storage writer. DCP plans and deduplicates, and each rank's items take the way of any other save."""

from typing import Any

import torch
from torch.distributed.checkpoint import StorageWriter
from torch.distributed.checkpoint.planner import WriteItemType

from iostall.checkpoint import framing
from iostall.checkpoint.engine import Engine
from iostall.checkpoint.flatten import Leaf
from iostall.checkpoint.store.manifest import DCP
from iostall.errors import CheckpointError


class Writer(StorageWriter):  # type: ignore[misc]
    def __init__(self, engine: Engine, step: int, pin: bool) -> None:
        self._engine, self._step, self._pin = engine, step, pin
        engine.open_writers.add(self)
        engine.persister()  # the ranks connect now, and not in the thread of async_save

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Its future is done once all nodes have the checkpoint on their disks."""
        try:
            _, writing = self._engine.save(self._step, lambda: _leaves(plan, planner), pin=self._pin, kind=DCP)
        finally:
            self._engine.open_writers.discard(self)
        writing.result()
        done = torch.futures.Future()
        done.set_result([])
        return done

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise CheckpointError("this writer takes no checkpoint_id: the Checkpointer names the folder")

    def set_up_storage_writer(self, *_: object, **__: object) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def finish(self, metadata: object, results: object) -> None:
        """The agent commits, once every node has flushed."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def _leaves(plan: Any, planner: Any) -> list[Leaf]:
    leaves = []
    for item in plan.items:
        key, value, shard = item.index.fqn, planner.resolve_data(item), None
        path = tuple(
            [part] if isinstance(part, int) else part for part in getattr(planner, "mappings", {}).get(key, (key,))
        )
        if item.type == WriteItemType.BYTE_IO:
            value = framing.deserialized(value.getbuffer())
        elif item.type == WriteItemType.SHARD:
            shard = (tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.size))
        leaves.append(Leaf(key, path, value, shard))
    return leaves
