"""Sends one camera's packets to a decoder that lasts on a server.

One request is under way at a time, and takes all that has gathered meanwhile, which keeps the packets in order. They
are kept from the last key frame on, so that another decoder can take over, as after a rollout, with no frame lost.
"""

import random
import secrets
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from dalidet.builds.card import Card
from dalidet.client.cameras.account import Dropped
from dalidet.client.cameras.pacing import Answer
from dalidet.client.cameras.servers import Refused, Servers, Tie, Unanswered
from dalidet.data.video.streams import ID_BYTES, MAX_REORDERED, MAX_STEPS, NO_PICTURE, Format, Order, Step, Verb
from dalidet.detections import Arrays, Detections

_MOST_UNSENT, _UNSENT_S = 8, 2.0  # packets whose frames are not wanted wait for others, up to so many and so long
_MOST_KEPT, _MOST_KEPT_BYTES = 900, 32 << 20
_MOST_REQUEST_BYTES = 1 << 19  # unless one packet is larger
_MOST_LOSSES = 3  # of the decoder, from one key frame to the next
_PAUSE_S = 0.02
_SLOW_S, _STAY_S = 0.1, 60.0  # if most answers have been so slow for about so long, it chooses a server again


@dataclass
class _Kept:
    number: int
    packet: bytes
    is_entry: bool
    shown: int
    answer: Future[Answer] | None  # until it is settled


class _Patience:
    """Its periods differ from one camera to the next, since a server opens only one decoder at a time."""

    def __init__(self) -> None:
        self._begin()

    def is_over(self, waited_s: float) -> bool:
        """Takes the time of each request. True at the end of a period in which they were slow."""
        self._waits_s.append(waited_s)
        if time.monotonic() < self._until_s:
            return False
        was_slow = statistics.median(self._waits_s) > _SLOW_S
        self._begin()
        return was_slow

    def _begin(self) -> None:
        self._until_s = time.monotonic() + _STAY_S * random.uniform(0.5, 1.5)
        self._waits_s: list[float] = []


