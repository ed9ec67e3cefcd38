"""Reads the one file of a request, within limits."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from dalidet.client.gateway.ledger import Ledger
from dalidet.client.gateway.upstream import Overloaded

_FORM_BYTES = 2**16  # around the file
_HELD_BYTES = 2**29  # by all requests of all processes together
_STEP_BYTES = 2**16  # less than this is no progress, so a byte now and then does not hide a stall
_READ_TIMEOUT_S = 60
_LOOK_S = 0.02  # between looks at what other processes hold


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    chunks: list[bytes] = field(default_factory=list)
    length: int = 0
    is_dropped: bool = False


class Uploads:
    """Those of one process. When all processes together hold too much, the one that has the slowest upload drops it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._held, self._limit = 0, _HELD_BYTES
        self._arriving: dict[_Upload, float] = {}  # with the time of its last step; the earliest comes first
        self._next_look: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def file_of(self, request: Request, max_bytes: int) -> AsyncIterator[bytes]:
        """The body, or the file in a multipart body. It counts against the memory of all until the block ends."""
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
        too_large = HTTPException(413, f"the file is over the limit of {max_bytes:,} bytes")
        room = max_bytes + is_form * _FORM_BYTES
        if int(request.headers.get("content-length", 0)) > room:
            raise too_large
        self._limit = max(_HELD_BYTES, room)
        upload = _Upload(asyncio.timeout(_READ_TIMEOUT_S))
        try:
            await self._receive(request, upload, room)
            if upload.length > room:
                raise too_large
            file = await _file_in_form(request, upload.chunks) if is_form else b"".join(upload.chunks)
            upload.chunks.clear()
            if len(file) > max_bytes:
                raise too_large
            yield file
        finally:
            self._release(upload)

    async def _receive(self, request: Request, upload: _Upload, room: int) -> None:
        """Until the body ends or is longer than `room`."""
        try:
            async with upload.deadline:
                async for chunk in request.stream():
                    self._add(upload, chunk)
                    if upload.length > room or upload.is_dropped:
                        break
                    await self._make_room(upload)
        except (TimeoutError, ClientDisconnect):
            if not upload.is_dropped:
                raise HTTPException(408, f"the whole file did not arrive within {_READ_TIMEOUT_S} s") from None
        finally:
            self._arriving.pop(upload, None)
            self._publish()
        if upload.is_dropped:
            raise Overloaded("the gateway holds too many uploads, and this one was the slowest")

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        if upload.length % _STEP_BYTES + len(chunk) >= _STEP_BYTES:
            self._arriving.pop(upload, None)
        self._arriving.setdefault(upload, time.monotonic())
        upload.chunks.append(chunk)
        upload.length += len(chunk)
        self._held += len(chunk)
        self._publish()
        self._look_later()

    async def _make_room(self, upload: _Upload) -> None:
        """Where another process must drop an upload, this one is not read on until it has."""
        self._drop_the_slowest()
        while self._ledger.held_by_all() > self._limit and not upload.is_dropped:
            await asyncio.sleep(_LOOK_S)

    def _look_later(self) -> None:
        """Nothing else wakes a process in which every upload has stalled."""

        def look() -> None:
            self._next_look = None
            self._drop_the_slowest()
            self._look_later()

        if self._arriving and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_S, look)

    def _drop_the_slowest(self) -> None:
        """So that those that have stalled longest do not keep out those that arrive."""
        while self._ledger.held_by_all() > self._limit and self._ledger.has_the_slowest():
            slowest = next(iter(self._arriving))
            del self._arriving[slowest]
            self._release(slowest)
            slowest.is_dropped = True
            if not slowest.deadline.expired():
                slowest.deadline.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._held -= upload.length
        upload.length = 0
        upload.chunks.clear()
        self._publish()

    def _publish(self) -> None:
        self._ledger.note(self._held, next(iter(self._arriving.values()), math.inf))


async def _file_in_form(request: Request, chunks: list[bytes]) -> bytes:
    async def again() -> AsyncGenerator[bytes]:
        for chunk in chunks:
            yield chunk

    try:
        form = await MultiPartParser(request.headers, again(), max_files=16, max_fields=16).parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the multipart body cannot be read: {error}") from None
    try:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if len(files) != 1:
            raise HTTPException(400, f"the form holds {len(files)} files; send one, as with curl -F file=@photo.jpg")
        if fields := [name for name, value in form.multi_items() if isinstance(value, str)]:
            raise HTTPException(400, f"the form has the field {fields[0]}; options go in the address, after a ?")
        return await files[0].read()
    finally:
        await form.close()
