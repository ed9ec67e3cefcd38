"""Decides which of a camera's frames are sent, so that none waits long and what is dropped is counted."""

import math
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.builds.card import Card
from dalidet.client.cameras.account import Account, Dropped
from dalidet.client.cameras.servers import Servers
from dalidet.data.video.live import Arrival, Clock, LivePacket
from dalidet.detections import Detections

MOST_IN_FLIGHT = 16  # frames of one camera

_MAX_WAIT_S = 0.5  # of a frame for its turn, and of an answer that is in good time
_MAX_BACKLOG_S, _MAX_BACKLOG_BYTES = 2.0, 64 << 20
_SETTLING_S = 5.0  # after its decoder has opened, in which a camera may catch up
_BUSY = "the server or this machine cannot keep up"


class Answer(NamedTuple):
    found: Detections  # all of them, in pixels of the picture as it is shown
    card: Card  # of the model that answered
    size_hw: tuple[int, int]
    rgb: NDArray[np.uint8] | None = None  # if the caller wants pictures


@dataclass(frozen=True)
class Sent:
    number: int
    time_s: float
    arrival: Arrival
    answer: Future[Answer]
    sent_s: float


class Backlog:
    """The packets of one connection that wait to be decoded. If decoding falls behind, it skips to a key frame."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._packets: deque[LivePacket] = deque()
        self._bytes = self._skipped = 0
        self._needs_key = self._has_ended = False

    def put(self, one: LivePacket, *, is_settling: bool) -> None:
        most_s = _MAX_BACKLOG_S + (2 * _SETTLING_S if is_settling else 0)
        with self._changed:
            is_late = self._packets and one.arrival.steady_s - self._packets[0].arrival.steady_s > most_s
            if (is_late and one.packet.is_keyframe) or self._bytes > _MAX_BACKLOG_BYTES:
                self._skipped, self._bytes, self._needs_key = self._skipped + len(self._packets), 0, True
                self._packets.clear()
            self._needs_key = self._needs_key and not one.packet.is_keyframe
            if self._needs_key:
                self._skipped += 1
            else:
                self._packets.append(one)
                self._bytes += one.packet.size
                self._changed.notify()

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def take(self) -> tuple[int, LivePacket | None]:
        """How many were skipped, and the next one. That is None after the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._has_ended)
            skipped, self._skipped = self._skipped, 0
            one = self._packets.popleft() if self._packets else None
            self._bytes -= one.packet.size if one else 0
            return skipped, one


class Pacer:
    """Numbers a camera's frames, and lets those through that are due and for which there is room.

    The room starts at one frame, grows while answers come in good time, and halves when they do not.
    """

    def __init__(
        self, servers: Servers, account: Account, *, first: int, every: int, rate: float | None, most_in_flight: int
    ) -> None:
        self.sent: queue.SimpleQueue[Sent | None] = queue.SimpleQueue()  # in order; None comes last
        self.share = 1.0  # of the due frames, under overload
        self.next_number = first
        self.pictured_s = -math.inf  # when a frame was last decoded
        self._servers, self._account, self._every, self._rate = servers, account, every, rate
        self._clock, self._due_s = Clock(), 0.0
        self._credit = random.random()  # so that the cameras do not all send in the same moment
        self._changed = threading.Condition()
        self._in_flight, self._room, self._most = 0, 1, most_in_flight
        self._taken_s = 0.0  # when the latest packet arrived
        self._is_closed = False

    def packets(self, backlog: Backlog) -> Iterator[LivePacket]:
        """Of a new connection, for its route."""
        self._clock.reconnect()
        while not self._is_closed:
            skipped, one = backlog.take()
            if skipped:
                self._skip(skipped, (one.arrival.steady_s if one else time.monotonic()) - self._taken_s)
            if not one:
                return
            self._taken_s = one.arrival.steady_s
            yield one

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around the opening of a decoder. No frame is late meanwhile, nor for a few seconds after it.

        A GPU opens its decoders one after another, so many cameras that start together wait for seconds.
        """
        self._account.settled_s, settling_s = math.inf, 0.0
        try:
            yield
            settling_s = _SETTLING_S
        finally:
            self._account.settled_s = time.monotonic() + settling_s

    def admit(self, arrival: Arrival) -> Future[Answer] | None:
        """Takes each frame, in the order of display, and may wait for room: half a second, or for a new decoder.

        Returns None if the frame is not to be sent. Otherwise the caller must give the future a result or an error.
        """
        number, time_s = self.next_number, self._clock.time_s(arrival)
        self.next_number, self.pictured_s = number + 1, time.monotonic()
        self._account.count("received")
        if number % self._every or not self._is_due(time_s):
            return None
        try:
            self._servers.card()
            self._take_share()
            return self._send(number, time_s, arrival)
        except Dropped as dropped:
            self._account.drop(dropped.cause, str(dropped), number)
            return None

    def damaged(self) -> None:
        """In place of `admit`, for a frame that cannot be decoded."""
        self._account.count("received")
        self._account.drop("failed", "the frame is damaged", self.next_number)
        self.next_number += 1

    def release(self, sent: Sent, *, was_refused: bool) -> None:
        """Once its line has been passed on, or the server has refused it for overload."""
        if was_refused:
            self._account.count("late")
        with self._changed:
            is_slow = was_refused or time.monotonic() - sent.sent_s > _MAX_WAIT_S
            self._room = max(self._room // 2, 1) if is_slow else min(self._room + 1, self._most)
            self._in_flight -= 1
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.sent.put(None)
            self._changed.notify()

    def _is_due(self, time_s: float) -> bool:
        if self._rate:
            if time_s < self._due_s - 0.001:
                return False
            self._due_s = max(self._due_s, time_s - 0.5 / self._rate) + 1 / self._rate
        return True

    def _take_share(self) -> None:
        self._credit += self.share
        if self._credit < 1:
            raise Dropped("overload", _BUSY)
        self._credit -= 1

    def _send(self, number: int, time_s: float, arrival: Arrival) -> Future[Answer]:
        with self._changed:
            has_room = self._wait_for_room()
            if self._is_closed:
                raise Dropped("service", "stopped")
            self._account.count("sent" if has_room else "late")
            if not has_room:
                raise Dropped("overload", _BUSY)
            self._in_flight += 1
            self.sent.put(sent := Sent(number, time_s, arrival, Future(), time.monotonic()))
            return sent.answer

    def _wait_for_room(self) -> bool:
        while (left_s := max(self._taken_s + _MAX_WAIT_S, self._account.settled_s) - time.monotonic()) > 0:
            if self._in_flight < self._room or self._is_closed:
                return True
            self._changed.wait(min(left_s, _MAX_WAIT_S))
        return not self._in_flight  # a frame that is late goes only alone, so that the camera catches up

    def _skip(self, count: int, seconds: float) -> None:
        numbers = range(self.next_number, self.next_number + count)
        due = len(numbers[-numbers[0] % self._every :: self._every])
        due = min(due, math.ceil(seconds * self._rate)) if self._rate else due
        self.next_number += count
        self._account.count("received", count)
        self._account.count("late", due)
        if due:
            self._account.drop("overload", _BUSY, numbers[0], numbers[-1], due)
