"""What torch.save would write around a tensor's bytes, so that the bytes can be copied straight into place."""

import functools
import io
from typing import Any

import torch


@functools.lru_cache(maxsize=4096)
def frame(dtype: Any, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The bytes that torch.save writes before and after the data of such a tensor."""
    sink = _Sink()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), sink)
    before, after = sink.pieces
    return bytes(before), bytes(after)


@functools.cache
def is_sound() -> bool:
    """Whether ``frame`` works. It relies on an unstable API; if that changes, each tensor goes through torch.save."""
    try:
        sample = torch.arange(24, dtype=torch.bfloat16, device="cpu").reshape(2, 3, 4)
        before, after = frame(sample.dtype, (2, 3, 4))
        data = before + bytes(sample.flatten().view(torch.uint8).tolist()) + after
        return len(before) % 64 == 0 and bool(torch.equal(torch.load(io.BytesIO(data), weights_only=True), sample))
    except Exception:
        return False


class _Sink:
    """Collects what torch.save writes. It seeks over the tensor's data, which starts a new piece."""

    def __init__(self) -> None:
        self.pieces = [bytearray()]

    def write(self, data: bytes) -> int:
        self.pieces[-1] += data
        return len(data)

    def seek(self, *_: int) -> None:
        self.pieces.append(bytearray())

    def flush(self) -> None:
        pass
