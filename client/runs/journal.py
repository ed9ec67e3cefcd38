"""A replay's records on disk. Each sample has one row, so a resumed or merged replay counts it once."""

import json
import logging
import sqlite3
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.client.rpc.dispatcher import Outcome
from dalidet.client.runs.jobs import Job, JobReader, Place
from dalidet.client.runs.records import Error, Fault, Record, Traffic
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.detections import Detections
from dalidet.errors import InputError
from dalidet.outputs import Outputs

log = logging.getLogger(__name__)

JOURNAL_NAME = "replay.sqlite"
JOURNAL_VERSION = 1

_SAVE_INTERVAL_S = 0.25
_ADVICE = "choose another --out, or pass --restart to discard it"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS samples (
    shard INTEGER, position INTEGER, key TEXT, checksum INTEGER, error TEXT, server_at_fault INTEGER,
    notes TEXT, targets BLOB, boxes BLOB, scores BLOB, classes BLOB, PRIMARY KEY (shard, position)
);
CREATE TABLE IF NOT EXISTS traffic (seconds REAL, counts TEXT, latencies_ms BLOB);
CREATE TABLE IF NOT EXISTS pictures (
    shard INTEGER, position INTEGER, height INTEGER, width INTEGER, jpeg BLOB, PRIMARY KEY (shard, position)
);
PRAGMA user_version = {JOURNAL_VERSION};
"""


@dataclass(frozen=True)
class Identity:
    """What makes two replays the same one. The fields are stored under the keys of `_IDENTITY_KEYS`."""

    model: str  # the card's fingerprint
    shards: list[list[Any]]  # name and length, without the folder: the same data may lie elsewhere tomorrow
    options: list[Any]  # limit, member and ensemble, and then "tile" if it is on
    part: list[int]  # index and count


_IDENTITY_KEYS = {"model": "model settings or weights", "shards": "data", "options": "options", "part": "part"}


@dataclass(frozen=True)
class Sent:
    """The key and checksum of each sample that an interrupted replay in `folder` has recorded."""

    folder: Path
    samples: Mapping[Place, tuple[str, int]]

    def of_shard(self, index: int) -> "Sent":
        return Sent(self.folder, {place: sample for place, sample in self.samples.items() if place[0] == index})

    def check(self, reader: JobReader) -> None:
        """Raises `InputError` if a recorded sample has changed or gone."""
        last, expected = max(self.samples, default=None), len(self.samples)
        for ticket in reader.tickets() if last else ():
            if ticket.place in self.samples:
                job, expected = reader.read(ticket), expected - 1
                if self.samples[ticket.place] != (job.key, job.checksum):
                    raise _other(self.folder, f"data (sample {job.key} differs)")
            if last and ticket.place >= last:
                break
        if expected:
            raise _other(self.folder, f"data ({expected} samples are gone)")


class Journal:
    """The sink of a replay. It saves four times a second."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self.folder = folder
        self._database = database
        self._unsaved = Traffic()
        self._rows: list[tuple[Any, ...]] = []  # samples added since the last save
        self._saved_at = time.monotonic()

    def begin(self, identity: Identity, *, restart: bool) -> Sent:
        """Continues an unfinished replay of the same identity, refuses another, and clears a finished one."""
        earlier = self.identity()
        if earlier and len(self) and not self.fact("finished") and not restart:
            self._check_same(earlier, identity)
            # Release 1 left out the objects of some failed samples.
            self._database.execute(
                "DELETE FROM samples WHERE server_at_fault OR error NOT NULL AND NOT length(targets)"
            )
            log.info("Resuming after %d samples", len(self))
        else:
            for table in ("facts", "samples", "traffic", "pictures"):
                self._database.execute(f"DELETE FROM {table}")
        self.note_fact("identity", {key: getattr(identity, name) for name, key in _IDENTITY_KEYS.items()})
        rows = self._database.execute("SELECT shard, position, key, checksum FROM samples")
        return Sent(self.folder, {(shard, position): (key, checksum) for shard, position, key, checksum in rows})

    def identity(self) -> Identity | None:
        stored = self.fact("identity")
        return Identity(**{name: stored[key] for name, key in _IDENTITY_KEYS.items()}) if stored else None

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def note_fact(self, name: str, value: Any) -> None:
        self._database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))
        self._database.commit()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """The time in this block counts as spent sending. What it took is saved, however it ends."""
        self._saved_at = time.monotonic()
        try:
            yield
        finally:
            self._save()

    def take(self, outcome: Outcome[Job], record: Record | None) -> None:
        self._unsaved.note(outcome)
        if record:
            self._rows.append(_row_of(record))
        self._save_if_due()

    def take_all(self, records: Iterable[Record], traffic: Traffic) -> None:
        """What another process has sent. It is saved whole or not at all."""
        self._rows += map(_row_of, records)
        self._unsaved.add(traffic)
        self._save_if_due()

    def keep_pictures(self, pictures: Mapping[Place, Thumbnail]) -> None:
        rows = [(*place, *picture) for place, picture in pictures.items()]
        self._database.executemany("INSERT OR REPLACE INTO pictures VALUES (?, ?, ?, ?, ?)", rows)

    def pictures(self) -> dict[Place, Thumbnail]:
        rows = self._database.execute("SELECT * FROM pictures")
        return {(shard, position): Thumbnail(*picture) for shard, position, *picture in rows}

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM samples").fetchone()[0])

    def records(self) -> Iterator[Record]:
        for row in self._database.execute("SELECT * FROM samples ORDER BY shard, position"):
            shard, position, key, checksum, message, fault, notes, targets, boxes, scores, classes = row
            found = Detections(_floats(boxes).reshape(-1, 4), _floats(scores), np.frombuffer(classes, np.int32))
            error = None if message is None else Error(Fault(fault), message)
            yield Record(
                (shard, position), key, checksum, json.loads(notes), _floats(targets).reshape(-1, 5), found, error
            )

    def traffic(self) -> Traffic:
        total = Traffic()
        for seconds, text, latencies in self._database.execute("SELECT * FROM traffic"):
            counts = json.loads(text)
            retries, failed_repeats = counts.pop("retries", 0), counts.pop("failed repeats", 0)
            versions = Counter({name.removeprefix("version "): count for name, count in counts.items()})
            total.seconds += seconds
            total.add(Traffic(seconds, array("f", latencies), retries, failed_repeats, versions))
        return total

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
            self._save()

    def _save(self) -> None:
        now, traffic = time.monotonic(), self._unsaved
        counts = {f"version {version}": count for version, count in traffic.answers_by_version.items()}
        counts |= {"retries": traffic.retries, "failed repeats": traffic.failed_repeats}
        row = (now - self._saved_at, json.dumps(counts), traffic.latencies_ms.tobytes())
        samples, self._rows, self._saved_at, self._unsaved = self._rows, [], now, Traffic()
        self._database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", samples)
        self._database.execute("INSERT INTO traffic VALUES (?, ?, ?)", row)
        self._database.commit()

    def _check_same(self, earlier: Identity, identity: Identity) -> None:
        if earlier.model != identity.model:
            raise _other(self.folder, "model settings or weights")
        # A mended shard has a new length; the samples already sent are compared one by one.
        if [name for name, _ in earlier.shards] != [name for name, _ in identity.shards]:
            raise _other(self.folder, "data")
        if earlier.options != identity.options:
            raise _other(self.folder, "options")
        if earlier.part != identity.part:
            raise _other(self.folder, "part")


