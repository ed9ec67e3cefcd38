"""The folder of results: a file for each hour, camera and kind of line, and what each camera needs to go on."""

import json
import logging
import math
import os
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from pydantic import BaseModel

from dalidet.client.cameras.account import Fields, iso, seconds_of
from dalidet.client.cameras.results import RESERVED_IDS, Position
from dalidet.client.cameras.settings import Camera
from dalidet.data.lines import last_line, mend
from dalidet.errors import InputError, check_version, validating
from dalidet.files import sole_writer
from dalidet.interfaces import Resource

log = logging.getLogger(__name__)

FOLDER_VERSION = 1  # of the states and the lines
FRAMES, EVENTS, GAPS, STATE = "frames", "events", "gaps", "state"

_KINDS = (FRAMES, EVENTS, GAPS)
_FILE = re.compile(r"(\d{4}-\d\d-\d\dT\d\d)\.(.+)\.jsonl")
_HOUR = len("2026-01-01T00")
_LISTING_S, _WEEDING_S = 1.0, 60.0
_LATE_S = 60.0  # after its hour, when a file is finished and may have been moved away
_MAX_HELD = 500_000  # events and gaps that wait for room on the disk


class _State(BaseModel, extra="forbid", frozen=True):
    version: int = FOLDER_VERSION
    next_track_id: int = 1  # no line has this id or a higher one
    regions: str = ""  # stands for the lines and zones that `regions_hw` belongs to
    regions_hw: tuple[int, int] | None = None
    # As of the latest gap. The files may know later ones, but may also have been moved away.
    next_frame: int = 0
    last_utc_s: float | None = None


def regions_mark(camera: Camera) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([camera.lines, camera.zones], sort_keys=True).encode())


