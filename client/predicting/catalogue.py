"""The files of a prediction. Their list is kept on disk, so that a longer one takes no more memory."""

import itertools
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from dalidet.client.predicting.finding import REPEATED, Found, asked_in_turn, examine, find, patterns_in
from dalidet.client.predicting.stamps import NO_STAMP, is_same_file
from dalidet.client.runs.records import Place
from dalidet.data.addresses import shown
from dalidet.data.listing import Node, Role
from dalidet.data.media import NO_MEDIA, Kind
from dalidet.data.store import is_url
from dalidet.errors import InputError
from dalidet.interfaces import Resource

log = logging.getLogger(__name__)

_MAX_STEM_BYTES = 200
# Names are bytes, since a file's need not be UTF-8.
_SCHEMA = """
PRAGMA cache_size = -512;
CREATE TABLE patterns (text BLOB);
CREATE TABLE found (pattern INTEGER, path BLOB, real BLOB, role INTEGER, is_link INT, version TEXT, is_named INT);
CREATE TABLE files (
    location BLOB, name BLOB UNIQUE, stem BLOB, folded BLOB UNIQUE, real BLOB UNIQUE, kind INTEGER, stamp INTEGER
);
CREATE TABLE passed (name BLOB UNIQUE, reason TEXT);
CREATE TABLE done (name BLOB, position INTEGER, stamp INTEGER, PRIMARY KEY (name, position)) WITHOUT ROWID;
"""
# A link to a file that is also found under its own name gives way to that name.
_FOUND_IN_ORDER = f"""
SELECT pattern, path, real, CASE
    WHEN is_link AND role = {Role.FILE.value} AND real IN (
        SELECT real FROM found WHERE NOT is_link AND role = {Role.FILE.value}
    ) THEN {Role.REPEATED.value} ELSE role
END, version, is_named FROM found ORDER BY pattern, path
"""


@dataclass(frozen=True)
class Entry:
    """A file, which holds items at positions from 0: one image, a shard's images, or a video's frames."""

    index: int
    location: str  # absolute, or a URL
    name: str  # as typed, less a URL's secrets; no other entry has it
    stem: str  # for the files that are made of it; no other entry has it
    kind: Kind
    stamp: int  # see `stamp_of`
    start: int = 0  # an interrupted run has written the items before this position
    done: frozenset[int] = frozenset()  # and these


