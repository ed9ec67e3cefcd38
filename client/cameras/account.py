"""What becomes of a camera's frames that get no line, and the times when it gives none."""

import logging
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

log = logging.getLogger(__name__)

Cause = Literal["camera", "server", "overload", "failed", "disk", "service"]
Fields = dict[str, Any]  # of a line

_FAILING_S = 10.0  # for which frames must fail before the camera counts as down
_TELLING_AGAIN_S = 600.0


def iso(utc_s: float) -> str:
    return datetime.fromtimestamp(utc_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def seconds_of(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def gap_line(camera: str, gap: str, utc_s: float | None = None, **fields: Any) -> Fields:
    return {"type": "gap", "camera": camera, "time": iso(utc_s or time.time()), "gap": gap, **fields}


class Dropped(Exception):
    """A frame gets no answer."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause: Cause = cause


class Load(NamedTuple):
    """A camera's frames since its last report."""

    received: int
    sent: int
    late: int  # those that it would have sent, had there been room or time
    is_settling: bool = False  # its decoder is opening, or has just opened


class Report(NamedTuple):
    camera: str
    gaps: list[Fields]
    load: Load


@dataclass
class _Drops:
    utc_s: float
    detail: str
    first_frame: int
    last_frame: int
    frames: int = 0


class Account:
    """Any thread may tell it. It keeps what it is told until the next `report`."""

    def __init__(self, camera: str, last_utc_s: float | None) -> None:
        self._camera, self._last_utc_s = camera, last_utc_s  # of the last frame that got a line
        self.settled_s = -math.inf  # until when its frames wait for a new decoder, by `time.monotonic`
        self._lock = threading.Lock()
        self._gaps: list[Fields] = []
        self._drops: dict[Cause, _Drops] = {}
        self._load = Counter[str]()
        self._down: dict[Cause, str] = {}  # what has been said of the present gap
        self._down_at_s = self._answered_s = time.monotonic()

    def is_settling(self) -> bool:
        return time.monotonic() < self.settled_s

    def count(self, what: Literal["received", "sent", "late"], frames: int = 1) -> None:
        with self._lock:
            self._load[what] += frames

    def drop(self, cause: Cause, detail: str, first: int, last: int | None = None, frames: int = 1) -> None:
        """So many `frames` between the numbers `first` and `last`."""
        with self._lock:
            drops = self._drops.setdefault(cause, _Drops(time.time(), detail, first, first))
            drops.first_frame, drops.last_frame = min(drops.first_frame, first), max(drops.last_frame, last or first)
            drops.frames += frames
        if cause == "server" or (cause == "failed" and time.monotonic() > self._answered_s + _FAILING_S):
            self.down(cause, detail)

    def down(self, cause: Cause, detail: str) -> None:
        """A gap begins, or goes on for another reason."""
        with self._lock:
            self._down_at_s = time.monotonic()
            if self._down.get(cause) != detail:
                self._down[cause] = detail
                self._gaps.append(gap_line(self._camera, "down", cause=cause, detail=detail, since=self._since()))

    def answered(self, utc_s: float, steady_s: float) -> None:
        """Of a frame that arrived at this time. One from before a gap does not end it."""
        with self._lock:
            if self._down and steady_s > self._down_at_s:
                seconds = self._last_utc_s and round(utc_s - self._last_utc_s, 3)
                self._gaps.append(gap_line(self._camera, "up", since=self._since(), seconds=seconds))
                self._down.clear()
            self._last_utc_s, self._answered_s = utc_s, steady_s

    def report(self) -> Report:
        with self._lock:
            gaps, drops, load = self._gaps, self._drops, self._load
            self._gaps, self._drops, self._load = [], {}, Counter()
        for cause, one in drops.items():
            numbers = {"frames": one.frames, "first_frame": one.first_frame, "last_frame": one.last_frame}
            gaps.append(gap_line(self._camera, "dropped", one.utc_s, cause=cause, detail=one.detail, **numbers))
        gaps.sort(key=lambda line: line["time"])
        return Report(self._camera, gaps, Load(load["received"], load["sent"], load["late"], self.is_settling()))

    def _since(self) -> str | None:
        return None if self._last_utc_s is None else iso(self._last_utc_s)


class Teller:
    """Logs the gaps that someone should know of, but not a lasting fault again and again."""

    def __init__(self) -> None:
        self._lost: set[str] = set()
        self._quiet_s: dict[str, float] = {}  # until when each camera's failed frames are not told again

    def tell(self, gap: Fields) -> None:
        camera, cause = gap["camera"], gap.get("cause")
        if gap["gap"] == "up" and camera in self._lost:
            self._lost.remove(camera)
            log.info("%s is back", camera)
        elif gap["gap"] == "down" and cause == "camera":
            self._lost.add(camera)
            log.warning("lost %s (%s); reconnecting", camera, gap["detail"])
        elif gap["gap"] == "down" and cause == "server":
            self._lost.add(camera)
            log.warning("%s waits for its server: %s", camera, gap["detail"])
        elif gap["gap"] == "down" and cause == "disk":
            self._lost.add(camera)
            log.warning("%s: its frames cannot be written, and are lost: %s", camera, gap["detail"])
        elif gap["gap"] == "dropped" and cause == "failed" and time.monotonic() > self._quiet_s.get(camera, 0):
            self._quiet_s[camera] = time.monotonic() + _TELLING_AGAIN_S
            log.warning("%s: frame %d failed: %s", camera, gap["first_frame"], gap["detail"])
