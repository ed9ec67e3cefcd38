"""Stamps, by which a resumed run or a second reading knows that a file is still the same."""

import os

import xxhash

from dalidet.data.media import Kind
from dalidet.data.remote.bucket import is_in_bucket
from dalidet.data.remote.files import read_file, version_of
from dalidet.data.store import is_url


def as_stamp(facts: bytes) -> int:
    return xxhash.xxh3_64_intdigest(facts) >> 1


NO_STAMP = as_stamp(b"")


def is_stamped_by_content(location: str, kind: Kind) -> bool:
    """An image on a web server gets its stamp when it is read, which saves a request."""
    return kind == Kind.IMAGE and is_url(location) and not is_in_bucket(location)


def stamp_of(location: str, kind: Kind, version: str = "") -> int:
    """A checksum of a local file's length and time, or of a remote one's `version`, which a listing may have given.

    Raises `InputError` or `OSError` if the file cannot be reached.
    """
    if kind == Kind.LIVE or is_stamped_by_content(location, kind):
        return NO_STAMP
    if is_url(location):
        return as_stamp((version or version_of(location)).strip('"').encode())
    status = os.stat(location)  # noqa: PTH116
    return as_stamp(f"{status.st_size} {status.st_mtime_ns}".encode())


def is_same_file(then: int, location: str, kind: Kind, now: int, max_bytes: int) -> bool:
    """`then` is the stamp that an interrupted run noted, and `now` what `stamp_of` gave this one."""
    if then == NO_STAMP and is_url(location):
        return True
    return then == (as_stamp(read_file(location, max_bytes)) if is_stamped_by_content(location, kind) else now)