class Relay:
    """Made with a key frame, which is packet 0. Raises `Dropped` if the server does not take it, or else owns `tie`."""

    def __init__(
        self,
        servers: Servers,
        tie: Tie,
        stored: Format,
        entry: bytes,
        opening: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`opening` goes around the request for its first decoder, and for each that replaces a lost one."""
        self.failure: Dropped | None = None  # once it has given up. Every later frame is dropped for this cause
        self.next_number = 1
        self._servers, self._format, self._opening = servers, stored, opening
        self._kept = [_Kept(0, entry, True, NO_PICTURE, None)]
        self._tie: Tie | None = tie
        self._name = b""  # of the open stream
        self._is_waiting = True  # for a decoder, and not by its own choice, as when it leaves a slow server
        self._sent = self._added = self._losses = 0  # `_sent` is the number that the open stream expects
        self._changed, self._is_closed = threading.Condition(), False
        self._patience = _Patience()
        self._send(self._kept)
        threading.Thread(target=self._run, name="dalidet-relay", daemon=True).start()

    def put(self, packet: bytes, *, is_entry: bool, shown: int, answer: Future[Answer] | None) -> None:
        """`answer` is for the picture of packet number `shown`."""
        with self._changed:
            self._kept.append(_Kept(self.next_number, packet, is_entry, shown, answer))
            self.next_number, self._added = self.next_number + 1, self._added + 1
            if self.failure:
                self._drop(self.failure)
                self._kept.clear()
            elif is_entry:
                self._losses = 0
            if answer or self._added >= _MOST_UNSENT:
                self._changed.notify()

    def close(self) -> None:
        """The frames that are wanted still get their answers."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _run(self) -> None:
        try:
            while (packets := self._take()) is not None:
                began_s = time.monotonic()
                try:
                    self._send(packets)
                except Dropped as dropped:
                    self._recover(dropped, packets)
                if self._patience.is_over(time.monotonic() - began_s) and self._can_move():
                    self._end_stream()  # which spreads the cameras over servers that have been added
        except Exception as error:
            self._give_up(Dropped("failed", f"sending it failed with {type(error).__name__}"))
        self._end_stream()

    def _take(self) -> list[_Kept] | None:
        """The next request's packets, or None at the end."""
        with self._changed:
            while not self.failure:
                self._changed.wait_for(self._has_work, _UNSENT_S)
                self._added = 0
                self._forget()
                is_wanted = any(one.answer for one in self._kept)
                if self._is_closed and not is_wanted:
                    break
                if self._name and self._sent >= self._kept[0].number:
                    if packets := self._kept[self._sent - self._kept[0].number :]:
                        return _fitting(packets)
                elif is_wanted and self._kept[0].is_entry:
                    return _fitting(self._kept)
                elif is_wanted:
                    self._give_up(Dropped("server", "the server's decoder waits for a key frame"))
        return None

    def _can_move(self) -> bool:
        with self._changed:
            return bool(self._kept) and self._kept[0].is_entry

    def _has_work(self) -> bool:
        return self._is_closed or self._added >= _MOST_UNSENT or any(one.answer for one in reversed(self._kept))

    def _forget(self) -> None:
        """What no frame to come depends on, even if it was never sent, and what has been sent beyond the limits."""
        first_open = next((one.number for one in self._kept if one.answer), self.next_number)
        safe = first_open - 2 * MAX_REORDERED - _MOST_UNSENT
        start = max((place for place, one in enumerate(self._kept) if one.is_entry and one.number <= safe), default=0)
        del self._kept[:start]
        if len(self._kept) > _MOST_KEPT or sum(len(one.packet) for one in self._kept) > _MOST_KEPT_BYTES:
            needed = min(self._sent if self._name else first_open, self.next_number - 1)
            self._kept = [one for one in self._kept if one.number >= needed]

    def _send(self, packets: list[_Kept]) -> None:
        if self._name and packets[0].number != self._sent:  # it has fallen behind by a whole GOP
            self._end_stream()
        self._tie = self._tie or self._servers.tie()
        verb, name = (Verb.GO_ON, self._name) if self._name else (Verb.OPEN, secrets.token_bytes(ID_BYTES))
        steps = [Step(one.packet, one.shown, one.answer is not None) for one in packets]
        with self._opening() if self._is_waiting else nullcontext():
            outputs, card = self._tie.send(name, Order(verb, self._format, packets[0].number, steps))
        self._name, self._sent, self._is_waiting = name, packets[-1].number + 1, False
        for row, one in enumerate(one for one in packets if one.answer):
            self._settle(one, {name.removeprefix("FRAME_"): rows[row] for name, rows in outputs.items()}, card)

    def _settle(self, one: _Kept, outputs: Arrays, card: Card) -> None:
        assert one.answer
        if outputs["COUNT"][0] == NO_PICTURE:
            one.answer.set_exception(Dropped("failed", "the frame is damaged"))
        else:
            one.answer.set_result(
                Answer(Detections.from_outputs(outputs, card.class_names), card, self._format.upright_hw)
            )
        one.answer = None

    def _recover(self, dropped: Dropped, packets: list[_Kept]) -> None:
        if isinstance(dropped, Refused):
            self._give_up(dropped)
        elif dropped.cause == "server" and self._tie:
            if isinstance(dropped, Unanswered):
                self._drop(dropped)
            self._tie.close()
            self._tie, self._name, self._is_waiting, self._losses = None, b"", True, self._losses + 1
            if self._losses > _MOST_LOSSES:
                self._give_up(dropped)
            time.sleep(_PAUSE_S * self._losses)
        else:
            self._is_waiting = self._is_waiting and dropped.cause == "server"
            if dropped.cause == "failed":  # in the network, after the packets were decoded
                self._sent = packets[-1].number + 1
            self._drop(dropped)

    def _drop(self, cause: Dropped) -> None:
        with self._changed:
            for one in self._kept:
                if answer := one.answer:
                    one.answer = None
                    answer.set_exception(Dropped(cause.cause, str(cause)))

    def _give_up(self, cause: Dropped) -> None:
        with self._changed:
            self.failure = cause
            self._drop(cause)

    def _end_stream(self) -> None:
        """The server also closes a stream that is idle."""
        if tie := self._tie:
            with suppress(Dropped), tie:
                if self._name:
                    tie.send(self._name, Order(Verb.CLOSE))
        self._tie, self._name = None, b""


def _fitting(packets: list[_Kept]) -> list[_Kept]:
    size = 0
    for count, one in enumerate(packets[:MAX_STEPS]):
        size += len(one.packet)
        if count and size > _MOST_REQUEST_BYTES:
            return packets[:count]
    return packets[:MAX_STEPS]
