"""A shard: a list of samples that are read straight from their offsets, and how a packed one is written."""

import dataclasses
import functools
import io
import json
import os
import shutil
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from dalidet.data.classes import Names
from dalidet.data.keys import group
from dalidet.data.sample import MAX_JSON_BYTES, SHARD_VERSION, Sample
from dalidet.data.store import open_plain_tar, shown
from dalidet.data.tar import Member, list_members
from dalidet.errors import InputError
from dalidet.interfaces import Resource

HEADER_NAME = "__dalidet__"  # the first member of a packed shard; WebDataset skips names of this form

Members = dict[str, bytes]


class Shard(Resource):
    """Raises `InputError` for a shard that is cut, damaged or without samples. Reading is thread-safe."""

    def __init__(self, location: str) -> None:
        self.name = shown(location)
        self._file = open_plain_tar(location)
        self._path: str | Path | None = None  # once released
        try:
            members = list_members(self._file.fileno(), self.name)
            self.categories = self._read_categories(members)
            self._entries = group(members)
            if not self._entries:
                found = ", ".join(member.name for member in members[:4]) or "no files"
                raise InputError(f"{self.name} holds no samples of an image and a .npy; it has {found}")
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> Sample:
        key, members, repeated = self._entries[position]
        packed, problem = self.categories is not None, repeated and f"{repeated} is in the shard twice"
        return Sample(key, members, functools.partial(_read_named, self._read, members), packed, problem)

    def portable(self, position: int) -> Sample:
        """The sample in a form that outlives this object and can be pickled. The shard must be `is_plain_tar`."""
        read = functools.partial(_read_from, self.name, self.name)
        return dataclasses.replace(
            self[position], read=functools.partial(_read_named, read, self._entries[position].members)
        )

    def close(self) -> None:
        self._file.close()

    def release(self, spare: Path) -> None:
        """For callers that hold more shards than a process may have open files: each read then opens the file.

        The nameless copy of a remote or compressed shard moves to `spare`.
        """
        self._path = self.name if self._file.name == self.name else spare
        if self._path == spare:
            with spare.open("wb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
        self._file.close()

    def _read(self, member: Member, max_bytes: int) -> bytes:
        if self._path:
            return _read_from(self._path, self.name, member, max_bytes)
        return _read(self._file.fileno(), self.name, member, max_bytes)

    def _read_categories(self, members: list[Member]) -> Names | None:
        """The class names of a packed shard; None for bare numbers."""
        if not members or members[0].name != HEADER_NAME:
            return None
        try:
            header = json.loads(self._read(members[0], MAX_JSON_BYTES))
            if header["version"] > SHARD_VERSION:
                raise InputError(f"{self.name} has the newer format {header['version']}; upgrade dalidet")
            return {int(number): name for number, name in header["categories"].items()}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.name} is damaged: its {HEADER_NAME} member cannot be read") from None


def _read_named(read: Callable[[Member, int], bytes], members: dict[str, Member], name: str, max_bytes: int) -> bytes:
    return read(members[name], max_bytes)


def _read_from(path: str | Path, shard: str, member: Member, max_bytes: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return _read(descriptor, shard, member, max_bytes)
    finally:
        os.close(descriptor)


def _read(descriptor: int, shard: str, member: Member, max_bytes: int) -> bytes:
    if member.size > max_bytes:
        raise InputError(f"{member.name} has {member.size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")
    data = os.pread(descriptor, member.size, member.offset)
    if len(data) < member.size:
        raise OSError(f"{shard} was cut short at {member.name} while it was being read")
    return data


class SharedClasses:
    """The class names of a set of shards, which must all have the same."""

    def __init__(self) -> None:
        self.categories: Names | None = None  # None for bare numbers
        self._first: str | None = None

    def add(self, shard: str, categories: Names | None) -> None:
        """Raises `InputError` if this shard's names are not those of the first."""
        if self._first is None:
            self._first, self.categories = shard, categories
        elif categories != self.categories:
            raise InputError(f"{shard} names its classes differently from {self._first}; use them apart")


def open_in_turn(locations: Sequence[str]) -> Iterator[Shard]:
    """Each shard is fetched and listed while the one before it is in use, and closed when the next is asked for."""
    upcoming = [_open_in_background(location) for location in locations[:1]]
    try:
        for index in range(len(locations)):
            with upcoming.pop().result() as shard:
                upcoming += map(_open_in_background, locations[index + 1 : index + 2])
                yield shard
    finally:
        for unused in upcoming:
            unused.add_done_callback(lambda opened: None if opened.exception() else opened.result().close())


def _open_in_background(location: str) -> Future[Shard]:
    opened: Future[Shard] = Future()

    def work() -> None:
        try:
            opened.set_result(Shard(location))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor would hold up the exit for a download
    return opened


def write_shard(path: Path, categories: Names, samples: Iterable[tuple[str, Members]]) -> None:
    """Writes the shard, and beside it the index that DALI's `fn.readers.webdataset` takes.

    Keys must be short, and free of dots and spaces. The same samples always give the same bytes.
    """
    lines = []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        _add(tar, HEADER_NAME, json.dumps({"version": SHARD_VERSION, "categories": categories}).encode())
        for key, members in samples:
            fields = []
            for suffix, data in members.items():
                offset = _add(tar, f"{key}.{suffix}", data)
                fields.append(f"{suffix} {offset} {len(data)} {key}.{suffix}")
            lines.append(" ".join(fields) + "\n")
    path.with_suffix(".idx").write_text(f"v1.2 {len(lines)}\n{''.join(lines)}", encoding="ascii")


def is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER_NAME) + 1) == HEADER_NAME.encode() + b"\0"


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(info, io.BytesIO(data))
    return offset
