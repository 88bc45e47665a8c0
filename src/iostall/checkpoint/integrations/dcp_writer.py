"""A DCP storage writer that saves its items like any other checkpoint.

DCP's plan gives each key that is not sharded to one rank, whether or not the others hold the same. So each rank saves
all that it holds, and the replicas that really are equal are stored once.
"""

from typing import Any

import torch
from torch.distributed.checkpoint import StorageWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.planner import WriteItemType

from iostall.checkpoint.engine import Engine
from iostall.checkpoint.state import pickling
from iostall.checkpoint.state.flatten import FlatState, Leaf
from iostall.checkpoint.store.manifest import DCP
from iostall.errors import CheckpointError


class Writer(StorageWriter):  # type: ignore[misc]
    def __init__(self, engine: Engine, step: int, pin: bool) -> None:
        self._engine = engine
        self._step = step
        self._pin = pin
        self._own_items: list[Any] = []
        engine.open_writers.add(self)
        engine.persister()  # the ranks connect now, and not in the thread of async_save

    def write_data(self, plan: Any, planner: Any) -> Any:
        """The returned future is done: all nodes have the checkpoint on their disks by then."""
        try:
            _, writing = self._engine.save(self._step, lambda: self._flatten(plan, planner), pin=self._pin, kind=DCP)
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
        self._own_items = plan.items
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def finish(self, metadata: object, results: object) -> None:
        """The agent commits, once every node has flushed."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False

    def _flatten(self, plan: Any, planner: Any) -> FlatState:
        own_items = self._own_items
        if isinstance(planner, DefaultSavePlanner):  # its local plan is empty if DCP has cached it
            own_items = create_default_local_save_plan(planner.state_dict, True).items
        items = {item.index: item for item in (*own_items, *plan.items)}
        return FlatState([_leaf(item, planner) for item in items.values()], is_copy=True)


def _leaf(item: Any, planner: Any) -> Leaf:
    key = item.index.fqn
    value = planner.resolve_data(item)
    parts = getattr(planner, "mappings", {}).get(key, (key,))
    path = tuple([part] if isinstance(part, int) else part for part in parts)
    if item.type == WriteItemType.BYTE_IO:
        return Leaf(key, path, pickling.deserialize(value.getbuffer()))
    if item.type == WriteItemType.SHARD:
        return Leaf(key, path, value, (tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.size)))
    return Leaf(key, path, value)
