"""A run's records on disk. Each job has one row, so a resumed or merged run counts it once."""

import functools
import io
import itertools
import json
import logging
import sqlite3
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dalidet.client.children import map_in_children
from dalidet.client.runs.records import Delivery, Error, Fault, Place, Record, Traffic
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.detections import Detections
from dalidet.errors import InputError, check_version
from dalidet.machine import core_count
from dalidet.migrations.journals import import_finished, import_unfinished
from dalidet.outputs import Outputs
from dalidet.tasks import TASK_TENSORS, shapes_in_outputs

log = logging.getLogger(__name__)

Identity = Mapping[str, Any]  # what makes two runs the same one, under the names that a message gives the differences

JOURNAL_NAME = "replay.sqlite"  # of a finished replay
JOURNAL_VERSION = 2
RESTART_ADVICE = "choose another --out, or pass --restart to discard it"

_SAVE_INTERVAL_S = 0.25
_ROWS_AT_ONCE = 16
_ROWS_PER_READER, _MOST_READERS = 250, 5  # a process takes a second to start, and about 95 MiB
_APPLICATION_ID = int.from_bytes(b"dalj")
_TABLES = ("facts", "records", "traffic", "pictures")
# A key is bytes, since a file's name need not be UTF-8.
_SCHEMA = f"""
PRAGMA cache_size = -512;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {JOURNAL_VERSION};
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS records (
    file INTEGER, position INTEGER, key BLOB, checksum INTEGER, error TEXT, fault INTEGER, notes TEXT,
    targets BLOB, boxes BLOB, scores BLOB, classes BLOB, columns BLOB, UNIQUE (key, position, file)
);
CREATE TABLE IF NOT EXISTS traffic (seconds REAL, counts TEXT, latencies_ms BLOB);
CREATE TABLE IF NOT EXISTS pictures (file INTEGER, position INTEGER, height INTEGER, width INTEGER, jpeg BLOB);
"""


