"""The sink of a live source. Frames cannot be had again, so a later run of the same source adds to their lines.

There is no journal: each line goes straight into its file, and `predict.json` says whose lines those are.
"""

import json
import logging
import mmap
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import xxhash

from dalidet.builds.card import Card
from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.sink import (
    DRAWN,
    FAILURES,
    PASSED_OVER,
    PREDICTIONS,
    STREAMS,
    SUMMARY,
    LineMaker,
    read_summary,
)
from dalidet.client.runs.journal import RESTART_ADVICE, Journal
from dalidet.client.runs.records import Delivery
from dalidet.data.addresses import shown
from dalidet.data.video import Frame, is_live
from dalidet.errors import InputError
from dalidet.outputs import Outputs

log = logging.getLogger(__name__)

_FIXED_OPTIONS = ("every", "tile", "min_score", "min_score_by_class")
_LEAST_PAUSE_S = 0.001  # between two runs, should the clock have been set back
_CREDENTIALS = re.compile(r"(?i:pass|pwd|pin|code|user|token|key|secret|sig|auth|expire)[\w-]*=[^&]*")


class Recording:
    """Frame numbers go on from the last run's, and times count from the first frame of the first run."""

    def __init__(self, outputs: Outputs, plan: PredictionPlan, entry: Entry, summary: Mapping[str, Any]) -> None:
        self.last_line: dict[str, Any] = {}
        self._outputs, self._plan, self._entry, self._summary = outputs, plan, entry, summary
        self._maker = LineMaker(plan)
        self._added = Counter[str]()  # lines, by their file
        self._dropped = 0  # by earlier runs
        self._next_frame, self._last_time_s = 0, 0.0
        self._started: float | None = None  # in seconds since 1970
        self._shift: tuple[int, float] | None = None  # of this run's numbers and times

    def begin(self, journal: Journal, *, restart: bool) -> None:
        """Raises `InputError` if the folder holds other results. `journal` is that of an unfinished prediction."""
        outputs = self._outputs
        outputs.check([SUMMARY])
        outputs.refuse([path for name in STREAMS if (path := outputs.folder / name).is_symlink()])
        earlier = read_summary(outputs.folder)
        difference = "" if restart else self._difference(earlier, journal)
        is_of_files = earlier.get("finished") and "dropped" not in earlier  # even if each of them failed
        if difference and (is_of_files or journal.count(failed=False) or _holds_lines(outputs.folder, earlier)):
            raise InputError(f"{outputs.folder} holds a prediction of {difference}; {RESTART_ADVICE}")
        if restart or difference:
            _discard(outputs, journal, earlier, [DRAWN] if self._plan.draws else [])
        else:
            self._continue(earlier)
        journal.begin({}, restart=True)
        (outputs.staging / DRAWN).mkdir(parents=True, exist_ok=True)
        self._publish({})
        for name in STREAMS:
            (outputs.folder / name).touch()

    def following(self, frame: Frame) -> Frame:
        """A frame of this run, with its number and time in the whole recording."""
        if self._shift is None:
            now, every = time.time(), self._summary["every"]
            if self._started is None:
                self._started, shift_s = now - frame.time_s, 0.0
                self._publish({}, with_videos=False)
            else:
                shift_s = max(now - self._started, self._last_time_s + _LEAST_PAUSE_S) - frame.time_s
            self._shift = self._next_frame + -self._next_frame % every, shift_s
        return frame._replace(number=frame.number + self._shift[0], time_s=frame.time_s + self._shift[1])

    @property
    def video(self) -> Path:
        """Where this run draws. A later run's video has the number of the frame after the earlier lines."""
        suffix = f"@{self._next_frame:06d}" if self._next_frame else ""
        return self._outputs.staging / DRAWN / f"{self._entry.stem}{suffix}.boxes.mp4"

    def __len__(self) -> int:
        return self._added.total()

    def receiving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take(self, delivery: Delivery) -> None:
        name, self.last_line = FAILURES if delivery.record.error else PREDICTIONS, self._maker.line(delivery.record)
        with (self._outputs.folder / name).open("ab") as stream:  # anew each time, so that the file may be rotated
            stream.write(f"{json.dumps(self.last_line)}\n".encode())
        self._added[name] += 1

    def finish(self, dropped: int, seconds: float) -> dict[str, Any]:
        """Returns what `predict.json` holds."""
        self._dropped += dropped
        self._note_ends()
        items, failed = (_count_lines(self._outputs.folder / name) for name in STREAMS)
        self._outputs.sign(STREAMS)
        added = {"items": self._added[PREDICTIONS], "failed": self._added[FAILURES], "dropped": dropped}
        speed = {"seconds": round(seconds, 3), "items_per_s": round(len(self) / seconds, 3)}
        summary = self._publish({"finished": True, "items": items, "failed": failed, "last_run": added, **speed})
        shutil.rmtree(self._outputs.staging)
        return summary

    def _difference(self, earlier: Mapping[str, Any], journal: Journal) -> str:
        """What the folder holds a prediction of, in place of this one. Empty if this run may add to it."""
        name, live = self._entry.name, earlier.get("live", {})
        source = recorded_source(self._outputs.folder)
        if source is None or any(key != source for _, key, _ in journal.done()):
            return "files"
        if source != (name if live else name.partition("?")[0]):  # release 2 left out a channel
            return f"another source ({source})"
        if live and live["stream"] != _stream_mark(self._entry.location):
            return f"another stream of {name}"
        if Card.parse(json.dumps(earlier["build"])).fingerprint() != self._plan.card.fingerprint():
            return "other model settings or weights"
        changed = [option for option in _FIXED_OPTIONS if earlier.get(option) != self._summary.get(option)]
        return f"other options ({', '.join(changed)})" if changed else ""

    def _continue(self, earlier: Mapping[str, Any]) -> None:
        live, predictions = earlier.get("live", {}), self._outputs.folder / PREDICTIONS
        self._dropped, self._next_frame = earlier.get("dropped", 0), live.get("next_frame", 0)
        self._note_ends()
        if live.get("started"):
            self._started = datetime.fromisoformat(live["started"]).timestamp()
        elif self._next_frame:
            self._started = predictions.stat().st_mtime - self._last_time_s
        if self._next_frame:
            log.info("Adding to %s, after frame %d", predictions, self._next_frame - 1)

    def _note_ends(self) -> None:
        for path in (self._outputs.folder / name for name in STREAMS):
            _mend(path)
            line = _last_line(path)
            if line.get("frame") is not None:
                self._next_frame = max(self._next_frame, line["frame"] + 1)
                self._last_time_s = max(self._last_time_s, line["time_s"])

    def _publish(self, ending: Mapping[str, Any], *, with_videos: bool = True) -> dict[str, Any]:
        """The summary, and the drawn video of this run or of one that was killed."""
        started = None if self._started is None else datetime.fromtimestamp(self._started, UTC).isoformat()
        live = {"source": self._entry.name, "stream": _stream_mark(self._entry.location)}
        live_state = {**live, "started": started, "next_frame": self._next_frame}
        summary = {**self._summary, **ending, "dropped": self._dropped, "live": live_state}
        staging, folder = self._outputs.staging, self._outputs.folder
        (staging / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        drawn = (staging / DRAWN).iterdir() if with_videos else ()
        videos = [f"{DRAWN}/{video.name}" for video in drawn if video.stat().st_size]
        if videos:
            (folder / DRAWN).mkdir(exist_ok=True)
        self._outputs.publish(staging, [SUMMARY, *videos])
        return summary


def make_way_for_files(outputs: Outputs, journal: Journal, *, restart: bool) -> None:
    """A prediction of files replaces a recording only with `restart`, and raises `InputError` otherwise."""
    if outputs.unproven([SUMMARY]):  # which the prediction then refuses
        return
    source, earlier = recorded_source(outputs.folder), read_summary(outputs.folder)
    if source is None:
        return
    if not restart and _holds_lines(outputs.folder, earlier):
        raise InputError(f"{outputs.folder} holds a recording of {source}; {RESTART_ADVICE}")
    _discard(outputs, journal, earlier, [])


def recorded_source(folder: Path) -> str | None:
    """The name of the live source whose results the folder holds."""
    summary = read_summary(folder)
    if "live" in summary:
        return str(summary["live"]["source"])
    with suppress(InputError):
        source = _last_line(folder / PREDICTIONS).get("source", "") if summary else ""
        return shown(source) if is_live(source) else None  # release 2 left a stream key in it
    return None


def _discard(outputs: Outputs, journal: Journal, earlier: Mapping[str, Any], folders: list[str]) -> None:
    """Raises `InputError` for a file of the user's. The lines of a run that was killed have no receipt."""
    if earlier and not earlier["finished"]:
        outputs.sign(STREAMS)
    outputs.remove([SUMMARY, *STREAMS, PASSED_OVER, *folders])
    journal.begin({}, restart=True)
    shutil.rmtree(outputs.staging, ignore_errors=True)


def _stream_mark(location: str) -> str:
    """Tells apart two streams that differ in the part of a query that their names leave out, secrets aside."""
    query = _CREDENTIALS.sub("", location.rpartition("@")[2].partition("?")[2])
    return xxhash.xxh3_64_hexdigest(os.fsencode(query))[:4]


def _holds_lines(folder: Path, summary: Mapping[str, Any]) -> bool:
    return bool(summary) and (folder / PREDICTIONS).is_file() and (folder / PREDICTIONS).stat().st_size > 0


def _tail(path: Path) -> tuple[bytes, bytes]:
    """A file's last line that has an end, and what follows it."""
    if not path.is_file() or not path.stat().st_size:
        return b"", b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        return content[content.rfind(b"\n{", 0, end) + 1 : end], content[end:]


def _last_line(path: Path) -> dict[str, Any]:
    text = _tail(path)[0].strip()
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"the last line of {path} is damaged; remove it, or choose another --out") from None


def _mend(path: Path) -> None:
    """Ends a last line that is whole, and removes one that a kill or a full disk has torn."""
    rest = _tail(path)[1]
    if not rest:
        return
    try:
        json.loads(rest)
    except ValueError:
        os.truncate(path, path.stat().st_size - len(rest))
    else:
        with path.open("ab") as file:
            file.write(b"\n")


def _count_lines(path: Path) -> int:
    with path.open("a+b") as file:  # which makes one that has just been rotated
        file.seek(0)
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
