"""A replay's records on disk. Each sample has one row, so a resumed or merged replay counts it once."""

import json
import sqlite3
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.client.detections import Detections
from dalidet.client.dispatch import Outcome
from dalidet.client.records import Place, Record
from dalidet.client.thumbnails import Thumbnail
from dalidet.errors import InputError

JOURNAL_NAME = "replay.sqlite"
JOURNAL_VERSION = 1

_SAVE_INTERVAL_S = 0.25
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


@dataclass
class Traffic:
    """What was sent over some stretch of time."""

    seconds: float = 0.0
    latencies_ms: "array[float]" = field(default_factory=lambda: array("f"))
    counts: Counter[str] = field(default_factory=Counter)  # retries, failed repeats, answers by model version

    def note(self, outcome: Outcome[Any], *, repeat: bool = False) -> None:
        self.counts["retries"] += outcome.retries
        if outcome.error is None:
            self.latencies_ms.append(outcome.latency_ms)
            self.counts[f"version {outcome.model_version}"] += 1
        elif repeat and not isinstance(outcome.error, InputError):
            self.counts["failed repeats"] += 1

    def add(self, other: "Traffic") -> None:
        self.latencies_ms.extend(other.latencies_ms)
        self.counts.update(other.counts)


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.unsaved = Traffic()
        self._rows: list[tuple[Any, ...]] = []  # samples added since the last save
        self._saved_at = time.monotonic()

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def note_facts(self, **facts: Any) -> None:
        rows = [(name, json.dumps(value)) for name, value in facts.items()]
        self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)
        self._database.commit()

    def clear(self) -> None:
        for table in ("facts", "samples", "traffic", "pictures"):
            self._database.execute(f"DELETE FROM {table}")

    def forget_server_faults(self) -> None:
        self._database.execute("DELETE FROM samples WHERE server_at_fault")

    def start_clock(self) -> None:
        self._saved_at = time.monotonic()

    def add(self, record: Record) -> None:
        found = record.detections
        arrays = (record.targets, found.boxes_xyxy, found.scores, found.class_ids)
        row = (*record.place, record.key, record.checksum, record.error, record.server_at_fault)
        self._rows.append((*row, json.dumps(record.notes), *(values.tobytes() for values in arrays)))

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
            self.save()

    def save(self) -> None:
        now, traffic = time.monotonic(), self.unsaved
        row = (now - self._saved_at, json.dumps(traffic.counts), traffic.latencies_ms.tobytes())
        samples, self._rows, self._saved_at, self.unsaved = self._rows, [], now, Traffic()
        self._database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", samples)
        self._database.execute("INSERT INTO traffic VALUES (?, ?, ?)", row)
        self._database.commit()

    def identities(self) -> dict[Place, tuple[str, int]]:
        """The key and checksum of each recorded sample."""
        rows = self._database.execute("SELECT shard, position, key, checksum FROM samples")
        return {(shard, position): (key, checksum) for shard, position, key, checksum in rows}

    def keep_pictures(self, pictures: dict[Place, Thumbnail]) -> dict[Place, Thumbnail]:
        """For the report of a merge, which has no shards to read."""
        rows = [(*place, *picture) for place, picture in pictures.items()]
        self._database.executemany("INSERT OR REPLACE INTO pictures VALUES (?, ?, ?, ?, ?)", rows)
        return pictures

    def pictures(self) -> dict[Place, Thumbnail]:
        rows = self._database.execute("SELECT * FROM pictures")
        return {(shard, position): Thumbnail(*picture) for shard, position, *picture in rows}

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM samples").fetchone()[0])

    def records(self) -> Iterator[Record]:
        for row in self._database.execute("SELECT * FROM samples ORDER BY shard, position"):
            shard, position, key, checksum, error, server_at_fault, notes, targets, boxes, scores, classes = row
            found = Detections(_floats(boxes).reshape(-1, 4), _floats(scores), np.frombuffer(classes, np.int32))
            rows = _floats(targets).reshape(-1, 5)
            yield Record((shard, position), key, checksum, json.loads(notes), rows, found, error, server_at_fault)

    def traffic(self) -> Traffic:
        total = Traffic()
        for seconds, counts, latencies in self._database.execute("SELECT * FROM traffic"):
            total.seconds += seconds
            total.add(Traffic(seconds, array("f", latencies), Counter(json.loads(counts))))
        return total


@contextmanager
def open_journal(folder: Path, *, create: bool = True) -> Iterator[Journal]:
    """Holds the folder against other replays. Whatever was not saved is rolled back."""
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
                # A write-ahead log survives a kill without waiting for the disk at every save.
                database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
            yield Journal(database)
            if create:
                database.execute("PRAGMA journal_mode = DELETE")  # one file, which opens from a read-only folder
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise InputError(f"another replay is using {folder}; choose another --out") from None
        raise InputError(f"cannot use {path}: {error}") from None


def _floats(blob: bytes) -> NDArray[np.float32]:
    return np.frombuffer(blob, np.float32)
