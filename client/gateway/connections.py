"""Runs the gateway's HTTP server, in which no caller can hold a connection at the cost of others."""

import asyncio
import gc
import resource
import socket
from typing import Any, ClassVar

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# A load balancer must be the one that closes an idle connection, or it sends requests into one that is closing.
# Google Cloud's waits longest, for 600 s.
_KEEP_ALIVE_S = 620
_PATIENCE_S = 10  # for the headers, for the rest of a refused upload, and for the caller to read its answer
_MAX_HEADER_BYTES = 2**16
_MAX_FILES = 2**15


class _Connection(HttpToolsProtocol):
    """uvicorn's own has a deadline only between an answer and the next byte."""

    max_open: ClassVar[int]
    _open: ClassVar[dict["_Connection", None]] = {}  # the one that has been silent longest comes first

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._deadline: asyncio.TimerHandle | None = None
        self._is_idle = False  # after an answer, and before any byte of the next request
        self._is_in_body = False
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(_PATIENCE_S)
        self._open[self] = None
        if len(self._open) > self.max_open:
            next(one for one in self._open if one._deadline or one._is_in_body)._close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.pop(self, None)
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._open[self] = self._open.pop(self, None)
        if self._is_idle:
            self._close_after(_PATIENCE_S)
        self._header_bytes += 0 if self._is_in_body else len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._is_in_body, self._header_bytes = True, 0  # uploads.py has the body's deadline
        self._close_after(_PATIENCE_S if self.flow.write_paused else None)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()
        self._await_caller()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_caller()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._close_after(_PATIENCE_S)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._close_after(None)
        self._await_caller()

    def _await_caller(self) -> None:
        if self.cycle.response_complete:
            is_done = not (self._is_in_body or self._header_bytes or self.flow.write_paused)
            self._close_after(_KEEP_ALIVE_S if is_done else _PATIENCE_S)
            self._is_idle = is_done

    def _close_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self._close)
        self._is_idle = False

    def _close(self) -> None:
        self._open.pop(self, None)
        self.transport.abort()  # `close` would wait for the caller to read


def run_server(app: FastAPI, listener: socket.socket, *, grace_s: int, processes: int) -> None:
    """Until SIGINT or SIGTERM, after which requests in hand have `grace_s` to end.

    This is one of `processes`, which share the limit on connections equally.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(_MAX_FILES, hard) if hard != resource.RLIM_INFINITY else _MAX_FILES
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    # The other half is for connections that are being accepted, a backlog at a time, and for those to the server.
    _Connection.max_open = files // 2 // processes
    settings = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        backlog=files // 16,
        headers=[("keep-alive", f"timeout={_KEEP_ALIVE_S}")],
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=grace_s,
        log_level="warning",
        access_log=False,
    )
    gc.freeze()  # a full collection of the imported modules would hold up every request in hand
    uvicorn.Server(settings).run([listener])
