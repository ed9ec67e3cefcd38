"""Reads the one file of a request, within limits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from dalidet.client.gateway.upstream import Overloaded

_FORM_BYTES = 2**16  # around the file
_HELD_BYTES = 2**29  # by all requests together
_READ_TIMEOUT_S = 60


class Uploads:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def file_of(self, request: Request, max_bytes: int) -> AsyncIterator[bytes]:
        """The body, or the file in a multipart body. It counts against the memory of all until the block ends."""
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
        too_large = HTTPException(413, f"the file is over the limit of {max_bytes:,} bytes")
        room, chunks = max_bytes + is_form * _FORM_BYTES, list[bytes]()
        if int(request.headers.get("content-length", 0)) > room:
            raise too_large
        length = 0
        try:
            try:
                async with asyncio.timeout(_READ_TIMEOUT_S):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        length, self._held = length + len(chunk), self._held + len(chunk)
                        if length > room:
                            raise too_large
                        if self._held > max(_HELD_BYTES, room):
                            raise Overloaded("the gateway is overloaded: it holds too many uploads")
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"the whole file did not arrive within {_READ_TIMEOUT_S} s") from None
            file = await _file_in_form(request, chunks) if is_form else b"".join(chunks)
            chunks.clear()
            if len(file) > max_bytes:
                raise too_large
            yield file
        finally:
            self._held -= length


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
