"""A plain tar in a bucket, read in ranges where it lies."""

import contextlib
from collections.abc import Iterable, Iterator

from dalidet.data.remote.bucket import StoredObject
from dalidet.data.remote.ranges import MAX_WINDOW_BYTES, Ranges
from dalidet.data.shards.tar import BLOCK, Member, first_member, list_members, padded
from dalidet.errors import DalidetError, InputError

_MAX_INDEX_BYTES = 64 << 20


class ShardLost(DalidetError):
    """The rest of a shard cannot be read. Not an `InputError`, which would be taken for one bad sample."""


class RemoteTar:
    """Thread-safe. Raises `DataChanged` once the object is no longer the version that it was."""

    def __init__(self, stored: StoredObject, *, is_indexed: bool = False) -> None:
        self.stored = stored
        self.ranges = Ranges(stored)
        self._is_indexed = is_indexed

    def list_members(self, packed_mark: str) -> list[Member]:
        """From the `.idx` beside a tar whose first member is `packed_mark`; otherwise in one pass over the object."""
        first = first_member(self.ranges.read, 0)
        if first and first.name == packed_mark and (members := self._from_index(first)):
            self._is_indexed = True
            return members
        return list_members(self.ranges.read, self.stored.size, self.stored.url)

    def fork(self) -> "RemoteTar":
        """Another reader, whose ranges are its own and go when it does."""
        return RemoteTar(self.stored, is_indexed=self._is_indexed)

    def hold(self, members: Iterable[Member], max_bytes: int = MAX_WINDOW_BYTES) -> None:
        """Fetches them in one request, if they lie together and within `max_bytes`."""
        spans = [(max(0, member.offset - BLOCK), member.offset + member.size) for member in members]
        start, end = min(spans)[0], max(spans)[1]
        if end - start <= min(max_bytes, sum(last - first + 8 * BLOCK for first, last in spans)):
            with _as_shard_lost():
                self.ranges.hold(start, end)

    def read(self, member: Member) -> bytes:
        with _as_shard_lost():
            if self._is_indexed and first_member(self.ranges.read, member.offset - BLOCK) != member:
                raise ShardLost(
                    f"{self.stored.url} is damaged at {member.name}, or {self._index_url} is of another shard; "
                    "upload both again, or remove the index"
                )
            return self.ranges.read(member.size, member.offset)

    def close(self) -> None:
        """Frees what was read ahead. It can still be read."""
        self.ranges.forget()

    @property
    def _index_url(self) -> str:
        return self.stored.url.removesuffix(".tar") + ".idx"

    def _from_index(self, first: Member) -> list[Member] | None:
        """None unless it accounts for every byte of the tar. Each header is compared when its member is read."""
        members = [first]
        with contextlib.suppress(InputError, ValueError):
            if (index := StoredObject.at(self._index_url)).size > _MAX_INDEX_BYTES:
                return None
            fields = index.read(0, index.size).decode().split()[2:]  # after the version and the count
            for offset, size, name in zip(fields[1::4], fields[2::4], fields[3::4], strict=True):
                if int(offset) != _end(members[-1]) + BLOCK or int(size) < 0:
                    return None
                members.append(Member(name, int(offset), int(size)))
            return members if self._ends_with(members[-1]) else None
        return None

    def _ends_with(self, last: Member) -> bool:
        rest = self.stored.size - _end(last)
        if not BLOCK <= rest <= 22 * BLOCK:  # two empty blocks, and padding to a record of twenty
            return False
        ranges = Ranges(self.stored)
        return first_member(ranges.read, last.offset - BLOCK) == last and not any(ranges.read(rest, _end(last)))


@contextlib.contextmanager
def _as_shard_lost() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ShardLost(str(error)) from None


def _end(member: Member) -> int:
    return member.offset + padded(member.size)
