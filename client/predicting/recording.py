"""A prediction of a live source. Frames cannot be had again, so a later run of the same source adds to their lines.

There is no journal: each line goes straight into its file, and `predict.json` says whose lines those are.
"""

import json
import logging
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import xxhash

from dalidet.builds.card import Card
from dalidet.client.cameras.alone import OneCamera
from dalidet.client.cameras.results import RESERVED_IDS, LiveFrame, Position, Result
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.visits import exit_after, open_visits
from dalidet.client.cameras.watch import Handling
from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.rereading import draw_frame
from dalidet.client.predicting.sink import (
    DRAWN,
    EVENTS,
    FAILURES,
    PASSED_OVER,
    PREDICTIONS,
    STREAMS,
    SUMMARY,
    read_summary,
)
from dalidet.client.report.drawing.tracks import TrackPainter
from dalidet.client.runs.journal import RESTART_ADVICE, Journal
from dalidet.client.tiles import advice_to_tile
from dalidet.client.tracking import counting
from dalidet.client.tracking.counting import Counts
from dalidet.client.tracking.regions import Regions
from dalidet.data.addresses import shown
from dalidet.data.lines import last_line, mend
from dalidet.data.video import Frame, VideoWriter, is_live
from dalidet.errors import InputError
from dalidet.outputs import Outputs

log = logging.getLogger(__name__)

_FIXED_OPTIONS = ("every", "tile", "min_score", "min_score_by_class", "track", "lines", "zones")
_LEAST_PAUSE_S = 0.001  # between two runs, should the clock have been set back
_CREDENTIALS = re.compile(r"(?i:pass|pwd|pin|code|user|token|key|secret|sig|auth|expire)[\w-]*=[^&]*")


