"""What a source of host counters looks like."""

from collections.abc import Mapping
from typing import Any, Protocol


class Source(Protocol):
    @property
    def table(self) -> str: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def read(self) -> Mapping[Any, tuple[int, ...]]:
        """Raw counters by a key for each thing counted. Raises OSError or FormatError."""

    def describe(self, key: Any) -> dict[str, object]:
        """What does not change about one thing, its ``name`` included. Called when it first appears."""