class Store(Resource):
    """Files are only added to. While the disk is full, frames are lost, and events and gaps wait in memory."""

    def __init__(self, folder: Path, keep_days: float | None = None) -> None:
        self._folder, self._keep_days = folder, keep_days
        self._weeded_s = -math.inf
        self._locks: dict[str, ExitStack] = {}
        self._states: dict[str, _State] = {}
        self._unsaved: set[str] = set()
        self._unsaved_visits: dict[str, list[Fields]] = {}
        self._paths: dict[tuple[str, str], Path] = {}  # the file of each kind and camera that is known to end well
        self._held: defaultdict[tuple[str, str], deque[Fields]] = defaultdict(deque)  # by kind and camera
        self._held_count = 0
        self._has_lost = False  # an event or gap, since nothing was last held
        for kind in (*_KINDS, STATE):
            (folder / kind).mkdir(parents=True, exist_ok=True)
        self._hours: dict[tuple[str, str], list[str]] = {}  # of the last two files of each kind and camera
        self._listed_s = -math.inf

    def close(self) -> None:
        self._write_held()
        if self._held:
            log.warning("%d events and gaps are lost, since %s cannot be written", self._held_count, self._folder)
        for name in list(self._locks):
            self.release(name)

    def claim(self, name: str) -> None:
        """Raises `InputError` if another process records a camera of this name here, or a later dalidet has."""
        if name in self._locks:
            return
        with ExitStack() as lock:
            try:
                lock.enter_context(sole_writer(self._folder, lock=self._folder / STATE / f".{name}.lock"))
            except InputError:
                raise InputError(f"another process is recording the camera {name} in {self._folder}") from None
            self._states[name] = self._read_state(name)
            self._locks[name] = lock.pop_all()

    def release(self, name: str) -> None:
        if lock := self._locks.pop(name, None):
            lock.close()

    def position(self, name: str, camera: Camera) -> Position:
        """Where a camera goes on. Raises as `claim` does."""
        self.claim(name)
        state, mark = self._states[name], regions_mark(camera)
        if state.regions != mark:
            self._change(name, regions=mark, regions_hw=None)
        frame, _, gap = (self._last_line(kind, name) for kind in _KINDS)
        next_frame = max(state.next_frame, frame.get("frame", -1) + 1, gap.get("last_frame", -1) + 1)
        last_utc_s = max(state.last_utc_s or 0, seconds_of(frame["time"]) if "time" in frame else 0)
        return Position(next_frame, state.next_track_id, last_utc_s or None, self._states[name].regions_hw)

    def note(self, name: str, position: Position) -> None:
        """Comes before the lines that led to `position`, none of which is written until the state is."""
        state = self._states[name]
        if position.next_track_id > state.next_track_id or position.regions_hw != state.regions_hw:
            next_id = max(state.next_track_id, position.next_track_id + RESERVED_IDS)
            self._change(name, next_track_id=next_id, regions_hw=position.regions_hw)

    def note_gap(self, name: str, next_frame: int, last_utc_s: float | None) -> None:
        """Comes before the line that begins a gap, with which it is stored."""
        state = self._states[name]
        if next_frame > state.next_frame:
            self._change(name, next_frame=next_frame, last_utc_s=last_utc_s or state.last_utc_s)

    def visits(self, name: str) -> list[Fields]:
        """As `note_visits` last stored them. A power cut may have left the file empty."""
        with suppress(OSError, ValueError):
            return list(json.loads((self._folder / STATE / f"{name}.visits").read_bytes()))
        return []

    def note_visits(self, name: str, entries: list[Fields]) -> None:
        """Apart from the state, since they change too often to wait for the disk each time."""
        self._unsaved_visits[name], new = entries, self._folder / STATE / f".{name}.new"
        with suppress(OSError):
            new.write_text(json.dumps(entries), encoding="utf-8")
            new.replace(new.with_name(f"{name}.visits"))
            del self._unsaved_visits[name]

    def write_frame(self, name: str, time_text: str, text: str) -> str | None:
        """Returns the cause if it cannot be written."""
        return self._append(FRAMES, name, time_text, text)

    def write(self, kind: str, line: Fields) -> None:
        """An event or a gap. Once very many wait, counts of dropped frames give way first."""
        key = kind, line["camera"]
        if key not in self._held:
            if not (fault := self._append_late(kind, line)):
                return
            log.warning("%s: its %s cannot be written, and wait in memory: %s", line["camera"], kind, fault)
        waiting = self._held[key]
        if self._held_count < (_MAX_HELD // 2 if line.get("gap") == "dropped" else _MAX_HELD):
            waiting.append(line)
            self._held_count += 1
        elif not self._has_lost:
            self._has_lost = True
            log.warning("too many lines wait to be written to %s, so further ones are lost", self._folder)

    def tend(self) -> None:
        """Is called every second or so."""
        if self._keep_days and time.monotonic() > self._weeded_s + _WEEDING_S:
            self._weeded_s = time.monotonic()
            # Large files take a while to go.
            threading.Thread(target=self._delete_older, args=[86_400 * self._keep_days], daemon=True).start()
        self._write_held()

    def _write_held(self) -> None:
        """A file that cannot be written holds up no other."""
        for name, entries in list(self._unsaved_visits.items()):
            self.note_visits(name, entries)
        for (kind, name), waiting in list(self._held.items()):
            while waiting and not self._append_late(kind, waiting[0]):
                waiting.popleft()
                self._held_count -= 1
            if not waiting:
                del self._held[kind, name]
        self._has_lost = self._has_lost and bool(self._held)

    def _append_late(self, kind: str, line: Fields) -> str | None:
        """Never to a finished file. An event is certain only when its object moves on, which may be hours later."""
        return self._append(kind, line["camera"], max(line["time"], iso(time.time() - _LATE_S)), json.dumps(line))

    def _change(self, name: str, **fields: object) -> None:
        self._states[name] = self._states[name].model_copy(update=fields)
        self._unsaved.add(name)

    def _delete_older(self, seconds: float) -> None:
        """The files whose hour ended that long ago, of any camera that has been recorded here."""
        known = {path.stem for path in (self._folder / STATE).glob("*.json")}
        for kind in _KINDS:
            for hour, name in self._files(kind):
                with suppress(OSError, ValueError):
                    if name in known and seconds_of(f"{hour}:00Z") + 3600 + seconds < time.time():
                        (self._folder / kind / f"{hour}.{name}.jsonl").unlink()

    def _append(self, kind: str, name: str, time_text: str, text: str) -> str | None:
        path = self._folder / kind / f"{time_text[:_HOUR]}.{name}.jsonl"
        try:
            if name in self._unsaved:
                self._save_state(name)
            if self._paths.pop((kind, name), None) != path:
                path.parent.mkdir(parents=True, exist_ok=True)
                mend(path)
            with path.open("ab") as file:  # anew each time, so that the file may be moved away
                file.write(f"{text}\n".encode())
        except OSError as error:
            with suppress(OSError):
                mend(path)
            return str(error.strerror)
        self._paths[kind, name] = path
        return None

    def _last_line(self, kind: str, name: str) -> Fields:
        """It first removes a line that a kill has torn."""
        if time.monotonic() > self._listed_s + _LISTING_S:  # one listing serves all the cameras that start together
            self._hours = {}
            for listed in _KINDS:
                for hour, camera in sorted(self._files(listed)):
                    self._hours[listed, camera] = [hour, *self._hours.get((listed, camera), [])[:1]]
            self._listed_s = time.monotonic()
        for hour in self._hours.get((kind, name), ()):
            with suppress(OSError, InputError):
                mend(path := self._folder / kind / f"{hour}.{name}.jsonl")
                if line := last_line(path):
                    return line
        return {}

    def _files(self, kind: str) -> Iterator[tuple[str, str]]:
        """The hour and the camera of each."""
        with suppress(OSError):
            names = (_FILE.fullmatch(path.name) for path in (self._folder / kind).iterdir())
            yield from ((found[1], found[2]) for found in names if found)

    def _read_state(self, name: str) -> _State:
        path = self._folder / STATE / f"{name}.json"
        if not path.exists():
            return _State()
        stored = path.read_bytes()
        with suppress(ValueError, AttributeError):
            check_version(path, json.loads(stored).get("version"), FOLDER_VERSION)
        with validating(f"{path} is damaged"):
            return _State.model_validate_json(stored)

    def _save_state(self, name: str) -> None:
        new = self._folder / STATE / f".{name}.new"
        new.parent.mkdir(parents=True, exist_ok=True)
        with new.open("w", encoding="utf-8") as file:
            file.write(self._states[name].model_dump_json(indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        new.replace(new.with_name(f"{name}.json"))
        self._unsaved.remove(name)
