"""Keeps a tritonserver running: whatever fails in it, all of it is stopped and started again."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from dalidet.errors import DalidetError, ServerError
from dalidet.files import folder_lock
from dalidet.machine import free_ports, holding
from dalidet.server.launching.launch import Launch, reserving
from dalidet.server.launching.workspace import plain_link, workspace
from dalidet.server.probe import probe
from dalidet.server.supervising.log import OnLog
from dalidet.server.supervising.outlet import DROPPED, Outlet, log, messages
from dalidet.server.supervising.snapshot import Snapshot
from dalidet.server.supervising.stage import Stage
from dalidet.server.supervising.triton import STOP_TIMEOUT_S, Triton
from dalidet.server.supervising.watchdog import LOOK_INTERVAL_S, StartWatchdog, Watchdog

MAX_FAILURES = 5  # in a row
_STEADY_S = 60.0  # of health, after which a failure is a first one again
_PROBE_INTERVAL_S, _FAILED_PROBES = 1.0, 3


class _Stopped(Exception):
    pass


class Supervisor:
    """Its own thread starts every Triton, since Linux stops each when the thread that started it ends."""

    def __init__(
        self, launch: Launch, last_line: str | None, ready_timeout_s: float, on_log: OnLog | None = None
    ) -> None:
        """Without a `last_line` it cannot tell when Triton is ready, and only waits for its end."""
        self.pid = 0
        self.on_restart: Callable[[], object] = lambda: None
        self._launch, self._last_line, self._timeout_s = launch, last_line, ready_timeout_s
        write = on_log or (lambda _: None)
        self._outlet = Outlet(write, lambda count: write(f"dalidet: {count} {DROPPED}"))
        self._stopping, self._hurrying = threading.Event(), threading.Event()
        self._ready: Future[None] = Future()
        self._status = 1
        self._follower: threading.Thread | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def wait_until_ready(self) -> None:
        """A server that cannot start the first time is not tried again: this raises the cause."""
        try:
            self._ready.result()
        finally:
            self._outlet.flush()
            messages.flush()

    def wait(self) -> int:
        """Triton's last exit status, once it has been asked to stop or has failed too often."""
        self._ended.wait()
        return self._status

    def ask_to_stop(self) -> None:
        """Requests in flight are finished, unless this is called twice."""
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    def _run(self) -> None:
        try:
            with workspace() as self._folder, contextlib.ExitStack() as stack:
                try:
                    self._keep(self._hold_repositories(stack))
                finally:
                    self._stopping.set()
                    if self._follower:
                        self._follower.join()
        except Exception as error:
            if not self._ready.done():
                self._ready.set_exception(
                    ServerError("stopped while starting") if isinstance(error, _Stopped) else error
                )
            elif not isinstance(error, _Stopped):
                raise
        finally:
            self._outlet.close()
            messages.flush()
            self._ended.set()

    def _hold_repositories(self, stack: contextlib.ExitStack) -> Callable[[], list[Path]]:
        """Keeps builds out of them. The result gives the folders that Triton gets to see, at each start."""
        for repository in self._launch.repositories:
            stack.enter_context(folder_lock(repository, shared=True))
        places = [(one, self._folder / f"models{index}") for index, one in enumerate(self._launch.repositories)]
        if not self._launch.polls:
            kept = [(Snapshot(one, Path(f"{link}-copy"), stack), plain_link(one, link)) for one, link in places]
            return lambda: [snapshot.copy_if_changed() or path for snapshot, path in kept]
        stages = [Stage(repository, place, self._try_out) for repository, place in places]
        self._follower = threading.Thread(target=self._follow, args=[stages], daemon=True)
        self._follower.start()
        return lambda: [stage.folder for stage in stages]

    def _keep(self, repositories: Callable[[], list[Path]]) -> None:
        failures = 0
        while True:
            try:
                fault, healthy_s = self._serve(repositories())
            except DalidetError as error:
                if not self._ready.done():
                    raise
                fault, healthy_s = str(error), 0.0
            if not fault:
                return
            self._status = self._status or 1
            failures = 1 if healthy_s >= _STEADY_S else failures + 1
            if failures >= MAX_FAILURES:
                log.error("%s. That makes %d failures in a row, so the server is not started again", fault, failures)
                return
            log.warning("%s; starting the server again", fault)
            self._pause(2.0 ** (failures - 1))

    def _serve(self, repositories: list[Path]) -> tuple[str | None, float]:
        """The fault that ended one Triton, if it was one, and how long it had been serving."""
        with contextlib.ExitStack() as stack:
            with reserving(self._launch.flags):
                triton = Triton(
                    self._launch.command(repositories, self._folder), self._folder, self._last_line, self._outlet.put
                )
                stack.callback(self._end, triton)
                self.pid = triton.pid
                if self._last_line:
                    self._await(triton)
            if self._ready.done():
                self.on_restart()
                log.warning("the server is back")
            else:
                self._ready.set_result(None)
            began = time.monotonic()
            return self._watch(triton), time.monotonic() - began

    def _await(self, triton: Triton) -> None:
        watchdog = StartWatchdog(triton.pid)

        def exit_status() -> int | None:
            self._pause(0)
            if fault := watchdog.look():
                triton.log.fault = fault
            return triton.exit_status()

        triton.log.wait_until_ready(self._timeout_s, exit_status)

    def _watch(self, triton: Triton) -> str | None:
        def is_serving() -> bool:
            return bool(self._last_line) and not triton.log.leaving.is_set()

        watchdog = Watchdog(triton.pid, triton.pulses)
        probed: list[str] = []
        if self._launch.probe_address and self._last_line:
            threading.Thread(target=self._probe, args=[triton, probed.append], daemon=True).start()
        while not self._stopping.wait(LOOK_INTERVAL_S):
            if (status := triton.exit_status()) is not None:
                return f"tritonserver died (status or signal {abs(status)})" if status and is_serving() else None
            if is_serving() and (fault := triton.log.fault or watchdog.look() or next(iter(probed), None)):
                return fault
        os.kill(triton.pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while triton.exit_status() is None and time.monotonic() < deadline and not self._hurrying.wait(0.02):
            pass
        return None

    def _probe(self, triton: Triton, report: Callable[[str], object]) -> None:
        """Native backends run inside Triton, where only a real request shows a broken CUDA context."""
        assert self._launch.probe_address
        failures = 0
        while not self._stopping.wait(_PROBE_INTERVAL_S) and triton.log.is_alive():
            failures = failures + 1 if (fault := probe(self._launch.probe_address)) else 0
            if fault and failures >= _FAILED_PROBES:
                report(fault)

    def _end(self, triton: Triton) -> None:
        status = triton.exit_status()
        self._status = -signal.SIGKILL if status is None else status
        triton.kill()

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise _Stopped

    def _follow(self, stages: list[Stage]) -> None:
        with contextlib.suppress(_Stopped):
            while True:
                self._pause(2 * LOOK_INTERVAL_S)
                for stage in stages:
                    stage.follow()

    def _try_out(self, repository: Path) -> str | None:
        [port] = free_ports("127.0.0.1", 1)
        triton = Triton(self._launch.trial_command(repository, self._folder, port), self._folder, "Started HTTP", None)
        try:
            with holding("127.0.0.1", [port]):
                self._await(triton)
            while triton.exit_status() is None and not _is_listening(port):  # it says so a moment too early
                self._pause(0.02)
            return probe(f"127.0.0.1:{port}")
        except ServerError as error:
            return str(error)
        finally:
            triton.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as caller:
        return not caller.connect_ex(("127.0.0.1", port))
