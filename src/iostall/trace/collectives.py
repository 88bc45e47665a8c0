"""Times the wait in collectives, without taking part in them."""

from __future__ import annotations

import contextlib
import os
import sys
from time import monotonic_ns

from ..recording.schema import Kind
from .tracer import Tracer
from .wrap import Compiler, replace, timed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each release has most of these. The calls on Python objects are built from them.
_COLLECTIVES = (
    "all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all all_to_all_single barrier "
    "broadcast gather monitored_barrier recv reduce reduce_scatter reduce_scatter_single "
    "reduce_scatter_tensor scatter send"
)


def hook_calls(tracer: Tracer, module: Any) -> None:
    def wrapper(original: Any) -> Any:
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with contextlib.suppress(Exception):
                tracer.distributed = module.get_world_size() > 1
                tracer.note(
                    "rank",
                    rank=module.get_rank(),
                    world_size=module.get_world_size(),
                    backend=str(module.get_backend()),
                    gloo_interfaces=os.environ.get("GLOO_SOCKET_IFNAME"),
                )
            return result

        return init_process_group

    replace(module, "init_process_group", wrapper)
    for name in _COLLECTIVES.split():
        if hasattr(module, name):
            replace(module, name, timed(tracer, Kind.COLLECTIVE, name))


def hook_waits(tracer: Tracer, module: Any) -> None:
    if module.is_available():
        replace(module.Work, "wait", timed(tracer, Kind.COLLECTIVE, "wait"))
        # DDP sends the model's buffers before each forward pass, so a late rank 0 is waited for there.
        replace(module, "_broadcast_coalesced", timed(tracer, Kind.COLLECTIVE, "broadcast buffers"))


def hook_backward(tracer: Tracer, module: Any) -> None:
    """DDP's all-reduce never passes through Python, and a communication hook would change the result.

    DDP and FSDP wait for their gradients in a callback that autograd runs after the last node. A callback
    queued from the first node runs just before theirs, and from there to the end is the exposed wait.
    """
    queue_callback = module.Variable._execution_engine.queue_callback
    marks: list[tuple[int, Any]] = []

    def graph_done() -> None:
        marks.append((monotonic_ns(), tracer.device and tracer.device.mark(Kind.COLLECTIVE, always=True)))

    def graph_starts(_: Any) -> None:
        queue_callback(graph_done)

    def wrapper(original: Any) -> Any:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if Compiler.is_compiling() or not tracer.distributed:
                return original(*args, **kwargs)
            _before_first_node(args, graph_starts)
            marks.clear()
            result = original(*args, **kwargs)
            if marks:
                start_ns, mark = marks.pop()
                tracer.record(Kind.COLLECTIVE, start_ns, tracer.label("gradients"), mark)
            return result

        return backward

    replace(module, "backward", wrapper)


def _before_first_node(args: tuple[Any, ...], hook: Any) -> None:
    """The hook goes when the graph does."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiled, "compiled_autograd_enabled", False):
        return  # it would become part of the compiled graph
    try:  # noqa: SIM105 (this is a hot path)
        (args[0][0] if isinstance(args[0], (tuple, list)) else args[0]).grad_fn.register_prehook(hook)
    except Exception:
        pass  # backward itself says what is wrong with its arguments
