"""What each journal record must hold. One that does not is counted as damaged, and left out."""

from collections.abc import Mapping
from types import UnionType
from typing import TypeAlias

# A type; a list with the shape of all its items; or a mapping from each required key to its value's shape.
Shape: TypeAlias = type | UnionType | list["Shape"] | Mapping[str, "Shape"]

_NUMBER = int | float
_DISK: Shape = {"path": str, "free_bytes": _NUMBER, "is_named": bool}
_SAVE: Shape = {
    "path": [str],
    "status": str,
    "step": int | None,
    "size_bytes": int,
    "saved_ns": int,
    "durable_ns": int | None,
}
_WRITTEN: Shape = {"start_seconds": _NUMBER, "end_seconds": _NUMBER, "bytes": _NUMBER, "complete": bool}
_TOPOLOGY: Shape = {
    "mount": str,
    "fstype": str,
    "source": str,
    "remote": bool,
    "in_memory": bool,
    "client_version": str,
    "links": [{"name": str, "bytes_per_second": _NUMBER | None}],
}
RECORD_SHAPES: dict[str, Mapping[str, Shape]] = {
    "table": {"name": str, "columns": list},
    "process": {"id": int, "pid": int},
    "rank": {"owner": int, "rank": int},
    "label": {"owner": int, "label": int, "name": str},
    "loader": {"owner": int, "label": int},
    "batch": dict.fromkeys(
        ("owner", "label", "tensors", "tensor_bytes", "pickled_bytes", "objects", "custom_objects"), int
    ),
    "compute": {"owner": int, "threads": int},
    "gpu": {"owner": int},
    "cpus": {"owner": int, "allowed": int},
    "dropped": {"owner": int, "events": int},
    "mount": {"id": int, "point": str, "fstype": str, "source": str, "device": str, "remote": bool},
    "peer": {"id": int, "address": str},
    "path": {"target": int, "state": int, "path": str},
    "file": {"id": int, "target": int, "path": str, "kind": str, "written": bool},
    "line": {"path": str, "line": int, "function": str},
    "startup": {"owner": int, "start_ns": int, "run_queue_ns": int, "between_imports_ms": list},
    "rerun": {"options": list, "command": list, "output": str, "disks": [_DISK]},
    "loaded": {"owner": int, "path": str, "key": int, "start_ns": int, "duration_ns": int},
    "hung": {"owner": int, "tid": int, "target": int, "state": int, "path": str, "since_ns": int, "ended": bool},
    "entity": {"id": int, "table": str, "name": str},
    "uses": {"pid": int, "target": int},
    "source": {"name": str, "status": str},
    "limit": {"text": str},
    "bench": {"kind": str, "path": str},
    "member": {"rank": int, "node": int, "host": str, "topology": _TOPOLOGY},
    "workload": {"config": dict},
    "trial": {
        "trial": int,
        "stage": str,
        "phase": str,
        "visit": int,
        "start_unix_seconds": _NUMBER,
        "seconds": float,
        "checkpoints": [_WRITTEN],
        "nodes": int,
        "writers": int | None,
        "bytes_per_second": _NUMBER | None,
    },
    "mark": {"trial": int, "start_ns": int},
    "load": {"trial": int, "operation": int, "bytes": int, "seconds": float, "cached_bytes": int},
    "queued": {"trial": int, "seconds": float},
    "log": {"text": str},
    "checkpoints": {"path": str, "saves": [_SAVE], "direct": [{"path": str, "reason": str}]},
    "caveat": {"text": str},
    "stopped": {"reason": str},
    "tuning": {"confirmed": bool, "stage": str},
    "probe": {"section": str, "result": dict},
    "series": {"id": int, "name": str, "host": str, "labels": dict},
    "event": {"kind": str, "name": str, "host": str, "duration_ns": int, "details": dict},
}


def has_shape(value: object, shape: Shape) -> bool:
    """Keys that the shape does not name are allowed, since a later release may add them."""
    if isinstance(shape, type | UnionType):
        return isinstance(value, shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(has_shape(item, shape[0]) for item in value)
    return isinstance(value, dict) and all(key in value and has_shape(value[key], part) for key, part in shape.items())
