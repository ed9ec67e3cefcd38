"""The shards of one run, which must be the same whenever it opens them."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, Self, cast

import xxhash

from dalidet.data.addresses import shown
from dalidet.data.remote.bucket import StoredObject, is_in_bucket, side_by_side
from dalidet.data.remote.tar import RemoteTar
from dalidet.data.shards.fetch import check_compression, open_plain_tar
from dalidet.data.shards.shard import Shard
from dalidet.data.stamp import DataChanged, Stamp
from dalidet.data.store import Shards, find_shards, is_url
from dalidet.errors import InputError
from dalidet.interfaces import Resource

MAX_OPEN_FILES = 256  # a process may often have only 1,024


class ShardSet(Resource):
    """Opening a shard that has changed since the set was made raises `DataChanged`.

    With `keep_copies`, a compressed shard or one on a web server is fetched once, while `TMPDIR` has room for that.
    """

    def __init__(self, locations: Iterable[str], *, keep_copies: bool = True) -> None:
        self.locations = list(locations)
        self._stamps = {location: Stamp.of(location) for location in self.locations if not is_url(location)}
        stored = side_by_side(StoredObject.at, list(filter(is_in_bucket, self.locations)))
        self._objects = {one.url: one for one in stored}
        self._digests: dict[str, bytes] = {}  # of shards on web servers
        self._locks = {location: threading.Lock() for location in self.locations}
        self._copies: dict[str, IO[bytes]] = {}
        self._keep_copies = keep_copies
        self._kept_bytes = 0

    @classmethod
    def of(
        cls, patterns: Shards, find: Callable[[Shards], list[str]] = find_shards, *, keep_copies: bool = True
    ) -> Self:
        typed = [patterns] if isinstance(patterns, str | Path) else list(patterns)
        shard_set = cls(find(typed), keep_copies=keep_copies)
        if find(typed) != shard_set.locations:  # a pack went by between the listing and the stamps
            raise DataChanged.at("the list of shards")
        for location in shard_set.locations:
            check_compression(location)
        return shard_set

    def open(self, location: str) -> Shard:
        with self._locks[location]:
            if copy := self._copies.get(location):
                return Shard(location, _duplicate(copy))
            self._check_file(location)
            stored = self._objects.get(location)  # whose every read checks its version
            try:
                shard = Shard(location, file := open_plain_tar(location, stored))
            except InputError:
                self._check_file(location)  # it may have gone just after the first check
                raise
            try:
                self._check_file(location)
                if self._keep_copies and not isinstance(file, RemoteTar) and file.name != location:
                    self._keep(location, file)
            except BaseException:
                shard.close()
                raise
            return shard

    def open_in_turn(self, locations: Sequence[str]) -> Iterator[Shard]:
        """Each is fetched and listed while the one before it is in use, and closed when the next is asked for."""
        upcoming = [self._open_in_background(location) for location in locations[:1]]
        try:
            for index in range(len(locations)):
                with upcoming.pop().result() as shard:
                    upcoming += map(self._open_in_background, locations[index + 1 : index + 2])
                    yield shard
        finally:
            for unused in upcoming:
                unused.add_done_callback(lambda opened: None if opened.exception() else opened.result().close())

    def check(self, location: str) -> None:
        self._check_file(location)
        if location in self._objects:
            self._objects[location].check()

    def _check_file(self, location: str) -> None:
        if location in self._stamps and Stamp.of(location) != self._stamps[location]:
            raise DataChanged.at(location)

    def close(self) -> None:
        self._keep_copies = False
        while self._copies:
            self._copies.popitem()[1].close()

    def _keep(self, location: str, file: IO[bytes]) -> None:
        """Copies take at most half of the room. Of a shard that must be downloaded again, a digest stays."""
        size = os.fstat(file.fileno()).st_size
        has_room = self._kept_bytes + size <= shutil.disk_usage(tempfile.gettempdir()).free
        if has_room and len(self._copies) < MAX_OPEN_FILES and location not in self._digests:
            self._copies[location] = _duplicate(file)
            self._kept_bytes += size
        elif is_url(location) and location not in self._objects:
            digest = hashlib.file_digest(cast(Any, file), cast(Any, xxhash.xxh3_128)).digest()
            if self._digests.setdefault(location, digest) != digest:
                raise DataChanged.at(shown(location))

    def _open_in_background(self, location: str) -> Future[Shard]:
        opened: Future[Shard] = Future()

        def work() -> None:
            try:
                opened.set_result(self.open(location))
            except Exception as error:
                opened.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # an executor would hold up the exit for a download
        return opened


def _duplicate(file: IO[bytes]) -> IO[bytes]:
    return os.fdopen(os.dup(file.fileno()), "rb")
