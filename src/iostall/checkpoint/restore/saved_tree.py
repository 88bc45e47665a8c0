"""A checkpoint's items, nested again as the state was."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from iostall.checkpoint.blocks.layout import Item
from iostall.checkpoint.state.objects import cannot_restore


@dataclass(frozen=True)
class Stored:
    item: Item
    read: Callable[[], Any]
    rank: int = 0  # the saved rank whose index lists the item

    @property
    def place(self) -> tuple[int, int, int]:
        """Equal for tensors that were tied."""
        return self.rank, self.item.block, self.item.offset


class Branch(dict[Any, Any]):
    """A dict or a list of the saved state. Its values are branches and stored items."""

    def __init__(self, entries: Mapping[Any, Any] | None = None) -> None:
        super().__init__(entries or {})
        self.is_list = False
        self.notes: dict[str, Any] = {}

    def without(self, name: str) -> "Branch":
        return Branch({key: inner for key, inner in self.items() if key != name})


def build_tree(stored: list[Stored]) -> Branch:
    root = Branch()
    for leaf in stored:
        path = leaf.item.path
        above = [root]
        for depth, part in enumerate(path, 1):
            branch = above[-1]
            branch.is_list = isinstance(part, list)
            name = part[0] if branch.is_list else part
            if depth == len(path):
                branch.setdefault(name, leaf)
            elif not isinstance(branch.get(name), Branch):  # perhaps in place of another rank's empty dict
                branch[name] = Branch()
            above.append(branch[name])
        for depth, kind, fact in leaf.item.notes:
            above[depth].notes[kind] = fact
    return root


def as_branch(key: str, saved: Any) -> Branch:
    """For a module or an optimizer. One without any state was saved as an empty dict, which is a value."""
    if isinstance(saved, Branch):
        return saved
    if saved.item.is_listed:
        raise cannot_restore(key, "it is a module or an optimizer here, and was not")
    return Branch()
