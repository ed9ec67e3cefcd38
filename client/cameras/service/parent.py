"""The one process that writes: it takes the workers' messages, and gives out the lines."""

import atexit
import json
import logging
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from dalidet.client.cameras.account import Account, Fields, Load, Report, Teller, iso, seconds_of
from dalidet.client.cameras.overload import REPORT_INTERVAL_S, Governor
from dalidet.client.cameras.results import Position, track_id_by_clock
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.service.edits import CameraFile
from dalidet.client.cameras.service.roster import Roster
from dalidet.client.cameras.service.store import EVENTS, GAPS, Store, regions_mark
from dalidet.client.cameras.service.workers import Ended, Lines, Message, Reports, Said, Stopped
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.visits import exit_after, open_visits
from dalidet.errors import InputError
from dalidet.interfaces import Resource

if TYPE_CHECKING:
    from dalidet.client.cameras.service.meters import Meters

log = logging.getLogger(__name__)

_LOOK_S = 0.1
_STOPPING_S = 10.0
_MAX_WAITING = 32  # messages. Behind them the workers wait, and then drop frames


class Parent(Resource):
    """With `ids_by_clock`, track ids begin at a number that grows with the time, so that they need no folder."""

    def __init__(
        self,
        file: CameraFile,
        address: Address,
        store: Store | None,
        meters: "Meters",
        processes: int,
        ids_by_clock: bool,
    ) -> None:
        self._file, self._store, self.meters, self._ids_by_clock = file, store, meters, ids_by_clock
        self._inbox: queue.Queue[Message] = queue.Queue(_MAX_WAITING)
        self._roster, self._governor, self._teller = Roster(address, self._inbox, processes), Governor(), Teller()
        self._positions: dict[str, Position] = {}
        self._next_frames: dict[str, int] = {}  # by the reports, which also count the frames that got no line
        self._marks: dict[str, str] = {}  # of the lines and zones that each position is for
        self._accounts: dict[str, Account] = {}  # of what befalls a camera outside its worker
        self._loads: dict[str, Load] = {}  # the latest of each camera
        self._visits: dict[str, list[Fields]] = {}  # each camera's entries to zones that have no exit yet
        self._refusals: dict[str, str] = {}  # why a camera cannot start
        self._made: list[str] = []  # lines that are stored, and not yet given out
        if store:
            for name in file.cameras:
                store.claim(name)
        atexit.register(self.close)  # while its threads still run

    def lines(self, stop: threading.Event) -> Iterator[str]:
        """Each line as JSON, once it is stored. After `stop`, the cameras give their last lines."""
        while not stop.is_set():
            self._tend(self._file.cameras)
            until_s = time.monotonic() + REPORT_INTERVAL_S
            while time.monotonic() < until_s and not stop.is_set():
                yield from self._step()
        yield from self._last_lines()

    def close(self) -> None:
        """Stores the last lines, if no one has asked for them."""
        atexit.unregister(self.close)
        try:
            for _ in self._last_lines():
                pass
        finally:
            self._roster.kill()
            with suppress(queue.Empty):  # which lets the workers' readers end
                while self._inbox.get(timeout=_LOOK_S):
                    pass

    def _last_lines(self) -> Iterator[str]:
        until_s = time.monotonic() + _STOPPING_S
        self._tend({})
        while self._roster.placed and time.monotonic() < until_s:
            yield from self._step()
        self._tend({})
        yield from self._step()

    def _step(self) -> list[str]:
        with suppress(queue.Empty):
            self._take(self._inbox.get(timeout=0 if self._made else _LOOK_S))
        made, self._made = self._made, []
        return made

    def _tend(self, wanted: Mapping[str, Camera]) -> None:
        self._loads = {name: load for name, load in self._loads.items() if name in self._roster.placed}
        self._governor.update(self._loads)
        self._roster.share(self._governor.share)
        self.meters.share.set(self._governor.share)
        for account in self._accounts.values():
            self._report(account.report())
        if self._store:
            self._store.tend()
        for name in self._accounts.keys() - wanted.keys() - self._roster.placed.keys():
            del self._accounts[name], self._visits[name]
            self.meters.remove(name)
            if self._store:
                self._store.release(name)
        self._roster.arrange(wanted, self._position_of)

    def _position_of(self, name: str, camera: Camera) -> Position | None:
        try:
            position = self._store.position(name, camera) if self._store else Position()
        except (InputError, OSError) as error:  # as when the camera is passing from one part to another
            if self._refusals.get(name) != str(error):
                log.warning("%s cannot start yet: %s", name, error)
            self._refusals[name] = str(error)
            return None
        mark, known, stored_frame = regions_mark(camera), self._positions.get(name), position.next_frame
        if known and (known.last_utc_s or 0) >= (position.last_utc_s or 0):
            position = known if self._marks[name] == mark else known._replace(regions_hw=None)
        if self._ids_by_clock:
            position = position._replace(next_track_id=max(position.next_track_id, track_id_by_clock()))
        self._next_frames[name] = max(position.next_frame, stored_frame, self._next_frames.get(name, 0))
        position = position._replace(next_frame=self._next_frames[name])
        self._marks[name] = mark
        self._accounts.setdefault(name, Account(name, position.last_utc_s))
        self.meters.add(name)
        self._visits.setdefault(name, self._store.visits(name) if self._store else [])
        self._end_visits(name, position)
        return position

    def _take(self, message: Message) -> None:
        match message:
            case Lines():
                self._write(message)
            case Reports(reports):
                for report in reports:
                    self._loads[report.camera] = report.load
                    self._report(report)
            case Stopped(last):
                self._report(last)
                self._roster.stopped(last.camera)
            case Said(level, text):
                log.log(level, "%s", text)
            case Ended(worker):
                for name in self._roster.ended(worker):
                    self._end_visits(name, position := self._positions.get(name, Position()))
                    crashed = Account(name, position.last_utc_s)
                    crashed.down("service", "its process has ended")
                    self._report(crashed.report())

    def _write(self, lines: Lines) -> None:
        self._positions[lines.camera] = lines.position
        if self._store:
            self._store.note(lines.camera, lines.position)
        if lines.frame:
            self._write_frame(lines.camera, lines.frame, lines.arrived_s, lines.position)
        for event in lines.events:
            self._write_event(lines.camera, event)

    def _end_visits(self, name: str, position: Position) -> None:
        """Those whose tracks a kill or a crash has ended. They leave at the camera's last frame."""
        for entry in self._visits[name]:
            self._write_event(name, exit_after(entry, (position.last_utc_s or 0) - seconds_of(entry["time"])))

    def _write_event(self, name: str, event: Fields) -> None:
        """In an order in which no kill leads to a second exit, or to one without an entry."""
        self.meters.event(event)
        if event["direction"] == "exit":
            self._follow_visit(name, event)
        self._write_line(EVENTS, event)
        if event["direction"] == "enter":
            self._follow_visit(name, event)

    def _follow_visit(self, name: str, event: Fields) -> None:
        self._visits[name] = open_visits([*self._visits[name], event])
        if self._store:
            self._store.note_visits(name, self._visits[name])

    def _write_frame(self, name: str, text: str, arrived_s: float, position: Position) -> None:
        assert position.last_utc_s
        account, now_s = self._accounts[name], time.monotonic()
        text = f'{text[:-1]}, "delay_ms": {1000 * (now_s - arrived_s):.1f}}}'
        if self._store and (fault := self._store.write_frame(name, iso(position.last_utc_s), text)):
            account.down("disk", fault)
            account.drop("disk", fault, position.next_frame - 1)
            return
        account.answered(position.last_utc_s, now_s)
        self.meters.frame(name, now_s - arrived_s)
        self._made.append(text)

    def _report(self, report: Report) -> None:
        name = report.camera
        self.meters.received(name, report.load.received)
        self._next_frames[name] += report.load.received
        if self._store and any(gap["gap"] == "down" for gap in report.gaps):
            self._store.note_gap(name, self._next_frames[name], self._positions.get(name, Position()).last_utc_s)
        for gap in report.gaps:
            self.meters.gap(gap)
            self._teller.tell(gap)
            self._write_line(GAPS, gap)

    def _write_line(self, kind: str, line: Fields) -> None:
        if self._store:
            self._store.write(kind, line)
        self._made.append(json.dumps(line))
