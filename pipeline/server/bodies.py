"""Receive request bodies within limits on their size, their total and their pace."""

import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from headrace import limits
from headrace.errors import BusyError


class Bodies:
    """Counts the bytes of all the requests being served, so that many clients cannot exhaust memory together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._budget = max(limit, limits.BUFFERED_REQUEST_BYTES)
        self._held = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts against the total until the block ends."""
        declared = request.headers.get("content-length", "")
        self._check(int(declared) if declared.isdecimal() else 0)
        chunks, size = [], 0
        try:
            async for chunk in _chunks(request):
                chunks.append(chunk)
                size += len(chunk)
                self._held += len(chunk)
                self._check(size)
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held -= size

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body passes the limit of {self._limit:,} bytes on request size")
        if self._held > self._budget:
            raise BusyError(f"the requests being served pass the limit of {self._budget:,} bytes in all")


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, f"got Content-Encoding {encoding!r}, expected gzip, deflate or none")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    stream = request.stream()
    while True:
        try:
            with anyio.fail_after(limits.REQUEST_PAUSE_SECONDS):
                chunk = await anext(stream, b"")
        except TimeoutError:
            raise HTTPException(408, f"the body paused for over {limits.REQUEST_PAUSE_SECONDS} seconds") from None
        if not chunk:
            break
        if encoding == "identity":
            yield chunk
            continue
        try:
            # A piece at a time, so that the size is checked, and other requests run, as the body grows.
            while piece := inflater.decompress(chunk, 2**20):
                yield piece
                chunk = inflater.unconsumed_tail
                await anyio.lowlevel.checkpoint()
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        if inflater.unused_data:
            raise HTTPException(400, f"the body goes on after its {encoding} stream")
    if encoding != "identity" and not inflater.eof:
        raise HTTPException(400, f"the body's {encoding} stream is cut short")
