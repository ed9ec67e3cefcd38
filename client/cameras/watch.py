"""One camera. It has threads of its own, and shares no queue with another, so that it can delay only itself."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from dalidet.client.cameras.account import Account, Dropped
from dalidet.client.cameras.handover import decode_anywhere
from dalidet.client.cameras.pacing import MOST_IN_FLIGHT, Answer, Backlog, Pacer, Sent
from dalidet.client.cameras.results import FailedFrame, Position, Result, Results
from dalidet.client.cameras.routes import Errand
from dalidet.client.cameras.servers import Servers
from dalidet.client.cameras.settings import Camera
from dalidet.client.tracking.tracker import LONGEST_GAP_S
from dalidet.data.video.live import Feed, open_feed
from dalidet.errors import InputError
from dalidet.interfaces import Resource

log = logging.getLogger(__name__)

_RECONNECT_DELAYS_S = (0.25, 0.5, 1, 2, 4)  # the last is repeated
_NO_PICTURE_S = 60.0  # longer than any camera waits between key frames
_LAST_ANSWERS_S = 2.0  # how long a camera that is stopped waits for those in flight
_LOOK_S = 0.1


@dataclass(frozen=True)
class Handling:
    """What the caller wants, beyond a camera's own settings."""

    every: int = 1
    tile: bool = False
    tracks: bool = True
    wants_pictures: bool = False
    most_in_flight: int = MOST_IN_FLIGHT


class Watch(Resource):
    """Calls `emit` with each result in order, from one thread, until `close` returns. It reconnects without end.

    While `emit` blocks, frames are dropped as under overload.
    """

    def __init__(
        self,
        name: str,
        camera: Camera,
        position: Position,
        handling: Handling,
        servers: Servers,
        emit: Callable[[Result], object],
    ) -> None:
        self.account = Account(name, position.last_utc_s)
        self.pacer = Pacer(
            servers,
            self.account,
            first=position.next_frame,
            every=handling.every,
            rate=camera.rate,
            most_in_flight=min(handling.most_in_flight, MOST_IN_FLIGHT),
        )
        self._name, self._url, self._emit = name, camera.url, emit
        self._errand = Errand(self.pacer, servers, handling.tile, handling.wants_pictures)
        self._results = Results(name, camera, position, tracks=handling.tracks)
        self._closed, self._give_up_s = threading.Event(), float("inf")
        self._finisher = threading.Thread(target=self._finish, name="dalidet-finish", daemon=True)
        self.account.down("service", "starting")
        self._finisher.start()
        threading.Thread(target=self._stay_connected, name="dalidet-receive", daemon=True).start()

    def close(self, wait_s: float = _LAST_ANSWERS_S) -> None:
        """The connection ends by itself at its next packet, or at its timeout."""
        self._give_up_s = time.monotonic() + wait_s
        self._closed.set()
        self.pacer.close()
        self._finisher.join()
        self.account.down("service", "stopped")

    def _stay_connected(self) -> None:
        delays_s = _delays_s()
        while True:
            before = self.pacer.next_number
            try:
                with open_feed(self._url) as feed:
                    self._receive(feed)
                cause = "the stream ended"
            except InputError as error:
                cause = str(error)
            except Exception as error:  # whose message might hold the address
                cause = f"reading it failed with {type(error).__name__}"
            if self._closed.is_set():
                return
            self.account.down("camera", cause)
            delays_s = _delays_s() if self.pacer.next_number > before else delays_s
            if self._closed.wait(next(delays_s)):
                return

    def _receive(self, feed: Feed) -> None:
        """This thread only reads, so that it notes each packet's arrival on time."""
        if feed.stream_count > 1 and self.pacer.pictured_s < 0:
            log.warning("%s has %d video streams; only the first is read", self._name, feed.stream_count)
        backlog, began_s = Backlog(), time.monotonic()
        route = _Routing(lambda: decode_anywhere(self._name, feed.stream, self.pacer.packets(backlog), self._errand))
        route.start()
        try:
            for one in feed.packets:
                if self._closed.is_set() or not route.is_alive():
                    break
                if one.arrival.steady_s > max(began_s, self.pacer.pictured_s) + _NO_PICTURE_S:
                    raise InputError("it sends no picture that can be decoded")
                backlog.put(one, is_settling=self.account.is_settling())
        finally:
            backlog.end()
            route.join()  # before the stream is closed
        if route.error:
            raise route.error

    def _finish(self) -> None:
        while True:
            try:
                sent = self.pacer.sent.get(timeout=LONGEST_GAP_S)
            except queue.Empty:
                self._end_tracks()
                continue
            if not sent:
                return self._end_tracks()
            self._pass_on(sent)

    def _pass_on(self, sent: Sent) -> None:
        was_refused = False
        try:
            result = self._results.of(sent, self._answer_of(sent))
        except Exception as error:
            dropped = error if isinstance(error, Dropped) else Dropped("failed", str(error) or type(error).__name__)
            was_refused = dropped.cause == "overload"
            self.account.drop(dropped.cause, str(dropped), sent.number)
            if dropped.cause == "failed":
                self._emit(Result(FailedFrame(sent.number, sent.time_s, str(dropped)), [], self._results.position))
        else:
            self.account.answered(result.position.last_utc_s or 0, sent.arrival.steady_s)
            self._emit(result)
        self.pacer.release(sent, was_refused=was_refused)

    def _answer_of(self, sent: Sent) -> Answer:
        while not sent.answer.done():
            if time.monotonic() > self._give_up_s:
                raise Dropped("service", "stopped")
            with suppress(TimeoutError):
                sent.answer.exception(_LOOK_S)
        return sent.answer.result()

    def _end_tracks(self) -> None:
        if events := self._results.end_tracks():
            self._emit(Result(None, events, self._results.position))


class _Routing(threading.Thread):
    """Unlike the thread of an executor, it does not keep Python from exiting."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="dalidet-route", daemon=True)
        self._work = work
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self.error = error


def _delays_s() -> Iterator[float]:
    return itertools.chain(_RECONNECT_DELAYS_S, itertools.repeat(_RECONNECT_DELAYS_S[-1]))
