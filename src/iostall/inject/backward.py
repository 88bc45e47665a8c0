"""Times the wait for gradients at the end of a distributed backward pass."""

from __future__ import annotations

import sys
from time import monotonic_ns

from ..recording.schema import Kind
from .wrap import Compiler, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    class WaitRecorder(Protocol):
        """The part of the tracer that the hook calls."""

        @property
        def distributed(self) -> bool: ...

        @property
        def device(self) -> Any: ...

        def label(self, name: str, /) -> int: ...

        def record(self, kind: int, start_ns: int, label: int, mark: Any, /) -> None: ...


def hook_backward(tracer: WaitRecorder, module: Any) -> None:
    """DDP's all-reduce never passes through Python, and a communication hook would change the result.

    DDP and FSDP wait for their gradients in a callback that autograd runs after the last node. A callback
    queued from the first node runs just before theirs, and from there to the end is the exposed wait.
    """
    queue_callback = module.Variable._execution_engine.queue_callback
    marks: list[tuple[int, Any]] = []

    def graph_done() -> None:
        start_ns = monotonic_ns()
        device = tracer.device
        marks.append((start_ns, device.mark(Kind.COLLECTIVE, always=True) if device else None))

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
    """Registers a hook on the graph's first node. The hook is freed with the graph."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiled, "compiled_autograd_enabled", False):
        return  # it would become part of the compiled graph
    try:
        loss = args[0][0] if isinstance(args[0], (tuple, list)) else args[0]
        loss.grad_fn.register_prehook(hook)
    except Exception:
        pass  # backward itself says what is wrong with its arguments
