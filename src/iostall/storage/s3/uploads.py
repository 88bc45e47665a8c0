"""Sends one file to S3, in parts if it is large. Each part is read and hashed first, and then paced on the wire."""

import base64
import contextlib
import errno
import hashlib
import io
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from iostall.storage.backend import BLOCK_BYTES, Source
from iostall.storage.s3 import sockets
from iostall.storage.s3.client import SILENCE_SECONDS, SMALL_BODY_BYTES, AbandonedError, Client
from iostall.storage.s3.failures import may_follow_a_pause
from iostall.storage.s3.url import S3Url
from iostall.system.socket_backlog import await_departure

PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 16
_MEMORY_BYTES = 256 << 20
_FIRST_PIECE_BYTES = 64 << 10  # small, since it waits for the store's answer to the headers, and so may miss its gap
_IDLE_SECONDS = 5.0  # a store may drop a request whose body pauses for longer. Amazon's does so after about 20 s


def content_md5(data: bytes | memoryview) -> str:
    """The store refuses a body that does not match it."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def part_bytes_for(size_bytes: int) -> int:
    return max(PART_BYTES, math.ceil(size_bytes / _MOST_PARTS / BLOCK_BYTES) * BLOCK_BYTES)


@contextlib.contextmanager
def open_upload(client: Client, url: S3Url) -> Iterator[str]:
    """Yields the id of a multipart upload, and aborts that if the block fails.

    If the process dies or the store is away, the upload stays open until ``Backend.abort_writes`` ends it.
    """
    upload_id = client.call("create_multipart_upload", url, Key=url.key)["UploadId"]
    try:
        yield upload_id
    except BaseException:
        with contextlib.suppress(OSError):  # no part is in flight by now; one could survive the abort
            client.call("abort_multipart_upload", url, Key=url.key, UploadId=upload_id)
        raise


def complete_upload(client: Client, url: S3Url, upload_id: str, parts: list[dict[str, Any]]) -> None:
    try:
        client.call("complete_multipart_upload", url, Key=url.key, UploadId=upload_id, MultipartUpload={"Parts": parts})
    except OSError as error:
        # An attempt whose answer was lost may have completed the upload. The parts' tags then give the object's.
        if error.errno != errno.ESTALE or not _has_arrived(client, url, parts):
            raise


def _has_arrived(client: Client, url: S3Url, parts: list[dict[str, Any]]) -> bool:
    try:
        found = client.call("head_object", url, Key=url.key)["ETag"]
        tags = b"".join(bytes.fromhex(part["ETag"].strip('"')) for part in parts)
    except (OSError, ValueError):
        return False
    return bool(found.strip('"') == f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(parts)}")


class PartMemory:
    """Bounds the memory that holds the parts of all of a destination's uploads.

    Buffers are reused while uploads go on, since the kernel takes long to provide fresh pages.
    """

    def __init__(self) -> None:
        self._reset()

    @contextlib.contextmanager
    def buffer(self, size_bytes: int) -> Iterator[memoryview]:
        if self._pid != os.getpid():  # the threads that held memory were the parent's
            self._reset()
        with self._changed:
            self._changed.wait_for(lambda: not self._used_bytes or self._used_bytes + size_bytes <= _MEMORY_BYTES)
            self._used_bytes += size_bytes
            while self._spare and len(self._spare[-1]) != size_bytes:
                self._spare.pop()
            memory = self._spare.pop() if self._spare else None
            while self._spare and self._used_bytes + sum(map(len, self._spare)) > _MEMORY_BYTES:
                self._spare.pop()
        try:
            if memory is None:
                memory = bytearray(size_bytes)
            yield memoryview(memory)
        finally:
            with self._changed:
                self._used_bytes -= size_bytes
                if not self._used_bytes:
                    self._spare.clear()
                elif memory is not None:
                    self._spare.append(memory)
                self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._used_bytes = 0
        self._spare: list[bytearray] = []
        self._pid = os.getpid()


class Upload:
    def __init__(self, client: Client, url: S3Url, source: Source, memory: PartMemory) -> None:
        self._client = client
        self._url = url
        self._source = source
        self._memory = memory
        self._part_bytes = part_bytes_for(source.size_bytes)
        self._failure: BaseException | None = None  # of the first part that failed, which stops the others

    def run(self) -> None:
        if self._source.size_bytes <= self._part_bytes:
            self._send_whole()
        else:
            self._send_in_parts()

    def _send_whole(self) -> None:
        with self._memory.buffer(self._source.size_bytes) as buffer:
            self._source.read_at(buffer, 0)
            self._source.verify()
            self._source.before_publish()
            self._send("put_object", buffer)

    def _send_in_parts(self) -> None:
        with open_upload(self._client, self._url) as upload_id:
            numbers = range(1, math.ceil(self._source.size_bytes / self._part_bytes) + 1)
            with ThreadPoolExecutor(_PARTS_AT_ONCE, "upload") as pool:
                parts = list(pool.map(lambda number: self._try_part(upload_id, number), numbers))
            if self._failure:
                raise self._failure
            self._source.verify()
            self._source.before_publish()
            complete_upload(self._client, self._url, upload_id, parts)

    def _try_part(self, upload_id: str, number: int) -> dict[str, Any]:
        start = (number - 1) * self._part_bytes
        try:
            if not self._failure:
                with self._memory.buffer(min(self._part_bytes, self._source.size_bytes - start)) as buffer:
                    self._source.read_at(buffer, start)
                    answer = self._send("upload_part", buffer, UploadId=upload_id, PartNumber=number)
                return {"PartNumber": number, "ETag": answer["ETag"]}
        except BaseException as error:
            self._failure = self._failure or error
        return {}

    def _send(self, operation: str, data: memoryview, **parameters: Any) -> Any:
        parameters |= {"Bucket": self._url.bucket, "Key": self._url.key, "ContentMD5": content_md5(data)}
        first_piece_bytes = len(data) if len(data) <= SMALL_BODY_BYTES else _FIRST_PIECE_BYTES

        def attempt(s3: Any) -> Any:
            while True:
                body = _PacedBody(data, self._admit)
                sockets.begin_request()
                try:
                    body.await_turn(first_piece_bytes)  # so that a flush that is held opens no request
                    return getattr(s3, operation)(Body=body, ContentLength=len(data), **parameters)
                except Exception as error:
                    if body.failure:
                        raise AbandonedError from body.failure
                    if not (body.has_idled and may_follow_a_pause(error)):  # else the store has not failed
                        raise

        try:
            return self._client.run(self._url, attempt, self._source.slow_down)
        except AbandonedError as error:
            cause = error.__cause__
        assert cause
        raise cause

    def _admit(self, most_bytes: int) -> int:
        if self._failure:
            raise self._failure
        return self._source.admit(most_bytes)


class _PacedBody(io.RawIOBase):
    """A request's body, which botocore reads as it writes to the socket."""

    def __init__(self, data: memoryview, admit: Callable[[int], int]) -> None:
        self.failure: Exception | None = None  # the source's own, which botocore wraps in one of its exceptions
        self.has_idled = False
        self._data = data
        self._admit = admit
        self._position = 0
        self._admitted_bytes = 0  # what is left of the last piece
        self._piece_bytes = 0

    def await_turn(self, most_bytes: int = BLOCK_BYTES) -> None:
        left_bytes = len(self._data) - self._position
        if left_bytes and not self._admitted_bytes:
            self._await_last_piece()
            started = time.monotonic()
            try:
                self._admitted_bytes = self._admit(min(left_bytes, most_bytes))
            except Exception as error:
                self.failure = error
                raise
            self._piece_bytes = self._admitted_bytes
            if self._position and time.monotonic() - started > _IDLE_SECONDS:
                self.has_idled = True

    def _await_last_piece(self) -> None:
        """A whole block, as in a drain, needs no wait: a socket holds no more than that."""
        connection = sockets.request_socket()
        if connection and self._piece_bytes < BLOCK_BYTES:
            await_departure(connection, self._piece_bytes, SILENCE_SECONDS)

    def read(self, size: int = -1) -> Any:
        self.await_turn()
        size_bytes = self._admitted_bytes if size < 0 else min(size, self._admitted_bytes)
        portion = self._data[self._position : self._position + size_bytes]
        self._position += len(portion)
        self._admitted_bytes -= len(portion)
        return portion

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """botocore seeks to learn the length, and to send the body again to the bucket's own region."""
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._data)}[whence]
        return self._position
