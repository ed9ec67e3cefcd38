"""A shard: a list of samples that are read straight from their offsets, and how a packed one is written."""

import contextlib
import copy
import functools
import io
import itertools
import json
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

from dalidet.data.addresses import shown
from dalidet.data.classes import Names
from dalidet.data.remote.tar import RemoteTar
from dalidet.data.shards.fetch import PlainTar, open_plain_tar
from dalidet.data.shards.json_objects import holds_objects
from dalidet.data.shards.keys import SampleEntry, extension, group, is_image
from dalidet.data.shards.label_survey import SURVEYED, has_plain_rows, survey
from dalidet.data.shards.objects import Convention, is_box_name
from dalidet.data.shards.sample import MAX_JSON_BYTES, SHARD_VERSION, Sample
from dalidet.data.shards.tar import BLOCK, Member, list_members
from dalidet.data.stamp import Stamp, read_unchanged
from dalidet.errors import InputError
from dalidet.interfaces import Resource

HEADER_NAME = "__dalidet__"  # the first member of a packed shard; WebDataset skips names of this form

_MAX_FETCH_BYTES = 64 << 20

Members = dict[str, bytes]


class _TarFile:
    """A plain tar on this machine. `file` is open, or is a path that each read opens."""

    def __init__(self, file: IO[bytes], shard: str) -> None:
        self.file: IO[bytes] | str | Path = file
        self.stamp = Stamp.of(file.fileno())
        self._shard = shard

    def read(self, member: Member) -> bytes:
        file = self.file if isinstance(self.file, str | Path) else self.file.fileno()
        return read_unchanged(file, self.stamp, self._shard, member.offset, member.size)


class Shard(Resource):
    """Raises `InputError` for a shard that is cut, damaged or without samples.

    Reading is thread-safe, and raises `DataChanged` if the bytes may no longer be those that were listed.
    """

    def __init__(self, location: str, plain_tar: PlainTar | None = None) -> None:
        self.name = shown(location)
        self._opened = opened = plain_tar or open_plain_tar(location)
        self._tar = opened if isinstance(opened, RemoteTar) else _TarFile(opened, self.name)
        self._convention: Convention | None = None
        try:
            if isinstance(opened, RemoteTar):
                members = opened.list_members(HEADER_NAME)
            else:
                read = functools.partial(os.pread, opened.fileno())
                members = list_members(read, os.fstat(opened.fileno()).st_size, self.name)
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
        return self._sample(position, self._tar)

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
        return [self._sample(position, tar) for position in positions]

    def forget(self) -> None:
        """Frees what a ranged shard has read ahead."""
        if isinstance(self._tar, RemoteTar):
            self._tar.close()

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
        by_path = copy.copy(self._tar)
        by_path.file = self.name
        return self._sample(position, by_path)

    def close(self) -> None:
        self._opened.close()

    def release(self, spare: Callable[[], Path]) -> None:
        """For callers that hold more shards than a process may have open files: each read then opens the file.

        The nameless copy of a downloaded or compressed shard moves to the path that `spare` gives.
        """
        if isinstance(self._tar, RemoteTar) or isinstance(self._opened, RemoteTar):
            return
        if self._opened.name == self.name:
            self._tar.file = self.name
        else:
            self._tar.file = path = spare()
            with path.open("wb") as file:
                self._opened.seek(0)
                shutil.copyfileobj(self._opened, file)
            self._tar.stamp = Stamp.of(path)
        self._opened.close()

    def _sample(self, position: int, tar: RemoteTar | _TarFile) -> Sample:
        key, members, repeated = self._entries[position]
        packed, problem = self.categories is not None, repeated and f"{repeated} is in the shard twice"
        return Sample(key, members, functools.partial(_read, tar, members), packed, problem, self._convention)

    def _keeps_boxes_in_json(self, members: list[Member]) -> bool:
        if any(extension(member.name) == "npy" for member in members):
            return False
        files = (file for entry in self._entries for file in entry.members.values() if extension(file.name) == "json")
        return any(map(self._holds_objects, itertools.islice(files, SURVEYED)))

    def _holds_objects(self, member: Member) -> bool:
        if member.name.count(".") > 1 and is_box_name(member.name.split(".")[-2]):  # such as KEY.boxes.json
            return True
        with contextlib.suppress(InputError):
            return holds_objects(_read(self._tar, {"json": member}, "json", MAX_JSON_BYTES))
        return False

    def _group_around_json(self, members: list[Member]) -> list[SampleEntry]:
        """As `group` does around a `.npy`: dots may be part of a key, and labels without an image are a sample."""
        stand_ins = [one._replace(name=f"{one.name}.npy") if extension(one.name) == "json" else one for one in members]
        original = dict(zip(stand_ins, members, strict=True))
        entries = []
        for key, files, repeated in group(stand_ins):
            named = {re.sub(r"(?i)json\.npy$", "json", name): original[file] for name, file in files.items()}
            if any(map(is_image, named)) or any(map(self._holds_objects, named.values())):
                entries.append(SampleEntry(key, named, repeated and repeated.removesuffix(".npy")))
        return entries

    def _read_categories(self, members: list[Member]) -> Names | None:
        """The class names of a packed shard; None for bare numbers."""
        if not members or members[0].name != HEADER_NAME:
            return None
        try:
            header = json.loads(_read(self._tar, {HEADER_NAME: members[0]}, HEADER_NAME, MAX_JSON_BYTES))
            if header["version"] > SHARD_VERSION:
                raise InputError(f"{self.name} has the newer format {header['version']}; upgrade dalidet")
            return {int(number): name for number, name in header["categories"].items()}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.name} is damaged: its {HEADER_NAME} member cannot be read") from None


def _read(tar: RemoteTar | _TarFile, members: dict[str, Member], name: str, max_bytes: int) -> bytes:
    """One of a sample's `members`. A ranged shard fetches the others with it."""
    member = members[name]
    if member.size > max_bytes:
        raise InputError(f"{member.name} has {member.size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")
    if isinstance(tar, RemoteTar):
        tar.hold(members.values())
    return tar.read(member)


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
            raise InputError(f"{shard} names its classes differently from {self._first}; give them to separate runs")


def write_shard(path: Path, categories: Names, samples: Iterable[tuple[str, Members]]) -> None:
    """Writes the shard, and beside it the index that DALI's `fn.readers.webdataset` takes.

    Keys must be short, and free of dots and spaces. The same samples always give the same bytes.
    """
    lines = []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        _add(tar, HEADER_NAME, json.dumps({"version": SHARD_VERSION, "categories": categories}).encode())
        for key, members in samples:
            added = {suffix: _add(tar, f"{key}.{suffix}", data) for suffix, data in members.items()}
            lines.append(" ".join(f"{suffix} {one.offset} {one.size} {one.name}" for suffix, one in added.items()))
    path.with_suffix(".idx").write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]), encoding="ascii")


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> Member:
    info, offset = tarfile.TarInfo(name), tar.offset + BLOCK  # a USTAR header is one block
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))
    return Member(name, offset, len(data))
