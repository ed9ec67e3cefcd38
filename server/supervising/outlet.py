"""Passes the log on from a thread of its own, so that a slow reader loses lines and holds up no server."""

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

Line = TypeVar("Line")

DROPPED = "lines of the log were dropped, because its reader was too slow"

_ROOM = 1 << 22  # characters
_OVERHEAD = 100  # of a line, in characters
_PATIENCE_S = 2.0
_STANDARD_ERROR = 2


class Outlet(Generic[Line]):
    """`write` gets the lines in order. In the place of those that found no room, `tell` gets their number."""

    def __init__(self, write: Callable[[Line], object], tell: Callable[[int], object]) -> None:
        self._write, self._tell = write, tell
        self._waiting: deque[Line] = deque()
        self._held = self._dropped = 0
        self._is_writing = False
        self._changed = threading.Condition()

    def put(self, line: Line) -> None:
        """Never waits. After a first line is dropped, so are all until the reader has caught up."""
        with self._changed:
            if self._dropped or self._held > _ROOM:
                self._dropped += 1
                return
            self._waiting.append(line)
            self._held += _size_of(line)
            if not self._is_writing:
                self._is_writing = True
                threading.Thread(target=self._write_all, daemon=True).start()

    def flush(self) -> None:
        """Gives the reader a moment to take what is waiting."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_writing, _PATIENCE_S)

    def close(self) -> None:
        """As `flush`, but what is still waiting then is dropped."""
        self.flush()
        with self._changed:
            self._dropped += len(self._waiting)
            self._waiting.clear()
            self._held = 0
        self.flush()

    def _write_all(self) -> None:
        while step := self._next_step():
            with suppress(Exception, SystemExit):  # a reader that has gone, for which Rich exits
                step()

    def _next_step(self) -> Callable[[], object] | None:
        with self._changed:
            if self._waiting:
                line = self._waiting.popleft()
                self._held -= _size_of(line)
                return lambda: self._write(line)
            if count := self._dropped:
                self._dropped = 0
                return lambda: self._tell(count)
            self._is_writing = False
            self._changed.notify_all()
            return None


def _size_of(line: object) -> int:
    return len(str(line)) + _OVERHEAD


def exit_if_unread(status: int) -> None:
    """For a command whose server has stopped: its last words, and Python's own exit, would wait for the reader."""
    if not select.select([], [_STANDARD_ERROR], [], _PATIENCE_S)[1]:
        os._exit(status)


def _tell_of_messages(count: int) -> None:
    log.callHandlers(log.makeRecord(log.name, logging.WARNING, __file__, 0, "%d %s", (count, DROPPED), None))


def _hand_over(record: logging.LogRecord) -> bool:
    messages.put(record)
    return False


log = logging.getLogger(__package__)  # for the supervisor's own messages, which Triton's must not crowd out
messages = Outlet(log.callHandlers, _tell_of_messages)
log.addFilter(_hand_over)
