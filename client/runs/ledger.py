"""A prediction's results on disk, and the database that proves them its own.

Whatever is written goes into the database first. So after a kill at any moment, each of the two streams is the
beginning of the database's lines, and each other file has a checksum there.
"""

import json
import os
import shutil
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from dalidet.client.runs.lines import Line
from dalidet.errors import InputError
from dalidet.files import scratch_beside, sole_writer
from dalidet.outputs import Outputs

LEDGER_NAME, LEDGER_VERSION = "predict.sqlite", 1
PREDICTIONS_VERSION = 1  # of the summary and the lines
SUMMARY, PREDICTIONS, FAILURES, DRAWN, LABELS = "predict.json", "predictions.jsonl", "failures.jsonl", "drawn", "labels"

_STREAMS = (PREDICTIONS, FAILURES)  # by `Line.failed`
_ADVICE = "choose another --out, or pass --restart to discard it"
_APPLICATION_ID = int.from_bytes(b"dalp")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {LEDGER_VERSION};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -512;
CREATE TABLE IF NOT EXISTS unfinished (identity TEXT);
CREATE TABLE IF NOT EXISTS lines (
    file BLOB, position INTEGER, stamp TEXT, failed INTEGER, text BLOB, UNIQUE (file, position)
);
CREATE TABLE IF NOT EXISTS written (path BLOB, checksum BLOB, PRIMARY KEY (path, checksum)) WITHOUT ROWID;
"""


class Ledger:
    def __init__(self, database: sqlite3.Connection, folder: Path, scratch: Path) -> None:
        self.folder = folder
        self.scratch = scratch  # in which a result is made before it is published
        self._database = database

    def begin(self, identity: Mapping[str, Any], names: Collection[str], *, restart: bool, is_live: bool) -> bool:
        """Continues an unfinished run of the same identity, refuses another, and clears a finished one.

        Returns whether it continues. `names` are the results that this run writes.
        """
        row = self._database.execute("SELECT identity FROM unfinished").fetchone()
        resumes = bool(row and self.count(failed=False) and not restart)
        if resumes and (differing := [name for name, value in json.loads(row[0]).items() if identity[name] != value]):
            raise self.other_run(differing[0])
        if resumes and is_live:
            raise InputError(
                f"{self.folder} holds an unfinished prediction, and a live source does not resume; {_ADVICE}"
            )
        foreign = {name: self._first_foreign(name) for name in (SUMMARY, *_STREAMS, DRAWN, LABELS)}
        Outputs(Path(), "predict").refuse([path for name, path in foreign.items() if path and name in names])
        for name, path in foreign.items():
            is_kept = path or (resumes and name in (PREDICTIONS, DRAWN))
            if not is_kept and any(_files_at(str(self.folder / name))):
                _remove(self.folder / name)
        with self._database:
            self._database.execute("DELETE FROM lines WHERE failed OR ?", (not resumes,))  # failures are tried again
            self._database.execute("DELETE FROM written WHERE ?", (not resumes,))
            self._database.execute("DELETE FROM unfinished")
            self._database.execute("INSERT INTO unfinished VALUES (?)", (json.dumps(identity),))
        for failed in (False, True):
            self._complete(failed)
        return resumes

    def other_run(self, what: str) -> InputError:
        return InputError(f"{self.folder} holds an unfinished prediction of other {what}; {_ADVICE}")

    def count(self, *, failed: bool) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines WHERE failed = ?", (failed,)).fetchone()[0])

    def items(self) -> Iterator[tuple[bytes, int, str]]:
        """The file's name, the position and the file's stamp of each prediction."""
        return self._database.execute("SELECT file, position, stamp FROM lines WHERE NOT failed")

    def prediction(self, file: str, position: int) -> dict[str, Any] | None:
        query = "SELECT text FROM lines WHERE file = ? AND position = ? AND NOT failed"
        row = self._database.execute(query, (os.fsencode(file), position)).fetchone()
        return json.loads(row[0]) if row else None

    def append(self, lines: Sequence[Line]) -> None:
        rows = ((os.fsencode(line.file), line.position, line.stamp, line.failed, line.text) for line in lines)
        with self._database:
            self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", rows)
        for failed, name in enumerate(_STREAMS):
            if text := b"".join(line.text for line in lines if line.failed == failed):
                with (self.folder / name).open("ab") as stream:
                    stream.write(text)

    def publish(self, made: Path, name: str) -> None:
        """Moves a file or a folder from the scratch to `name` among the results."""
        target = self.folder / name
        Outputs(Path(), "predict").refuse([path] if (path := self._first_foreign(name)) else [])
        with self._database:
            self._note((name + file.removeprefix(str(made)), file) for file in _files_at(str(made)))
        target.parent.mkdir(exist_ok=True)
        made.replace(target)

    def publish_bytes(self, data: bytes, name: str) -> None:
        (self.scratch / "file").write_bytes(data)
        self.publish(self.scratch / "file", name)

    def finish(self) -> None:
        """Keeps only the checksums."""
        for name in _STREAMS:
            with (self.folder / name).open("ab") as stream:
                os.fsync(stream.fileno())
        with self._database:
            intact = [name for name in _STREAMS if self._is_begun_stream(name)]
            self._note((name, str(self.folder / name)) for name in intact)
            self._database.execute("DELETE FROM lines")
            self._database.execute("DELETE FROM unfinished")
        self._database.executescript("PRAGMA journal_mode = DELETE; VACUUM;")

    def _note(self, names_and_files: Iterable[tuple[str, str]]) -> None:
        rows = ((os.fsencode(name), _checksum(file)) for name, file in names_and_files)
        self._database.executemany("INSERT OR IGNORE INTO written VALUES (?, ?)", rows)

    def _texts(self, failed: bool) -> Iterator[bytes]:
        rows = self._database.execute("SELECT text FROM lines WHERE failed = ? ORDER BY rowid", (failed,))
        return (text for (text,) in rows)

    def _complete(self, failed: bool) -> None:
        with (self.folder / _STREAMS[failed]).open("ab") as stream:
            present = stream.tell()
            for text in self._texts(failed):
                stream.write(text[present:])
                present = max(0, present - len(text))

    def _first_foreign(self, name: str) -> Path | None:
        """A file at or under `name` that is not as a prediction left it."""
        top = str(self.folder / name)
        for file in _files_at(top):
            row = os.fsencode(name + file.removeprefix(top)), _checksum(file)
            is_noted = self._database.execute("SELECT 1 FROM written WHERE path = ? AND checksum = ?", row).fetchone()
            if not is_noted and not (name in _STREAMS and self._is_begun_stream(name)):
                return Path(file)
        return None

    def _is_begun_stream(self, name: str) -> bool:
        if (path := self.folder / name).is_symlink() or not path.is_file():
            return False
        with path.open("rb") as stream:
            is_prefix = all(text.startswith(stream.read(len(text))) for text in self._texts(name == FAILURES))
            return is_prefix and not stream.read(1)


@contextmanager
def open_ledger(folder: Path, names: Collection[str]) -> Iterator[Ledger]:
    """No other command can write to `folder` meanwhile. `names` are the results that this run writes."""
    path = folder / LEDGER_NAME
    with sole_writer(folder):
        if not path.exists():  # so that a refusal leaves nothing behind
            Outputs(Path(), "predict").refuse([folder / name for name in names if any(_files_at(str(folder / name)))])
        Outputs(Path(), "predict").refuse([path] if path.is_symlink() else [])
        try:
            with closing(sqlite3.connect(path, timeout=0)) as database, scratch_beside(path) as scratch:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                if path.stat().st_size and database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                    Outputs(Path(), "predict").refuse([path])
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) > LEDGER_VERSION:
                    raise InputError(f"{path} has the newer format {version}; upgrade dalidet")
                database.executescript(_SCHEMA)
                yield Ledger(database, folder, scratch)
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use {path}: {error}") from None


def _files_at(path: str) -> Iterator[str]:
    """The file, or those in the folder. A link is a file."""
    if Path(path).is_dir() and not Path(path).is_symlink():
        with os.scandir(path) as listing:
            for one in listing:
                yield from _files_at(one.path) if one.is_dir(follow_symlinks=False) else [one.path]
    elif os.path.lexists(path):
        yield path


def _checksum(file: str) -> bytes:
    """Of a link, that of where it points."""
    path, checksum = Path(file), xxhash.xxh3_128()
    if path.is_symlink():
        return b"link" + xxhash.xxh3_128_digest(bytes(path.readlink()))
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            checksum.update(chunk)
    return checksum.digest()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
