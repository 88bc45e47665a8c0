"""Copies saved tensors into the job's own, after checking that no copy would undo another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from iostall.checkpoint.blocks.layout import Item
from iostall.checkpoint.state.objects import as_bytes, cannot_restore, is_sharded, local_part, shard_of


@dataclass(frozen=True)
class Fill:
    key: str
    target: Any
    read: Callable[[], Any]
    item: Item | None  # None for a tensor inside a pickled value
    place: Any = None  # equal for tensors that were tied when they were saved


def fits(fill: Fill) -> bool:
    """Whether this rank saved exactly the part that the target holds."""
    if fill.item is None:
        return True
    if not is_sharded(fill.target):
        return fill.item.shape == tuple(fill.target.shape)
    return fill.item.shard == shard_of(fill.target) and fill.item.shape == tuple(local_part(fill.target).shape)


def apply(fill: Fill) -> None:
    _copy(local_part(fill.target), fill.read())


def is_expanded(tensor: Any) -> bool:
    """Whether several of its elements are one place in memory."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def refuse_conflicts(fills: list[Fill]) -> None:
    """Targets that share memory now, and did not when they were saved, cannot all get their values."""
    for group in _overlapping(fills):
        first = group[0]
        if len(group) == 1 and local_part(first.target).is_contiguous():
            continue
        if len(group) == 1 and not _may_overlap_itself(local_part(first.target)):
            continue
        if len(group) > 1 and all(_is_tied(first, other) for other in group[1:]):
            continue
        _rehearse(group)


def _copy(target: Any, source: Any) -> None:
    if target.layout == torch.strided and is_expanded(target):
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        target = target[once]
        source = source[once]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def _overlapping(fills: list[Fill]) -> Iterator[list[Fill]]:
    """Groups of targets whose ranges of memory overlap."""
    spans = []
    for number, fill in enumerate(fills):
        target = local_part(fill.target)
        if target.layout == torch.strided and target.numel() and not target.is_quantized:
            spans.append((str(target.device), *_span(target), number))
    group: list[Fill] = []
    reach = ("", 0)
    for device, start, end, number in sorted(spans):
        if group and (device, start) >= reach:
            yield group
            group = []
        group.append(fills[number])
        reach = max(reach, (device, end))
    if group:
        yield group


def _span(tensor: Any) -> tuple[int, int]:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


def _may_overlap_itself(tensor: Any) -> bool:
    """False for a transposed or sliced tensor, where each dimension steps over all finer ones."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def _is_tied(first: Fill, other: Fill) -> bool:
    """Whether two tensors were tied when they were saved, and still are."""
    return first.place is not None and first.place == other.place and _view(first.target) == _view(other.target)


def _view(tensor: Any) -> tuple[Any, ...]:
    local = local_part(tensor)
    return local.data_ptr(), local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()


def _rehearse(group: list[Fill]) -> None:
    """Fills a scratch copy of the shared memory, and reads each tensor back."""
    targets = [local_part(fill.target) for fill in group]
    widest = max(target.element_size() for target in targets)
    start = min(target.data_ptr() for target in targets) // widest * widest
    end = max(_span(target)[1] for target in targets)
    scratch = torch.zeros(-(-(end - start) // widest) * widest, dtype=torch.uint8, device="cpu")
    views = []
    for fill, target in zip(group, targets, strict=True):
        offset = (target.data_ptr() - start) // target.element_size()
        view = scratch.view(target.dtype).as_strided(target.shape, target.stride(), offset)
        if target.is_conj():
            view = view.conj()
        if target.is_neg():
            view = view._neg_view()
        _copy(view, fill.read())
        views.append(view)
    for fill, view in zip(group, views, strict=True):
        if not torch.equal(as_bytes(view), as_bytes(fill.read())):
            other = next((member.key for member in reversed(group) if member is not fill), None)
            if other is None:
                raise cannot_restore(fill.key, "its elements share their memory here, and they differed")
            raise cannot_restore(other, f"it shares its memory with {fill.key}, and they differed")
