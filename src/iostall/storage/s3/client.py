"""Sends requests through botocore, and repeats those that fail for a moment. It is safe in threads and forks."""

import contextlib
import errno
import logging
import os
import random
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import botocore.config
import botocore.session
import botocore.utils

from iostall.inject.variables import OWN_CLIENT
from iostall.storage.s3.failures import as_os_error
from iostall.storage.s3.url import S3Url
from iostall.storage.s3.variables import is_aws_variable, own_variables

T = TypeVar("T")

SMALL_BODY_BYTES = 1 << 20  # up to here a body follows its headers at once
SILENCE_SECONDS = 30  # after which a request is given up
# A store that throttles will recover, but an outage must show soon, so that a restore can turn to the local disks.
_ATTEMPTS = {errno.EBUSY: 12, errno.EIO: 6, errno.ECONNRESET: 6, errno.EPROTO: 3, errno.ENOTCONN: 3, errno.ETIMEDOUT: 2}
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 3.0
_CREDENTIAL_FAILURES = (errno.EACCES, errno.ENOKEY, errno.EPERM)
_MOST_CLIENTS = 8
_jitter = random.SystemRandom()  # the job's own generator must stay as it is
_creating = threading.Lock()
_clients: dict[frozenset[tuple[str, str]], Any] = {}  # by their variables, since each takes 0.1 s to create
_this_thread = threading.local()


class AbandonedError(Exception):
    """Carries the caller's own exception, as its cause, out of a request."""


class Client:
    def __init__(self, variables: Mapping[str, str] | None) -> None:
        """``variables`` replace this process's own AWS variables. Nothing is read before the first request."""
        self._variables = dict(own_variables() if variables is None else variables)
        self._cache_key = frozenset(self._variables.items())

    def call(self, operation: str, url: S3Url, **parameters: Any) -> Any:
        """One operation of botocore's on the bucket of ``url``."""
        return self.run(url, lambda s3: getattr(s3, operation)(Bucket=url.bucket, **parameters))

    def pages(self, operation: str, url: S3Url, **parameters: Any) -> list[Any]:
        """All pages of a listing."""
        return self.run(url, lambda s3: list(s3.get_paginator(operation).paginate(Bucket=url.bucket, **parameters)))

    def run(self, url: S3Url, attempt: Callable[[Any], T], on_throttled: Callable[[], None] = lambda: None) -> T:
        """Calls ``attempt`` with a botocore client, and again after each passing failure.

        botocore's own retries are off: they would hide throttling, and they do not cover the reading of a body.
        """
        count = 0
        while True:
            count += 1
            server = "S3"
            try:
                with _unlogged():
                    s3 = self._botocore_client()
                    server = urllib.parse.urlsplit(s3.meta.endpoint_url).netloc.rpartition("@")[2]
                    return attempt(s3)
            except AbandonedError:
                raise
            except Exception as error:
                failure = as_os_error(error, server, str(url))
            if failure.errno in _CREDENTIAL_FAILURES:
                _clients.pop(self._cache_key, None)  # the next request reads the credentials and the settings anew
            if failure.errno == errno.EBUSY:
                on_throttled()
            if count >= _ATTEMPTS.get(failure.errno or 0, 1):
                raise failure  # outside the handler, so that no traceback shows botocore's text
            longest_seconds = min(_FIRST_PAUSE_SECONDS * 2 ** (count - 1), _LONGEST_PAUSE_SECONDS)
            time.sleep(_jitter.uniform(longest_seconds / 2, longest_seconds))

    def server(self, url: S3Url) -> str:
        """The host to which this node sends the requests: the proxy's if there is one, or else the endpoint's."""

        def find(s3: Any) -> str:
            endpoint = s3.meta.endpoint_url
            with _creating, _environment(self._variables):
                proxies = botocore.utils.get_environ_proxies(endpoint)
            address = proxies.get(urllib.parse.urlsplit(endpoint).scheme, endpoint)
            return urllib.parse.urlsplit(address if "://" in address else f"//{address}").hostname or ""

        return self.run(url, find)

    def _botocore_client(self) -> Any:
        if client := _clients.get(self._cache_key):
            return client
        with _creating:
            client = _clients.get(self._cache_key) or _create_client(self._variables)
            for old in list(_clients)[:-_MOST_CLIENTS]:
                _clients.pop(old, None)
            _clients[self._cache_key] = client
        return client


def _create_client(variables: Mapping[str, str]) -> Any:
    config = botocore.config.Config(
        connect_timeout=15,
        read_timeout=SILENCE_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=64,
        # Several stores refuse botocore's default checksums. Each body has a Content-MD5 instead, which is signed.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},  # so that a body is read only to be sent, and can be paced
        parameter_validation=False,
    )
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("botocore."):
            logging.getLogger(name).addFilter(_is_logged)
    with _environment(variables):
        client = botocore.session.Session().create_client("s3", variables.get("AWS_REGION") or None, config=config)
    client.meta.events.register_last("before-call.s3", _send_small_body_at_once)
    setattr(client, OWN_CLIENT, True)
    return client


def _send_small_body_at_once(params: dict[str, Any], **_: Any) -> None:
    """botocore asks the store's leave for every body that it reads as a file, which costs a round trip."""
    headers = params["headers"]
    if int(headers.get("Content-Length", SMALL_BODY_BYTES + 1)) <= SMALL_BODY_BYTES:
        headers.pop("Expect", None)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """botocore takes its settings from ``os.environ`` alone, and keeps that object to renew credentials.

    The process's real environment stays as it is, since changing that is not safe beside other threads.
    """
    real = os.environ
    if variables != own_variables():
        others = {name: value for name, value in real.items() if not is_aws_variable(name)}
        os.environ = {**others, **variables}  # type: ignore[assignment]  # noqa: B003
    try:
        yield
    finally:
        os.environ = real  # noqa: B003


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """botocore logs each request's token, which a job that logs at the DEBUG level would write to its output."""
    _this_thread.is_unlogged = True
    try:
        yield
    finally:
        _this_thread.is_unlogged = False


def _is_logged(_: logging.LogRecord) -> bool:
    return not getattr(_this_thread, "is_unlogged", False)


def _forget_parents_clients() -> None:
    """A child must not use its parent's connections, or wait for a lock that one of the parent's threads held."""
    global _creating
    _creating = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_forget_parents_clients)
