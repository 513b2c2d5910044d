"""Limits on a replica's concurrent requests, on the bytes that they buffer, and on the time to read a body."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from starlette.types import Message, Receive

MAX_BODY_BYTES = 128 * 2**20  # an uncompressed color A4 scan at 600 dpi has 105 MB
MAX_REQUESTS = 128
MAX_REQUESTS_PER_KEY = 64
MAX_BUFFERED_BYTES = 4 * MAX_BODY_BYTES
MAX_BUFFERED_BYTES_PER_KEY = 3 * MAX_BODY_BYTES
READ_TIMEOUT_SECONDS = 20
MIN_BYTES_PER_SECOND = 8 * 2**10
RETRY_HEADERS = {"Retry-After": "1"}


class Quota:
    """A resource with a total limit and a lower limit per key. It is used only on the event loop."""

    def __init__(self, max_total: int, max_per_key: int) -> None:
        self._max_total, self._max_per_key = max_total, max_per_key
        self._usage: Counter[str] = Counter()

    def acquire(self, key_name: str, amount: int) -> None:
        """Add `amount` to the usage of `key_name`, or raise 503 if that would exceed a limit."""
        if self._usage[key_name] + amount > self._max_per_key:
            raise HTTPException(
                503, "This key has too many requests or uploads in progress. Try again shortly.", RETRY_HEADERS
            )
        if self._usage.total() + amount > self._max_total:
            raise HTTPException(503, "The service is busy. Try again shortly.", RETRY_HEADERS)
        self._usage[key_name] += amount

    def release(self, key_name: str, amount: int) -> None:
        self._usage[key_name] -= amount


class RequestLimiter:
    """The request and byte quotas of one replica."""

    def __init__(self) -> None:
        self._request_quota = Quota(MAX_REQUESTS, MAX_REQUESTS_PER_KEY)
        self._byte_quota = Quota(MAX_BUFFERED_BYTES, MAX_BUFFERED_BYTES_PER_KEY)

    @contextmanager
    def admit_request(self, key_name: str, declared_size: int, receive: Receive) -> Iterator[Receive]:
        """Hold a request slot, and yield `receive` with the size limits and the read timeout applied.

        Only received bytes count against the quota, so `declared_size` (the Content-Length) reserves nothing.
        """
        received_size, timeout, is_complete = 0, float(READ_TIMEOUT_SECONDS), False

        async def receive_limited() -> Message:
            nonlocal received_size, timeout, is_complete
            if is_complete:  # the application is waiting for a disconnect
                return await receive()
            loop = asyncio.get_running_loop()
            deadline = loop.time() + timeout
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"The body stalled, or arrived at less than {MIN_BYTES_PER_SECOND // 2**10} KiB/s."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            chunk_size, is_complete = len(message.get("body", b"")), not message.get("more_body")
            # A token bucket: waiting drains it, and each byte refills it.
            timeout = min(READ_TIMEOUT_SECONDS, deadline - loop.time() + chunk_size / MIN_BYTES_PER_SECOND)
            _validate_body_size(received_size + chunk_size)  # a chunked body declares no size
            self._byte_quota.acquire(key_name, chunk_size)
            received_size += chunk_size
            return message

        _validate_body_size(declared_size)
        self._request_quota.acquire(key_name, 1)
        try:
            yield receive_limited
        finally:
            self._request_quota.release(key_name, 1)
            self._byte_quota.release(key_name, received_size)


def _validate_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"A request may hold at most {MAX_BODY_BYTES // 2**20} MiB.")
