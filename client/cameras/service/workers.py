"""Processes that each watch some of the cameras. They write no file: their lines go to the parent."""

import gc
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dalidet.client.cameras.account import Fields, Report
from dalidet.client.cameras.overload import REPORT_INTERVAL_S
from dalidet.client.cameras.results import LiveFrame, Position, Result
from dalidet.client.cameras.servers import Address, Servers
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling, Watch
from dalidet.client.children import kill_child, read_messages, start_child, write_message

_HUNG_S = 60.0  # without a message, though one is due every second


class Start(NamedTuple):
    name: str
    camera: Camera
    position: Position


class Stop(NamedTuple):
    name: str


class Share(NamedTuple):
    share: float


class Lines(NamedTuple):
    camera: str
    frame: str | None  # its line as JSON, which the parent then need not make
    arrived_s: float  # by `time.monotonic`, which all processes share
    events: list[Fields]
    position: Position


class Reports(NamedTuple):
    reports: list[Report]


class Stopped(NamedTuple):
    last: Report


class Said(NamedTuple):
    level: int
    text: str


class Ended(NamedTuple):
    worker: "Worker"


Message = Lines | Reports | Stopped | Said | Ended


class Worker:
    """The parent's side. Its messages go into `inbox`, and the last is `Ended`."""

    def __init__(self, address: Address, inbox: queue.Queue[Message], *, is_shared: bool) -> None:
        self.is_shared = is_shared  # whether it may get more than one camera
        self._child = start_child(main, environment={"GRPC_VERBOSITY": "NONE"})
        self._listening_s: float | None = None  # since when the parent has waited for its next message
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()  # so that a hung worker holds no one up
        self.send(address)
        threading.Thread(target=self._write, name="dalidet-orders", daemon=True).start()
        threading.Thread(target=self._read, args=[inbox], name="dalidet-worker", daemon=True).start()

    def send(self, order: Address | Start | Stop | Share) -> None:
        self._orders.put(order)

    def is_hung(self) -> bool:
        return time.monotonic() - (self._listening_s or time.monotonic()) > _HUNG_S

    def kill(self) -> None:
        self._orders.put(None)
        kill_child(self._child)

    def _write(self) -> None:
        with suppress(OSError, ValueError):  # it has ended, as `_read` will say
            for order in iter(self._orders.get, None):
                write_message(self._child.stdin, order)

    def _read(self, inbox: queue.Queue[Message]) -> None:
        assert self._child.stdout
        self._listening_s = time.monotonic()
        with self._child.stdout as pipe:
            for message in read_messages(pipe):
                self._listening_s = None
                inbox.put(message)
                self._listening_s = time.monotonic()
        inbox.put(Ended(self))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Said(record.levelno, record.getMessage()))


class _Cameras:
    """The worker's side."""

    def __init__(self, address: Address, pipe: Any) -> None:
        self._address, self._pipe = address, pipe
        self._sending, self._reporting = threading.Lock(), threading.Lock()
        self._watches: dict[str, Watch] = {}
        self._servers: dict[str | None, Servers] = {}  # by model
        self._share = 1.0

    def send(self, message: Message) -> None:
        with self._sending, suppress(BrokenPipeError):
            write_message(self._pipe, message)

    def obey(self, order: Start | Stop | Share) -> None:
        match order:
            case Start(name, camera, position):
                if camera.model not in self._servers:
                    self._servers[camera.model] = Servers(self._address, camera.model)
                servers = self._servers[camera.model]
                self._watches[name] = Watch(name, camera, position, Handling(), servers, partial(self._pass_on, name))
            case Stop(name):
                threading.Thread(target=self._stop, args=[name], daemon=True).start()
            case Share(share):
                self._share = share
        for watch in list(self._watches.values()):
            watch.pacer.share = self._share

    def keep_reporting(self) -> None:
        while True:
            time.sleep(REPORT_INTERVAL_S)
            with self._reporting:
                self.send(Reports([watch.account.report() for watch in list(self._watches.values())]))

    def _pass_on(self, name: str, result: Result) -> None:
        events = [{"type": "event", "camera": name, **one.fields()} for one in result.events]
        if isinstance(frame := result.frame, LiveFrame):
            text = json.dumps({"type": "frame", "camera": name, **frame.fields()})
            self.send(Lines(name, text, frame.arrived_s, events, result.position))
        elif events:
            self.send(Lines(name, None, 0.0, events, result.position))

    def _stop(self, name: str) -> None:
        self._watches[name].close()
        with self._reporting:
            self.send(Stopped(self._watches.pop(name).account.report()))


def main() -> None:
    """It ends with its parent, which closes the pipe even when it is killed."""
    # A service manager signals every process at once, and the parent must still get the last lines.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    orders = read_messages(sys.stdin.buffer)
    cameras = _Cameras(next(orders), pipe)
    logger = logging.getLogger("dalidet")
    logger.addHandler(_Forwarder(cameras.send))
    logger.setLevel(logging.INFO)
    threading.Thread(target=cameras.keep_reporting, daemon=True).start()
    gc.freeze()  # a full collection of the libraries' objects would stall every camera
    for order in orders:
        cameras.obey(order)
    os._exit(0)
