"""The files behind what the user typed. Their list is kept on disk, so that a longer one takes no more memory."""

import glob
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import xxhash

from dalidet.client.runs.records import Place
from dalidet.data.addresses import shown
from dalidet.data.remote.bucket import expand_braces
from dalidet.data.remote.files import list_files
from dalidet.data.shards.keys import is_image
from dalidet.data.store import check_pack_finished, is_url
from dalidet.data.video import is_live, is_video
from dalidet.errors import InputError
from dalidet.interfaces import Resource

_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz|txz|tbz2?|tzst)$", re.IGNORECASE)
_MAX_STEM_BYTES = 200
# Names are bytes, since a file's need not be UTF-8.
_SCHEMA = """
PRAGMA cache_size = -512;
CREATE TABLE found (name BLOB);
CREATE TABLE files (location BLOB UNIQUE, name BLOB UNIQUE, stem BLOB, folded BLOB UNIQUE, kind INTEGER, stamp INT);
CREATE TABLE done (name BLOB, position INTEGER, PRIMARY KEY (name, position)) WITHOUT ROWID;
"""


class Kind(IntEnum):
    IMAGE = 0
    SHARD = 1
    VIDEO = 2
    LIVE = 3


@dataclass(frozen=True)
class Entry:
    """A file, which holds items at positions from 0: one image, a shard's images, or a video's frames."""

    index: int
    location: str  # absolute, or a URL
    name: str  # as typed, less a URL's secrets; no other entry has it
    stem: str  # for the files that are made of it; no other entry has it
    kind: Kind
    stamp: int  # a checksum of a local file's length and time
    start: int = 0  # an interrupted run has written the items before this position
    done: frozenset[int] = frozenset()  # and these