class Journal:
    """The sink of a replay, and the store behind that of a prediction. It saves four times a second."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.path = path
        self.on_save: Callable[[], object] = lambda: None
        self._database = database
        self._unsaved: list[Record] = []
        self._traffic = Traffic()
        self._saved_at = time.monotonic()

    def __len__(self) -> int:
        return self.count(failed=False) + self.count(failed=True)

    def count(self, *, failed: bool) -> int:
        query = "SELECT count(*) FROM records WHERE (error NOT NULL) = ?"
        return int(self._database.execute(query, (failed,)).fetchone()[0])

    def count_of(self, key: str) -> int:
        """The jobs of this key that were answered."""
        query = "SELECT count(*) FROM records WHERE key = ? AND error IS NULL"
        return int(self._database.execute(query, (key.encode(errors="surrogatepass"),)).fetchone()[0])

    def failed_keys(self) -> int:
        return int(self._database.execute("SELECT count(DISTINCT key) FROM records WHERE error NOT NULL").fetchone()[0])

    def begin(self, identity: Identity, *, restart: bool, in_order: bool = False) -> bool:
        """Continues a run of the same identity, whose failures are tried again, and refuses another.

        With `in_order`, what followed a failure in its file is done again too. Returns whether it continues.
        """
        done = 0 if restart else self.count(failed=False)
        if done:
            for name, value in self.fact("identity").items():
                if identity[name] != value:
                    raise other_run(self.path.parent, name)
            failures = "SELECT key, min(position) FROM records WHERE error NOT NULL AND position >= 0 GROUP BY key"
            for failure in self._database.execute(failures).fetchall() if in_order else ():
                self._database.execute("DELETE FROM records WHERE key = ? AND position > ?", failure)
            self._database.execute("DELETE FROM records WHERE error NOT NULL")
            log.info("Resuming after %d images", self.count(failed=False))
        else:
            for table in _TABLES:
                self._database.execute(f"DELETE FROM {table}")
        self.note_fact("identity", identity)
        return bool(done)

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def note_fact(self, name: str, value: Any) -> None:
        self._database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))
        self._database.commit()

    @contextmanager
    def receiving(self) -> Iterator[None]:
        self._saved_at = time.monotonic()
        try:
            yield
        finally:
            self.save()

    def take(self, delivery: Delivery) -> None:
        self._traffic.note(delivery)
        if not delivery.is_repeat:
            self._unsaved.append(delivery.record)
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
            self.save()

    def save(self) -> None:
        records, traffic, now = self._unsaved, self._traffic, time.monotonic()
        traffic.seconds = now - self._saved_at
        self._unsaved, self._traffic, self._saved_at = [], Traffic(), now
        self.add(records, traffic, {})
        self.on_save()

    def add(self, records: Iterable[Record], traffic: Traffic, pictures: Mapping[Place, Thumbnail]) -> None:
        """Saved whole or not at all."""
        counts = {f"version {version}": count for version, count in traffic.answers_by_version.items()}
        counts |= {"retries": traffic.retries, "failed repeats": traffic.failed_repeats}
        sent = traffic.seconds, json.dumps(counts), traffic.latencies_ms.tobytes()
        thumbnails = ((*place, *picture) for place, picture in pictures.items())
        with self._database as database:
            database.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, records))
            database.execute("INSERT INTO traffic VALUES (?, ?, ?)", sent)
            database.executemany("INSERT INTO pictures VALUES (?, ?, ?, ?, ?)", thumbnails)

    def done(self) -> Iterator[tuple[Place, str, int]]:
        """The place, key and checksum of each record."""
        for file, position, key, checksum in self._database.execute(
            "SELECT file, position, key, checksum FROM records"
        ):
            yield (file, position), key.decode(errors="surrogatepass"), checksum

    def records(self, class_names: Mapping[int, str]) -> list[Record]:
        """In the order of the data."""
        rows = self._database.execute("SELECT * FROM records")
        read = functools.partial(_records, class_names=class_names)
        batches, processes = iter(lambda: rows.fetchmany(_ROWS_AT_ONCE), []), self._reading_processes()
        records = map_in_children(read, batches, processes) if processes > 1 else map(read, batches)
        return sorted(itertools.chain.from_iterable(records), key=lambda record: record.place)

    def _reading_processes(self) -> int:
        """Masks that are still the server's grids become run lengths as they are read, which takes long."""
        query = "SELECT instr(columns, ?) FROM records WHERE columns NOT NULL LIMIT 1"
        if not any(found for (found,) in self._database.execute(query, (b"MASK_GRIDS",))):
            return 1
        return min(_MOST_READERS, core_count(), self.count(failed=False) // _ROWS_PER_READER)

    def answers_of(self, key: str, class_names: Mapping[int, str], *, first: int = 0) -> Iterator[Record]:
        """Those of one file in their order, from the position `first` on."""
        query = "SELECT * FROM records WHERE key = ? AND position >= ? AND error IS NULL ORDER BY position"
        rows = self._database.execute(query, (key.encode(errors="surrogatepass"), first))
        return (_record(row, class_names) for row in rows)

    def notes_at(self, key: str, position: int) -> Any:
        """None unless that job was answered."""
        query = "SELECT notes FROM records WHERE key = ? AND position = ? AND error IS NULL"
        row = self._database.execute(query, (key.encode(errors="surrogatepass"), position)).fetchone()
        return json.loads(row[0]) if row else None

    def notes_after(self, row: int, *, failed: bool) -> Iterator[tuple[int, str]]:
        """Each later row's number and its notes as JSON, in the order in which they were saved."""
        query = "SELECT rowid, notes FROM records WHERE rowid > ? AND (error NOT NULL) = ? ORDER BY rowid"
        return self._database.execute(query, (row, failed))

    def pictures(self) -> dict[Place, Thumbnail]:
        rows = self._database.execute("SELECT * FROM pictures")
        return {(file, position): Thumbnail(*picture) for file, position, *picture in rows}

    def traffic(self) -> Traffic:
        total = Traffic()
        for seconds, text, latencies in self._database.execute("SELECT * FROM traffic"):
            counts = json.loads(text)
            retries, failed_repeats = counts.pop("retries", 0), counts.pop("failed repeats", 0)
            versions = Counter({name.removeprefix("version "): count for name, count in counts.items()})
            total.seconds += seconds
            total.add(Traffic(seconds, array("f", latencies), retries, failed_repeats, versions))
        return total


def other_run(folder: Path, what: str) -> InputError:
    return InputError(f"{folder} holds an unfinished run of other {what}; {RESTART_ADVICE}")


def unfinished_journal(folder: Path, command: str) -> Path:
    return folder / f"{command}.unfinished.sqlite"


@contextmanager
def resumable_journal(outputs: Outputs) -> Iterator[Journal]:
    """That of the run which is under way in a claimed folder. It stays only if the block fails with work to keep."""
    path = unfinished_journal(outputs.folder, outputs.command)
    outputs.refuse([path] if path.is_symlink() else [])
    is_needed = True
    try:
        with _connected(path) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if path.stat().st_size and _setting(database, "application_id") != _APPLICATION_ID:
                outputs.refuse([path])
            # A write-ahead log survives a kill without waiting for the disk at every save.
            database.executescript(f"{_SCHEMA} PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            import_unfinished(outputs, database)
            journal = Journal(database, path)
            try:
                yield journal
                is_needed = False
            except BaseException:
                is_needed = len(journal) > 0
                raise
    finally:
        if not is_needed:
            path.unlink()


@contextmanager
def new_journal(path: Path) -> Iterator[Journal]:
    with _connected(path) as database:
        database.executescript(_SCHEMA)
        yield Journal(database, path)


@contextmanager
def stored_journal(path: Path) -> Iterator[Journal]:
    """For reading. One of another form is read through a temporary copy, which is empty if there is no journal."""
    with _connected(path, temporary=not path.is_file()) as database:
        if _setting(database, "application_id") == _APPLICATION_ID:
            yield Journal(database, path)
            return
    with _connected(path, temporary=True) as database:
        database.executescript(_SCHEMA)
        import_finished(path, database)
        yield Journal(database, path)


@contextmanager
def _connected(path: Path, *, temporary: bool = False) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("" if temporary else path, timeout=0)) as database:
            check_version(path, _setting(database, "user_version"), JOURNAL_VERSION)
            yield database
    except sqlite3.DatabaseError as error:
        raise InputError(f"cannot use {path}: {error}") from None


def _setting(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def _row(record: Record) -> tuple[Any, ...]:
    found, error = record.detections, record.error
    key = record.key.encode(errors="surrogatepass")
    failure = (error.message.encode(errors="backslashreplace").decode(), int(error.fault)) if error else (None, 0)
    arrays = (one.tobytes() for one in (record.targets, found.boxes_xyxy, found.scores, found.class_ids))
    notes = record.notes_json or json.dumps(record.notes)
    return *record.place, key, record.checksum, *failure, notes, *arrays, _packed(found)


def _records(rows: Iterable[tuple[Any, ...]], class_names: Mapping[int, str]) -> list[Record]:
    return [_record(row, class_names) for row in rows]


def _record(row: tuple[Any, ...], class_names: Mapping[int, str]) -> Record:
    file, position, key, checksum, message, fault, notes, targets, boxes, scores, classes, columns = row
    further = dict(np.load(io.BytesIO(columns))) if columns else {}
    found = Detections(
        boxes_xyxy=np.frombuffer(boxes, np.float32).reshape(-1, 4),
        scores=np.frombuffer(scores, np.float32),
        class_ids=np.frombuffer(classes, np.int32),
        class_names=class_names,
        columns={name: column for name, column in further.items() if name not in TASK_TENSORS},
        shapes=shapes_in_outputs(further, len(scores) // 4).compact(),  # here, where it does not slow the run
    )
    return Record(
        place=(file, position),
        key=key.decode(errors="surrogatepass"),
        checksum=checksum,
        notes=json.loads(notes),
        targets=np.frombuffer(targets, np.float32).reshape(-1, 5),
        detections=found,
        error=None if message is None else Error(Fault(fault), message),
    )


def _packed(found: Detections) -> bytes | None:
    """The columns and the shapes' tensors, as an `.npz` file."""
    arrays = {**found.columns, **found.shapes.as_outputs()}
    if not arrays:
        return None
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
