"""Runs the gateway in one process, or in several on one port, since one Python process cannot keep up with a GPU."""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from dalidet.client.children import Child, kill_child, read_messages, start_child, write_message
from dalidet.client.gateway.app import make_app
from dalidet.client.gateway.connections import run_server
from dalidet.client.gateway.cors import allow_origins
from dalidet.client.gateway.ledger import Ledger
from dalidet.client.gateway.meters import SHARED_FOLDER_VARIABLE
from dalidet.client.gateway.models import Models
from dalidet.client.rpc.connection import Access, Connection
from dalidet.client.rpc.dispatcher import Pace
from dalidet.errors import InputError, ServerError
from dalidet.files import folder_lock, scratch_beside
from dalidet.machine import core_count
from dalidet.thresholds import ThresholdsFile

log = logging.getLogger(__name__)

_MAX_DEFAULT_PROCESSES = 4
_CORES_PER_PROCESS = 4  # the others are for a server on the same machine
_SHORTEST_LIFE_S = 1.0  # a process that dies sooner is replaced only then
_EXIT_S = 5  # after the grace of the requests in hand
_LEDGER = "ledger"


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """It is pickled for the processes, which keeps its secrets off their command lines."""

    url: str
    name: str
    access: Access | None
    timeout_s: float
    token: str | None
    max_bytes: int | None
    thresholds: ThresholdsFile | None
    origins: list[str]

    def __post_init__(self) -> None:
        """Raises `InputError` here, rather than in each process."""
        Pace(1, self.timeout_s)
        Connection(self.url, self.name, self.access).close()

    @property
    def grace_s(self) -> int:
        return round(self.timeout_s) + 1


def default_processes() -> int:
    """Only Linux spreads the connections of one port over several sockets."""
    return max(1, min(_MAX_DEFAULT_PROCESSES, core_count() // _CORES_PER_PROCESS)) if sys.platform == "linux" else 1


def run_gateway(settings: Settings, host: str, port: int, processes: int, on_ready: Callable[[int], object]) -> None:
    """Until `KeyboardInterrupt`, after which the requests in hand are answered. `on_ready` gets the port."""
    with _listening(host, port, processes) as listeners:
        port = listeners[0].getsockname()[1]
        if processes == 1:
            _serve(settings, listeners[0], Ledger.alone(), lambda: on_ready(port))
            return
        # The lock keeps systemd's cleaning of old temporary files away from the counts.
        with scratch_beside(Path(tempfile.gettempdir(), "gateway")) as folder, folder_lock(folder, shared=True):
            Ledger.create(folder / _LEDGER, processes)
            with closing(_Workers(settings, listeners, folder)) as workers:
                workers.start()
                on_ready(port)
                workers.replace_the_dead()


@contextmanager
def _listening(host: str, port: int, count: int) -> Iterator[list[socket.socket]]:
    """A socket for each process. With one for all, the first to wake would take a whole pool of connections."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        try:
            # Sockets that share a port would also share it with another gateway, so it must first be had alone.
            with socket.create_server((host, port), family=family) as alone:
                address = alone.getsockname()
            listeners = [
                stack.enter_context(socket.create_server(address, family=family, reuse_port=count > 1))
                for _ in range(count)
            ]
        except OSError as error:
            raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        for listener in listeners:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
        yield listeners


class _Workers:
    """The parent keeps every socket open, so callers wait at that of a dead process until it is replaced."""

    def __init__(self, settings: Settings, listeners: list[socket.socket], folder: Path) -> None:
        self._settings, self._listeners, self._folder = settings, listeners, folder
        self._children: dict[int, Child] = {}  # by their row in the ledger
        self._started_at: dict[int, float] = {}

    def start(self) -> None:
        for row in range(len(self._listeners)):
            self._start(row)
        if not all(child.stdout and child.stdout.read(1) for child in self._children.values()):
            raise ServerError(
                "a process of the gateway ended as it started; if memory is short, give fewer --processes"
            )

    def replace_the_dead(self) -> None:
        """Never returns. A process's output ends when it does."""
        while True:
            rows = {child.stdout.fileno(): row for row, child in self._children.items() if child.stdout}
            for descriptor in select.select(list(rows), [], [])[0]:
                if not os.read(descriptor, 1):
                    self._replace(rows[descriptor])

    def close(self) -> None:
        """A second `KeyboardInterrupt` does not wait for the requests in hand."""
        with ExitStack() as stack:
            for child in self._children.values():
                stack.enter_context(child)
                stack.callback(kill_child, child)
                child.terminate()
            for listener in self._listeners:
                listener.close()
            deadline = time.monotonic() + self._settings.grace_s + _EXIT_S
            for child in self._children.values():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(deadline - time.monotonic())

    def _start(self, row: int) -> None:
        descriptor, environment = self._listeners[row].fileno(), {SHARED_FOLDER_VARIABLE: str(self._folder)}
        self._children[row] = child = start_child(work, environment=environment, descriptors=[descriptor])
        self._started_at[row] = time.monotonic()
        Ledger.open(self._folder / _LEDGER, row).hand_to(child.pid)
        with suppress(BrokenPipeError):  # its output ends too
            write_message(child.stdin, (self._settings, descriptor, self._folder, row))

    def _replace(self, row: int) -> None:
        with self._children[row] as child:
            kill_child(child)
        log.warning("process %d of the gateway ended with status %d; starting another", child.pid, child.returncode)
        time.sleep(max(0.0, self._started_at[row] + _SHORTEST_LIFE_S - time.monotonic()))
        self._start(row)


def _serve(settings: Settings, listener: socket.socket, ledger: Ledger, on_ready: Callable[[], object]) -> None:
    models = Models(Connection(settings.url, settings.name, settings.access), settings.timeout_s, settings.thresholds)
    app = make_app(models, ledger, token=settings.token, max_bytes=settings.max_bytes, timeout_s=settings.timeout_s)
    allow_origins(app, settings.origins)
    on_ready()
    run_server(app, listener, grace_s=settings.grace_s, processes=len(ledger))


def work() -> None:
    """One of several processes. It also stops when its parent has been killed."""
    settings, descriptor, folder, row = next(read_messages(sys.stdin.buffer))

    def stop_with_the_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_parent, daemon=True).start()
    logging.basicConfig(format="warning: %(message)s")
    Image.MAX_IMAGE_PIXELS = None  # the server's max_pixels takes its place
    listener, ledger = socket.socket(fileno=descriptor), Ledger.open(folder / _LEDGER, row)
    _serve(settings, listener, ledger, lambda: os.write(sys.stdout.fileno(), b"\n"))