class Catalogue(Resource):
    """Sources in the order given, and the files of each in order of their paths. A file is listed once.

    Raises `InputError` for a source in which there is nothing to detect on. The folders in `outputs` are not searched.
    """

    def __init__(self, sources: Sequence[str], outputs: Sequence[Path] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._outputs = [folder.resolve() for folder in outputs]
        self._is_resumed = False
        try:
            self._database.executescript(_SCHEMA)
            for source in sources:
                self._add_source(source)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM files").fetchone()[0])

    def entries(self, *kinds: Kind, every: int = 1) -> Iterator[Entry]:
        """Those of `kinds`, or all. Every `every`-th frame of a video is an item."""
        for number, *texts, _, code, stamp in self._database.execute("SELECT rowid, * FROM files"):
            if (kind := Kind(code)) in kinds or not kinds:
                location, name, stem = map(os.fsdecode, texts)
                start, done = self._progress(name, every if kind == Kind.VIDEO else 1)
                yield Entry(number - 1, location, name, stem, kind, stamp, start, done)

    def resume(self, written: Iterable[tuple[Place, str, int]]) -> str | None:
        """Takes the place, name and stamp of each written item. Returns the name of a file that is not as it was."""
        self._is_resumed = True
        for (_, position), name, stamp in written:
            encoded = os.fsencode(name)
            if self._database.execute("SELECT stamp FROM files WHERE name = ?", (encoded,)).fetchone() != (stamp,):
                return name
            self._database.execute("INSERT INTO done VALUES (?, ?)", (encoded, position))
        return None

    def _progress(self, name: str, step: int) -> tuple[int, frozenset[int]]:
        start, later = 0, set()
        query = "SELECT position FROM done WHERE name = ? ORDER BY position"
        for (position,) in self._database.execute(query, (os.fsencode(name),)) if self._is_resumed else ():
            if position == start:
                start += step
            else:
                later.add(position)
        return start, frozenset(later)

    def _add_source(self, source: str) -> None:
        for pattern in _alternatives(source):
            names = ((os.fsencode(name),) for name in self._files_of(pattern))
            if not self._database.executemany("INSERT INTO found VALUES (?)", names).rowcount:
                raise InputError(f"there is no image, video or shard at {shown(pattern)}")
            for (name,) in self._database.execute("SELECT name FROM found ORDER BY name"):
                self._add(os.fsdecode(name))
            self._database.execute("DELETE FROM found")

    def _files_of(self, pattern: str) -> Iterator[str]:
        """A file that is named is taken whatever its ending; one that is found, only with a known ending."""
        if is_live(pattern):
            yield pattern
        elif is_url(pattern):
            yield from (url for url in list_files(pattern) if url == pattern or _kind_of(url) is not None)
        elif "://" in pattern:
            raise InputError(f"{pattern.partition(':')[0]}: sources are not read; give http(s), s3, gs or rtsp URLs")
        else:
            is_named = os.path.lexists(pattern)
            for match in [pattern] if is_named else glob.iglob(pattern, recursive=True):  # noqa: PTH207
                is_output = any(Path(match).resolve().is_relative_to(folder) for folder in self._outputs)
                if is_output and is_named:
                    raise InputError(f"{match} lies among the results, which would replace it; choose another --out")
                if Path(match).is_dir() and not is_output:
                    yield from self._files_under(match, frozenset(self._outputs))
                elif is_named or (_kind_of(match) is not None and not is_output):
                    yield match

    def _files_under(self, folder: str, barred: frozenset[Path]) -> Iterator[str]:
        """Through links, and without hidden files."""
        if (real := Path(folder).resolve()) in barred:
            return
        check_pack_finished(real)
        with os.scandir(folder) as listing:
            for one in listing:
                if one.name.startswith((".", "__MACOSX")):
                    continue
                if one.is_dir():
                    yield from self._files_under(one.path, barred | {real})
                elif _kind_of(one.name) is not None:
                    yield one.path

    def _add(self, typed: str) -> None:
        kind = Kind.LIVE if is_live(typed) else _kind_of(typed) or Kind.IMAGE
        is_local = kind != Kind.LIVE and not is_url(typed)
        # Not through `Path`, which keeps every name that it has seen and takes several times as long.
        location = os.path.abspath(typed) if is_local else typed  # noqa: PTH100
        if is_local and ".." in typed:  # which may follow a link
            location = str(Path(typed).parent.resolve() / Path(typed).name)
        name, stamp = shown(typed).removeprefix("./"), _stamp(location) if is_local else ""
        stem = _stem(name)
        if self._insert(location, name, stem, kind, stamp) or self._has("location", location):
            return
        if self._has("name", name):  # URLs that differ only in their queries
            name = f"{name}#{len(self) + 1}"
        self._insert(location, name, f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(name))}", kind, stamp)

    def _insert(self, location: str, name: str, stem: str, kind: Kind, stamp: str) -> bool:
        row = (
            *map(os.fsencode, (location, name, stem, stem.casefold())),
            int(kind),
            xxhash.xxh3_64_intdigest(stamp.encode()) >> 1,
        )
        return bool(self._database.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?)", row).rowcount)

    def _has(self, column: str, value: str) -> bool:
        return bool(self._database.execute(f"SELECT 1 FROM files WHERE {column} = ?", (os.fsencode(value),)).fetchone())


def _alternatives(source: str) -> Iterable[str]:
    is_literal = os.path.lexists(source) or is_live(source)
    return [source] if is_literal else map(os.path.expanduser, expand_braces(source))


def _kind_of(name: str) -> Kind | None:
    name = shown(name)
    if "." in name and is_image(name):
        return Kind.IMAGE
    return Kind.SHARD if _SHARD.search(name) else Kind.VIDEO if is_video(name) else None


def _stem(name: str) -> str:
    """Without `@`, which sets off an item's position in the names of files."""
    base = name.rstrip("/").rpartition("/")[2]
    stem = re.sub(r'[@\\:*?"<>|\x00-\x1f]', "_", base.rpartition(".")[0] or base).lstrip(".")
    return os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "image"


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""  # reading it says why
    return f"{status.st_size} {status.st_mtime_ns}"