class Catalogue(Resource):
    """Sources in the order given, and the files of each in order of their paths. A file is listed once.

    Raises `InputError` for a source in which there is nothing to detect on. What is in `outputs` is not searched.
    """

    def __init__(self, sources: Sequence[str], outputs: Sequence[Path] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._is_resumed = False
        try:
            self._database.executescript(_SCHEMA)
            barred = [path.resolve() for path in outputs]
            for source in sources:
                for pattern in patterns_in(source):
                    self._find(pattern, barred)
            self._sort_out()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM files").fetchone()[0])

    def entries(self, *kinds: Kind, every: int = 1) -> Iterator[Entry]:
        """Those of `kinds`, or all. Every `every`-th frame of a video is an item."""
        query = "SELECT rowid, location, name, stem, kind, stamp FROM files"
        for number, *texts, code, stamp in self._database.execute(query):
            if (kind := Kind(code)) in kinds or not kinds:
                location, name, stem = map(os.fsdecode, texts)
                start, done = self._progress(name, every if kind == Kind.VIDEO else 1)
                yield Entry(number - 1, location, name, stem, kind, stamp, start, done)

    def passed_over(self) -> Iterator[tuple[str, str]]:
        """The name of all else that was found, and why it is not read."""
        query = "SELECT name, reason FROM passed WHERE name NOT IN (SELECT name FROM files) ORDER BY rowid"
        return ((os.fsdecode(name), reason) for name, reason in self._database.execute(query))

    def resume(self, written: Iterable[tuple[Place, str, int]], max_bytes: int) -> str | None:
        """Takes the place, name and stamp of each written item. Returns the name of a file that is not as it was."""

        def is_same(row: tuple[bytes, int, bytes | None, int, int]) -> bool:
            _, then, location, code, now = row
            return location is not None and is_same_file(then, os.fsdecode(location), Kind(code), now, max_bytes)

        self._is_resumed, is_unsure = True, False
        done = ((os.fsencode(name), position, stamp) for (_, position), name, stamp in written)
        self._database.executemany("INSERT INTO done VALUES (?, ?, ?)", done)
        rows = self._database.execute(
            "SELECT DISTINCT name, done.stamp, location, kind, files.stamp FROM done LEFT JOIN files USING (name)"
        )
        for (name, then, *_), is_kept in asked_in_turn(is_same, rows, lambda row: is_url(os.fsdecode(row[0]))):
            if not is_kept:
                return os.fsdecode(name)
            is_unsure |= then == NO_STAMP
        if is_unsure:
            log.warning("the interrupted run noted only the names of remote files; pass --restart if any has changed")
        return None

    def keep_stems(self, drawn_stems: Callable[[Sequence[str], int], list[str]]) -> None:
        """Gives each file the stem of the drawings that an interrupted run made of it, so that no other has that stem.

        `drawn_stems` takes the stems that a file may have had and the position of an item, and returns those in use.
        """
        for encoded, position in self._database.execute("SELECT name, min(position) FROM done GROUP BY name"):
            name = os.fsdecode(encoded)
            for stem in drawn_stems([_hashed_stem(name), _stem(name)], position)[:1]:
                query = "SELECT name FROM files WHERE folded = ? AND name != ?"
                for (other,) in self._database.execute(query, (os.fsencode(stem.casefold()), encoded)).fetchall():
                    self._set_stem(other, _hashed_stem(os.fsdecode(other)))
                self._set_stem(encoded, stem)

    def _set_stem(self, name: bytes, stem: str) -> None:
        row = os.fsencode(stem), os.fsencode(stem.casefold()), name
        self._database.execute("UPDATE files SET stem = ?, folded = ? WHERE name = ?", row)

    def _progress(self, name: str, step: int) -> tuple[int, frozenset[int]]:
        start, later = 0, set()
        query = "SELECT position FROM done WHERE name = ? ORDER BY position"
        for (position,) in self._database.execute(query, (os.fsencode(name),)) if self._is_resumed else ():
            if position == start:
                start += step
            else:
                later.add(position)
        return start, frozenset(later)

    def _find(self, pattern: str, outputs: Sequence[Path]) -> None:
        number = self._database.execute("INSERT INTO patterns VALUES (?)", (os.fsencode(pattern),)).lastrowid
        rows = (
            (number, os.fsencode(one.path), os.fsencode(one.real), one.role.value, one.is_link, one.version, is_named)
            for one, is_named in find(pattern, outputs)
        )
        if not self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", rows).rowcount:
            raise InputError(f"there is {NO_MEDIA} at {shown(pattern)}")

    def _sort_out(self) -> None:
        """Moves each file that was found into `files` or `passed`."""
        found = (
            (pattern, Found(Node(os.fsdecode(path), os.fsdecode(real), Role(role), version=version), is_named))
            for pattern, path, real, role, version, is_named in self._database.execute(_FOUND_IN_ORDER)
        )
        is_alone = self._database.execute("SELECT count(*) FROM found").fetchone()[0] == 1
        examined = asked_in_turn(
            lambda one: examine(one[1], is_alone=is_alone), found, lambda one: is_url(one[1].node.path)
        )
        for number, files in itertools.groupby(examined, lambda one: one[0][0]):
            has_media, example = False, ""
            for (_, (node, _)), (kind, stamp) in files:
                if isinstance(kind, Kind):
                    self._add(node, kind, stamp)
                else:
                    self._pass_over(node, kind)
                    example = f"; {_name(node)} is passed over: {kind}"
                has_media |= isinstance(kind, Kind) or kind == REPEATED
            if not has_media:
                (text,) = self._database.execute("SELECT text FROM patterns WHERE rowid = ?", (number,)).fetchone()
                raise InputError(f"there is {NO_MEDIA} at {shown(os.fsdecode(text))}{example}")
        if not len(self):
            raise InputError(f"there is {NO_MEDIA} among the sources")
        self._database.execute("DROP TABLE found")

    def _add(self, node: Node, kind: Kind, stamp: int) -> None:
        location, name = node.path if kind == Kind.LIVE else _location(node.path), _name(node)

        def insert(name: str, stem: str) -> bool:
            row = (*map(os.fsencode, (location, name, stem, stem.casefold(), node.real)), int(kind), stamp)
            query = "INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?, ?)"
            return bool(self._database.execute(query, row).rowcount)

        if insert(name, _stem(name)):
            return
        listed_at = self._location_of(node)
        if listed_at is None:
            if self._database.execute("SELECT 1 FROM files WHERE name = ?", (os.fsencode(name),)).fetchone():
                name = f"{name}#{len(self) + 1}"  # URLs that differ only in their queries
            insert(name, _hashed_stem(name))
        elif listed_at != location:
            self._pass_over(node, REPEATED)

    def _location_of(self, node: Node) -> str | None:
        """Under which its file is listed already."""
        row = self._database.execute("SELECT location FROM files WHERE real = ?", (os.fsencode(node.real),)).fetchone()
        return os.fsdecode(row[0]) if row else None

    def _pass_over(self, node: Node, reason: str) -> None:
        self._database.execute("INSERT OR IGNORE INTO passed VALUES (?, ?)", (os.fsencode(_name(node)), reason))


def _location(typed: str) -> str:
    if is_url(typed):
        return typed
    if ".." in typed:  # which may follow a link
        return str(Path(typed).parent.resolve() / Path(typed).name)
    # Not through `Path`, which keeps every name that it has seen and takes several times as long.
    return os.path.abspath(typed)  # noqa: PTH100


def _name(node: Node) -> str:
    return shown(node.path).removeprefix("./")


def _stem(name: str) -> str:
    """Without `@`, which sets off an item's position in the names of files."""
    base = name.rstrip("/").rpartition("/")[2]
    stem = re.sub(r'[@\\:*?"<>|\x00-\x1f]', "_", base.rpartition(".")[0] or base).lstrip(".")
    return os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "image"


def _hashed_stem(name: str) -> str:
    return f"{_stem(name)}-{xxhash.xxh3_64_hexdigest(os.fsencode(name))}"
