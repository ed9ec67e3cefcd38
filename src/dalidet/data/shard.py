"""A shard: a list of samples that are read straight from their offsets, and how a packed one is written."""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
import shutil
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

from dalidet.data.classes import Names
from dalidet.data.fetch import PlainTar, open_plain_tar
from dalidet.data.json_objects import holds_objects
from dalidet.data.keys import Entry, extension, group, is_image
from dalidet.data.label_survey import SURVEYED, has_plain_rows, survey
from dalidet.data.objects import Convention, is_box_name
from dalidet.data.remote_tar import RemoteTar
from dalidet.data.sample import MAX_JSON_BYTES, SHARD_VERSION, Sample
from dalidet.data.stamp import Stamp, read_unchanged
from dalidet.data.store import shown
from dalidet.data.tar import Member, list_members
from dalidet.errors import InputError
from dalidet.interfaces import Resource

HEADER_NAME = "__dalidet__"  # the first member of a packed shard; WebDataset skips names of this form

_MAX_FETCH_BYTES = 64 << 20

Members = dict[str, bytes]


class Shard(Resource):
    """Raises `InputError` for a shard that is cut, damaged or without samples.

    Reading is thread-safe, and raises `DataChanged` if the bytes may no longer be those that were listed.
    """

    def __init__(self, location: str, plain_tar: PlainTar | None = None) -> None:
        self.name = shown(location)
        tar = plain_tar or open_plain_tar(location)
        self._tar = tar if isinstance(tar, RemoteTar) else _TarFile(tar, self.name)
        self._read_named: Callable[[dict[str, Member], str, int], bytes] = (
            self._tar.read if isinstance(self._tar, _TarFile) else functools.partial(_read_ranged, self._tar)
        )
        self._convention: Convention | None = None
        try:
            members = self._list_members()
            self.categories = self._read_categories(members)
            self._entries = group(members)
            if self._keeps_boxes_in_json(members):
                self._entries = self._group_around_json(members)
            if not self._entries:
                found = ", ".join(member.name for member in members[:4]) or "no files"
                raise InputError(f"{self.name} holds no samples of an image and its labels; it has {found}")
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> Sample:
        key, members, repeated = self._entries[position]
        packed, problem = self.categories is not None, repeated and f"{repeated} is in the shard twice"
        return Sample(key, members, functools.partial(self._read_named, members), packed, problem, self._convention)

    @property
    def is_ranged(self) -> bool:
        """Whether reading it takes requests."""
        return isinstance(self._tar, RemoteTar)

    def fetch(self, positions: Sequence[int]) -> list[Sample]:
        """Neighbouring samples, which a ranged shard fetches now, in one request, and keeps nothing of."""
        if not isinstance(self._tar, RemoteTar):
            return [self[position] for position in positions]
        tar = self._tar.fork()
        tar.hold((one for position in positions for one in self._entries[position].members.values()), _MAX_FETCH_BYTES)
        reads = (functools.partial(_read_ranged, tar, self._entries[position].members) for position in positions)
        return [dataclasses.replace(self[position], read=read) for position, read in zip(positions, reads, strict=True)]

    def forget(self) -> None:
        """Frees what a ranged shard has read ahead."""
        if isinstance(self._tar, RemoteTar):
            self._tar.ranges.forget()

    def settle_labels(self, convention: Convention, *, labels_optional: bool = False) -> None:
        """Lets the samples read boxes that are in JSON or apart from their class ids, if this shard has such.

        Raises `InputError` if they cannot be read for certain. A shard with a `.npy` of rows costs one small read.
        """
        if self.categories is not None:
            return
        by_names = {tuple(entry.members): position for position, entry in enumerate(self._entries)}
        kinds = {frozenset(itertools.filterfalse(is_image, names)): place for names, place in by_names.items()}
        unusual = [position for position in kinds.values() if not has_plain_rows(self[position])]
        if unusual:
            spread = range(0, len(self), -(-len(self) // SURVEYED))
            samples = [self[position] for position in sorted({*spread, *unusual[:SURVEYED]})]
            if survey(self.name, samples, convention, labels_optional=labels_optional):
                self._convention = convention

    def keys(self) -> list[str]:
        return [entry.key for entry in self._entries]

    def portable(self, position: int) -> Sample:
        """The sample in a form that outlives this object and can be pickled. The shard must be `is_plain_tar`."""
        assert isinstance(self._tar, _TarFile)
        read = functools.partial(_read, self.name, self._tar.stamp, self.name)
        return dataclasses.replace(
            self[position], read=functools.partial(_read_named, read, self._entries[position].members)
        )

    def close(self) -> None:
        self.forget()
        if isinstance(self._tar, _TarFile):
            self._tar.file.close()

    def release(self, spare: Callable[[], Path]) -> None:
        """For callers that hold more shards than a process may have open files: each read then opens the file.

        The nameless copy of a downloaded or compressed shard moves to the path that `spare` gives.
        """
        if isinstance(self._tar, _TarFile):
            self._tar.release(spare)

    def _list_members(self) -> list[Member]:
        if isinstance(self._tar, RemoteTar):
            return self._tar.list_members(HEADER_NAME)
        return list_members(self._tar.file.fileno(), self.name)

    def _read(self, member: Member, max_bytes: int) -> bytes:
        return self._read_named({member.name: member}, member.name, max_bytes)

    def _keeps_boxes_in_json(self, members: list[Member]) -> bool:
        if any(extension(member.name) == "npy" for member in members):
            return False
        files = (file for entry in self._entries for file in entry.members.values() if extension(file.name) == "json")
        return any(map(self._holds_objects, itertools.islice(files, SURVEYED)))

    def _holds_objects(self, member: Member) -> bool:
        if member.name.count(".") > 1 and is_box_name(member.name.split(".")[-2]):  # such as KEY.boxes.json
            return True
        with contextlib.suppress(InputError):
            return holds_objects(self._read(member, MAX_JSON_BYTES))
        return False

    def _group_around_json(self, members: list[Member]) -> list[Entry]:
        """As `group` does around a `.npy`: dots may be part of a key, and labels without an image are a sample."""
        stand_ins = [one._replace(name=f"{one.name}.npy") if extension(one.name) == "json" else one for one in members]
        original = dict(zip(stand_ins, members, strict=True))
        entries = []
        for key, files, repeated in group(stand_ins):
            named = {re.sub(r"(?i)json\.npy$", "json", name): original[file] for name, file in files.items()}
            if any(map(is_image, named)) or any(map(self._holds_objects, named.values())):
                entries.append(Entry(key, named, repeated and repeated.removesuffix(".npy")))
        return entries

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


class _TarFile:
    """A plain tar on this machine."""

    def __init__(self, file: IO[bytes], shard: str) -> None:
        self.file = file
        self.stamp = Stamp.of(file.fileno())
        self._shard = shard
        self._path: str | Path | None = None  # once released

    def read(self, members: dict[str, Member], name: str, max_bytes: int) -> bytes:
        return _read(self._path or self.file.fileno(), self.stamp, self._shard, members[name], max_bytes)

    def release(self, spare: Callable[[], Path]) -> None:
        if self.file.name == self._shard:
            self._path = self._shard
        else:
            self._path = spare()
            with self._path.open("wb") as copy:
                self.file.seek(0)
                shutil.copyfileobj(self.file, copy)
            self.stamp = Stamp.of(self._path)
        self.file.close()


def _read_named(read: Callable[[Member, int], bytes], members: dict[str, Member], name: str, max_bytes: int) -> bytes:
    return read(members[name], max_bytes)


def _read(file: int | str | Path, stamp: Stamp | None, shard: str, member: Member, max_bytes: int) -> bytes:
    if member.size > max_bytes:
        raise _too_large(member, max_bytes)
    return read_unchanged(file, stamp, shard, member.offset, member.size)


def _read_ranged(tar: RemoteTar, members: dict[str, Member], name: str, max_bytes: int) -> bytes:
    if members[name].size > max_bytes:
        raise _too_large(members[name], max_bytes)
    tar.hold(members.values())
    return tar.read(members[name])


def _too_large(member: Member, max_bytes: int) -> InputError:
    return InputError(f"{member.name} has {member.size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")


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


def write_shard(path: Path, categories: Names, samples: Iterable[tuple[str, Members]]) -> None:
    """Writes the shard, and beside it the index that DALI's `fn.readers.webdataset` takes.

    Keys must be short, and free of dots and spaces. The same samples always give the same bytes.
    """
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        _add(tar, HEADER_NAME, json.dumps({"version": SHARD_VERSION, "categories": categories}).encode())
        for key, members in samples:
            for suffix, data in members.items():
                _add(tar, f"{key}.{suffix}", data)
    path.with_suffix(".idx").write_text(index_of(path), encoding="ascii")


def index_of(path: Path) -> str:
    """What the `.idx` of this packed shard holds."""
    with path.open("rb") as file:
        _, *members = list_members(file.fileno(), str(path))
    lines = [
        " ".join(f"{one.name.partition('.')[2]} {one.offset} {one.size} {one.name}" for one in sample) + "\n"
        for _, sample in itertools.groupby(members, lambda member: member.name.partition(".")[0])
    ]
    return f"v1.2 {len(lines)}\n{''.join(lines)}"


def is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER_NAME) + 1) == HEADER_NAME.encode() + b"\0"


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))