class Recording:
    """Frame numbers go on from the last run's, and times count from the first frame of the first run."""

    def __init__(
        self, outputs: Outputs, plan: PredictionPlan, entry: Entry, regions: Regions, summary: Mapping[str, Any]
    ) -> None:
        self._outputs, self._plan, self._entry, self._summary = outputs, plan, entry, dict(summary)
        self._regions, self._streams = regions, (*STREAMS, EVENTS) if regions else STREAMS
        self._card, self._may_advise = plan.card, not plan.tile
        self._position = Position()  # of which the track ids and the size are stored
        self._added = Counter[str]()  # lines, by their file
        self._dropped = 0  # by earlier runs
        self._next_frame, self._last_time_s = 0, 0.0
        self._started: float | None = None  # in seconds since 1970
        self._shift_s: float | None = None  # of this run's times

    def begin(self, journal: Journal, *, restart: bool) -> None:
        """Raises `InputError` if the folder holds other results. `journal` is that of an unfinished prediction."""
        outputs = self._outputs
        outputs.check([SUMMARY])
        outputs.refuse([path for name in self._streams if (path := outputs.folder / name).is_symlink()])
        earlier = read_summary(outputs.folder)
        difference = "" if restart else self._difference(earlier, journal)
        is_of_files = earlier.get("finished") and "dropped" not in earlier  # even if each of them failed
        if difference and (is_of_files or journal.count(failed=False) or _holds_lines(outputs.folder, earlier)):
            raise InputError(f"{outputs.folder} holds a prediction of {difference}; {RESTART_ADVICE}")
        if restart or difference:
            _discard(
                outputs,
                journal,
                earlier,
                [name for name, made in ((DRAWN, self._plan.draws), (EVENTS, self._regions)) if made],
            )
        else:
            self._continue(earlier)
        journal.begin({}, restart=True)
        (outputs.staging / DRAWN).mkdir(parents=True, exist_ok=True)
        self._publish({})
        for name in self._streams:
            (outputs.folder / name).touch()
        for entry in open_visits(self._events()) if self._regions.zones else ():  # which a kill has left
            when = {"frame": self._next_frame - 1, "time_s": max(self._last_time_s, entry["time_s"])}
            self._write(EVENTS, exit_after(entry, self._last_time_s - entry["time_s"]) | when)

    def record(
        self, camera: Camera, address: Address, handling: Handling, on_done: Callable[[int], object]
    ) -> dict[str, Any]:
        """Until it is interrupted. Returns what `predict.json` holds."""
        began, first = time.monotonic(), self._position._replace(next_frame=self._next_frame)
        painter = TrackPainter(self._regions, self._plan.card.skeleton) if handling.tracks else None
        with ExitStack() as stack:
            writer = stack.enter_context(VideoWriter(self._video, is_live=True)) if self._plan.draws else None
            source = stack.enter_context(OneCamera(camera, address, handling, first))
            with suppress(KeyboardInterrupt):
                for result in self._results_of(source):
                    line = self._take(result)
                    if writer and isinstance(frame := result.frame, LiveFrame) and frame.rgb is not None:
                        picture, events = (
                            Frame(frame.number, frame.time_s, frame.rgb),
                            [one.event for one in result.events],
                        )
                        draw_frame(writer, picture, line, frame.card, painter, events)
                    on_done(self._added[PREDICTIONS] + self._added[FAILURES])
        for result in source.unread:
            self._take(result._replace(frame=None))
        return self._finish(source.dropped, time.monotonic() - began)

    @property
    def _video(self) -> Path:
        """Where this run draws. A later run's video has the number of the frame after the earlier lines."""
        suffix = f"@{self._next_frame:06d}" if self._next_frame else ""
        return self._outputs.staging / DRAWN / f"{self._entry.stem}{suffix}.boxes.mp4"

    def _results_of(self, source: OneCamera) -> Iterator[Result]:
        try:
            yield from source
        except InputError as error:
            self._write(FAILURES, {"frame": None, "time_s": None, "error": str(error)})

    def _take(self, result: Result) -> dict[str, Any]:
        """Writes its lines, and returns that of its frame."""
        frame, line = result.frame, {}
        self._keep_up(result)
        if isinstance(frame, LiveFrame):
            line = {"frame": frame.number, "time_s": self._time_s(frame.time_s), "checksum": None, **frame.fields()}
            self._write(PREDICTIONS, line)
            self._advise(frame)
        elif frame:
            self._write(FAILURES, {"frame": frame.number, "time_s": self._time_s(frame.time_s), "error": frame.error})
        for one in result.events:
            self._write(EVENTS, {"frame": one.frame, "time_s": self._time_s(one.event.seconds), **one.fields()})
        return line

    def _write(self, name: str, line: Mapping[str, Any]) -> None:
        with (self._outputs.folder / name).open("ab") as stream:  # anew each time, so that the file may be rotated
            stream.write(f"{json.dumps({'source': self._entry.name, **line})}\n".encode())
        self._added[name] += 1

    def _keep_up(self, result: Result) -> None:
        """Writes the summary again before a line that a later run could not go on from."""
        frame, position, before = result.frame, result.position, (self._started, self._position, self._card)
        if frame and self._shift_s is None:
            now = frame.utc_s if isinstance(frame, LiveFrame) else time.time()
            if self._started is None:
                self._started, self._shift_s = now - frame.time_s, 0.0
            else:
                self._shift_s = max(now - self._started, self._last_time_s + _LEAST_PAUSE_S) - frame.time_s
        if position.next_track_id > self._position.next_track_id or position.regions_hw != self._position.regions_hw:
            self._position = Position(0, position.next_track_id + RESERVED_IDS, None, position.regions_hw)
        if isinstance(frame, LiveFrame) and frame.card is not self._card:  # as after a rollout
            self._card = frame.card
            self._summary.pop("min_score_by_class", None)
            self._summary |= {"build": frame.card.model_dump(mode="json"), **frame.thresholds.as_options()}
        if (self._started, self._position, self._card) != before:
            self._publish({}, with_videos=False)

    def _time_s(self, in_this_run_s: float) -> float:
        return round(in_this_run_s + (self._shift_s or 0), 6)

    def _advise(self, frame: LiveFrame) -> None:
        if self._may_advise and (advice := advice_to_tile(frame.size_hw, frame.card, frame.found)):
            self._may_advise = False
            log.info("%s: %s", self._entry.name, advice)

    def _finish(self, dropped: int, seconds: float) -> dict[str, Any]:
        self._dropped += dropped
        self._note_ends()
        items, failed = (_count_lines(self._outputs.folder / name) for name in STREAMS)
        counts = {"counts": {self._entry.name: self._counts()}} if self._regions else {}
        self._outputs.sign(self._streams)
        added = {"items": self._added[PREDICTIONS], "failed": self._added[FAILURES], "dropped": dropped}
        speed = {"seconds": round(seconds, 3), "items_per_s": round((added["items"] + added["failed"]) / seconds, 3)}
        ending = {"finished": True, "items": items, "failed": failed, "last_run": added, **speed, **counts}
        summary = self._publish(ending)
        shutil.rmtree(self._outputs.staging)
        return summary

    def _counts(self) -> Counts:
        """Of the events in the file."""
        counts = counting.Counter(**dict(self._regions)).counts
        for event in self._events():
            with suppress(KeyError, TypeError):
                kind = "line" if "line" in event else "zone"
                counts[f"{kind}s"][event[kind]][event["direction"]] += 1
        return counts

    def _events(self) -> Iterator[dict[str, Any]]:
        with (self._outputs.folder / EVENTS).open("a+b") as file:
            file.seek(0)
            for text in file:
                with suppress(ValueError, TypeError):  # someone else's line
                    yield dict(json.loads(text))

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
        regions_hw = live.get("regions_hw")
        self._position = Position(0, live.get("next_track_id", 1), None, regions_hw and tuple(regions_hw))
        self._note_ends()
        if live.get("started"):
            self._started = datetime.fromisoformat(live["started"]).timestamp()
        elif self._next_frame:
            self._started = predictions.stat().st_mtime - self._last_time_s
        if self._next_frame:
            log.info("Adding to %s, after frame %d", predictions, self._next_frame - 1)

    def _note_ends(self) -> None:
        for path in (self._outputs.folder / name for name in self._streams):
            mend(path)
            line = last_line(path)
            if line.get("frame") is not None:
                self._next_frame = max(self._next_frame, line["frame"] + 1)
                self._last_time_s = max(self._last_time_s, line["time_s"])

    def _publish(self, ending: Mapping[str, Any], *, with_videos: bool = True) -> dict[str, Any]:
        """The summary, and the drawn video of this run or of one that was killed."""
        started = None if self._started is None else datetime.fromtimestamp(self._started, UTC).isoformat()
        live = {"source": self._entry.name, "stream": _stream_mark(self._entry.location)}
        live_state: dict[str, Any] = {**live, "started": started, "next_frame": self._next_frame}
        live_state |= {"next_track_id": self._position.next_track_id, "regions_hw": self._position.regions_hw}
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
        source = last_line(folder / PREDICTIONS).get("source", "") if summary else ""
        return shown(source) if is_live(source) else None  # release 2 left a stream key in it
    return None


def _discard(outputs: Outputs, journal: Journal, earlier: Mapping[str, Any], further: list[str]) -> None:
    """Raises `InputError` for a file of the user's. The lines of a run that was killed have no receipt."""
    streams = (*STREAMS, EVENTS) if "lines" in earlier else STREAMS
    if earlier and not earlier["finished"]:
        outputs.sign(streams)
    outputs.remove(list(dict.fromkeys([SUMMARY, *streams, PASSED_OVER, *further])))
    journal.begin({}, restart=True)
    shutil.rmtree(outputs.staging, ignore_errors=True)


def _stream_mark(location: str) -> str:
    """Tells apart two streams that differ in the part of a query that their names leave out, secrets aside."""
    query = _CREDENTIALS.sub("", location.rpartition("@")[2].partition("?")[2])
    return xxhash.xxh3_64_hexdigest(os.fsencode(query))[:4]


def _holds_lines(folder: Path, summary: Mapping[str, Any]) -> bool:
    return bool(summary) and (folder / PREDICTIONS).is_file() and (folder / PREDICTIONS).stat().st_size > 0


def _count_lines(path: Path) -> int:
    with path.open("a+b") as file:  # which makes one that has just been rotated
        file.seek(0)
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
