"""A shard as a list of samples, read straight from their offsets."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from dalidet.client.shards import HEADER_NAME, SHARD_VERSION
from dalidet.client.shards.grouping import Entry, extension, group, is_image
from dalidet.client.shards.locating import open_plain_tar, shown
from dalidet.client.shards.members import Member, list_members
from dalidet.errors import InputError

_MAX_JSON_BYTES = 1 << 24
_PREFERRED_LABELS = ("label.npy", "labels.npy", "npy")


class Shard:
    """Raises `InputError` for a shard that is cut, damaged or without samples. Reading is thread-safe."""

    def __init__(self, location: str) -> None:
        self.name = shown(location)
        self._file = open_plain_tar(location)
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

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> "Sample":
        return Sample(self, self._entries[position])

    def close(self) -> None:
        self._file.close()

    def read(self, member: Member, max_bytes: int) -> bytes:
        if member.size > max_bytes:
            raise InputError(f"{member.name} has {member.size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")
        data = os.pread(self._file.fileno(), member.size, member.offset)
        if len(data) < member.size:
            raise OSError(f"{self.name} was cut short at {member.name} while it was being read")
        return data

    def _read_categories(self, members: list[Member]) -> dict[int, str] | None:
        """The class names of a packed shard; None for bare numbers."""
        if not members or members[0].name != HEADER_NAME:
            return None
        try:
            header = json.loads(self.read(members[0], _MAX_JSON_BYTES))
            if header["version"] > SHARD_VERSION:
                raise InputError(f"{self.name} has the newer format {header['version']}; upgrade dalidet")
            return {int(number): name for number, name in header["categories"].items()}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.name} is damaged: its {HEADER_NAME} member cannot be read") from None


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


@dataclass(frozen=True)
class Sample:
    """Each method raises `InputError` if the member is missing, ambiguous or too large."""

    shard: Shard
    entry: Entry

    @property
    def key(self) -> str:
        return self.entry.key

    @property
    def has_labels(self) -> bool:
        return any(extension(name) == "npy" for name in self.entry.members)

    def image(self, max_bytes: int, member: str | None = None) -> bytes:
        """The only image, or the one called `member`, with or without its extension."""
        names = [name for name in self.entry.members if is_image(name)]
        if member:
            wanted = member.lower()
            names = [name for name in names if wanted in (name.lower(), name.lower().rpartition(".")[0])]
        elif len(names) > 1:
            names = [name for name in names if not name.lower().startswith("mask.")]
        return self._one(names, f"image {member}" if member else "image", "; pick one with --member", max_bytes)

    def labels(self, max_bytes: int) -> bytes:
        names = [name for name in self.entry.members if extension(name) == "npy"]
        if len(names) > 1:
            names = [name for name in names if name.lower() in _PREFERRED_LABELS] or names
        return self._one(names, ".npy", "; call the boxes label.npy", max_bytes)

    def notes(self) -> dict[str, Any]:
        """What `pack` kept for exact scoring. Other people's JSON members are not ours to read."""
        member = self.entry.members.get("json")
        if member is None or member.size > _MAX_JSON_BYTES:
            return {}
        data = self.shard.read(member, _MAX_JSON_BYTES)
        if b'"dalidet"' not in data and self.shard.categories is None:
            return {}
        try:
            notes = json.loads(data)
        except ValueError:
            raise InputError(f"{member.name} is damaged: it is not JSON") from None
        return notes if isinstance(notes, dict) and notes.get("dalidet") == SHARD_VERSION else {}

    def _one(self, names: list[str], what: str, advice: str, max_bytes: int) -> bytes:
        if self.entry.repeated:
            raise InputError(f"{self.entry.repeated} is in the shard twice")
        if not names:
            raise InputError(f"the sample has no {what}, only {', '.join(self.entry.members)}")
        if len(names) > 1:
            raise InputError(f"the sample has more than one {what}: {', '.join(names)}{advice}")
        return self.shard.read(self.entry.members[names[0]], max_bytes)
