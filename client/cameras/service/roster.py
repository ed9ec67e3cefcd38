"""Keeps each wanted camera running in one worker, through edits and crashes."""

import logging
import queue
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dalidet.client.cameras.results import Position
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.service.workers import Message, Share, Start, Stop, Worker
from dalidet.client.cameras.settings import Camera

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 60.0


class _Crash(NamedTuple):
    at_s: float
    pause_s: float  # before the next start. It doubles while crashes follow each other, since a start costs much CPU


class _Placed(NamedTuple):
    camera: Camera
    worker: Worker
    is_stopping: bool = False


class Roster:
    """The cameras of a worker that has crashed each get one of their own, so that the guilty one next crashes alone."""

    def __init__(self, address: Address, inbox: queue.Queue[Message], processes: int) -> None:
        self.placed: dict[str, _Placed] = {}
        self._address, self._inbox, self._processes = address, inbox, processes
        self._workers: list[Worker] = []
        self._crashes: dict[str, _Crash] = {}  # the last of each camera
        self._share = 1.0

    def arrange(self, wanted: Mapping[str, Camera], position_of: Callable[[str, Camera], Position | None]) -> None:
        """A changed camera starts once its old self has `stopped`, and one with no position at a later call."""
        for name, placed in self.placed.items():
            if wanted.get(name) != placed.camera and not placed.is_stopping:
                placed.worker.send(Stop(name))
                self.placed[name] = placed._replace(is_stopping=True)
        for name, camera in wanted.items():
            if (crash := self._crashes.get(name)) and time.monotonic() < crash.at_s + crash.pause_s:
                continue
            if name not in self.placed and (position := position_of(name, camera)):
                self.placed[name] = _Placed(camera, self._worker_for(name))
                self.placed[name].worker.send(Start(name, camera, position))
        busy = {placed.worker for placed in self.placed.values()}
        for worker in self._workers:
            if worker.is_hung() or worker not in busy:
                worker.kill()
        self._workers = [worker for worker in self._workers if worker in busy]

    def stopped(self, name: str) -> None:
        del self.placed[name]

    def ended(self, worker: Worker) -> list[str]:
        """Returns the cameras that it still had."""
        worker.kill()
        self._workers = [one for one in self._workers if one is not worker]
        names = [name for name, placed in self.placed.items() if placed.worker is worker]
        for name in names:
            del self.placed[name]
            self._crashes[name] = _crash_after(self._crashes.get(name))
        if names:
            log.warning("the process that watches %s has ended; starting again", ", ".join(names))
        return names

    def share(self, share: float) -> None:
        if share != self._share:
            self._share = share
            for worker in self._workers:
                worker.send(Share(share))

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()

    def _worker_for(self, name: str) -> Worker:
        shared, is_shared = [one for one in self._workers if one.is_shared], name not in self._crashes
        loads = Counter(placed.worker for placed in self.placed.values())
        least = min(shared, key=loads.__getitem__, default=None)
        if is_shared and least and (not loads[least] or len(shared) >= self._processes):
            return least
        self._workers.append(worker := Worker(self._address, self._inbox, is_shared=is_shared))
        worker.send(Share(self._share))
        return worker


def _crash_after(last: _Crash | None) -> _Crash:
    now_s = time.monotonic()
    if not last or now_s > last.at_s + last.pause_s + _LONGEST_PAUSE_S:
        return _Crash(now_s, 0)
    return _Crash(now_s, min(max(2 * last.pause_s, 2), _LONGEST_PAUSE_S))