@contextmanager
def open_journal(folder: Path, *, create: bool = True) -> Iterator[Journal]:
    """With `create`, no other replay can open it meanwhile. Whatever was not saved is rolled back."""
    path = folder / JOURNAL_NAME
    if create:
        folder.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise InputError(f"{folder} holds no replay: {JOURNAL_NAME} is missing")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            if create:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > JOURNAL_VERSION:
                raise InputError(f"{path} has the newer format {version}; upgrade dalidet")
            if create:
                _check_ours(database, path)
                # A write-ahead log survives a kill without waiting for the disk at every save.
                database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
            yield Journal(database, folder)
            if create:
                database.execute("PRAGMA journal_mode = DELETE")  # one file, which opens from a read-only folder
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise InputError(f"another replay is using {folder}; choose another --out") from None
        raise InputError(f"cannot use {path}: {error}") from None


def _check_ours(database: sqlite3.Connection, path: Path) -> None:
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if tables and ("facts" not in tables or any(f"EXISTS {name} (" not in _SCHEMA for name in tables)):
        Outputs(Path(), "replay").refuse([path])


def _other(folder: Path, what: str) -> InputError:
    return InputError(f"{folder} holds an unfinished replay of other {what}; {_ADVICE}")


def _row_of(record: Record) -> tuple[Any, ...]:
    found, error = record.detections, record.error
    arrays = (record.targets, found.boxes_xyxy, found.scores, found.class_ids)
    failure = (error.message, int(error.fault)) if error else (None, 0)
    return (
        *record.place,
        record.key,
        record.checksum,
        *failure,
        json.dumps(record.notes),
        *(one.tobytes() for one in arrays),
    )


def _floats(blob: bytes) -> NDArray[np.float32]:
    return np.frombuffer(blob, np.float32)
