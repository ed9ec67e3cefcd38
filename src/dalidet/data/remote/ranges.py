"""Many small reads of an object, served from few requests."""

import io
import os
import threading
from typing import Any, NamedTuple

from dalidet.data.remote.bucket import StoredObject

MAX_WINDOW_BYTES = 8 << 20

_MIN_WINDOW_BYTES = 64 << 10
_MAX_GAP_BYTES = 1 << 20  # a request's delay is worth about this much transfer
_LOOK_BACK_BYTES = 256 << 10  # a video is checked a little behind where it is read
_KEPT = 3  # such as one each for a tar's images, labels and masks, where those lie apart


class _Window(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class Ranges:
    """Keeps the last few ranges, and fetches further ahead the longer reading goes forwards. Thread-safe."""

    def __init__(self, stored: StoredObject) -> None:
        self.stored = stored
        self._windows: list[_Window] = []  # the latest used comes last
        self._lock = threading.Lock()

    def read(self, size: int, offset: int) -> bytes:
        """As `os.pread`."""
        end = min(offset + size, self.stored.size)
        if end <= offset:
            return b""
        window = self._window(offset, end, _MIN_WINDOW_BYTES)
        return window.data[offset - window.start : end - window.start]

    def hold(self, start: int, end: int) -> None:
        """Fetches a range whose bytes are about to be read, in any order."""
        self._window(start, end, 0)

    def forget(self) -> None:
        self._windows = []

    def _window(self, start: int, end: int, least_bytes: int) -> _Window:
        with self._lock:
            window = next((one for one in self._windows if one.start <= start and end <= one.end), None)
            passed = window or next(
                (one for one in self._windows if one.start <= start < one.end + _MAX_GAP_BYTES), None
            )
            if window is None:
                ahead = min(4 * len(passed.data), MAX_WINDOW_BYTES) if passed else 0
                window = self._fetch(start, max(end, start + ahead, start + least_bytes), passed)
            self._windows = [*(one for one in self._windows if one is not passed), window][-_KEPT:]
            return window

    def _fetch(self, start: int, end: int, passed: _Window | None) -> _Window:
        if passed is None or passed.end < start:
            return _Window(start, self.stored.read(start, end))
        first = max(passed.start, start - _LOOK_BACK_BYTES)
        return _Window(first, passed.data[first - passed.start :] + self.stored.read(passed.end, end))


class RangedFile(io.RawIOBase):
    """An object as a seekable file."""

    def __init__(self, stored: StoredObject) -> None:
        self._ranges = Ranges(stored)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._ranges.stored.size}[whence]
        if origin + offset < 0:
            raise OSError(f"cannot seek to {origin + offset}")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._ranges.read(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._ranges.forget()
        super().close()
