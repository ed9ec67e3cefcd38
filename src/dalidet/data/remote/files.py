"""Files at http(s), s3 and gs URLs. Every fault is an `InputError` that names the URL, less its secrets."""

import io
from typing import IO

from dalidet.data.addresses import shown
from dalidet.data.remote.bucket import StoredObject, is_in_bucket
from dalidet.data.remote.download import download, download_start, web_version
from dalidet.data.remote.ranges import RangedFile
from dalidet.errors import InputError


def version_of(url: str) -> str:
    """A text that changes when the file does."""
    return StoredObject.at(url).version if is_in_bucket(url) else web_version(url)


def read_file(url: str, max_bytes: int) -> bytes:
    """A larger file is refused without being fetched whole."""
    if is_in_bucket(url):
        stored = StoredObject.at(url)
        if stored.size > max_bytes:
            raise InputError(f"{url} has {stored.size:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")
        return stored.read(0, stored.size)
    if len(data := download_start(url, max_bytes + 1)) > max_bytes:
        raise InputError(f"{shown(url)} has more bytes than the limit (max_file_bytes), which is {max_bytes:,}")
    return data


def read_start(url: str, size: int) -> bytes:
    """The first `size` bytes, or all that there are."""
    if is_in_bucket(url):
        stored = StoredObject.at(url)
        return stored.read(0, min(size, stored.size))
    return download_start(url, size)


def open_file(url: str) -> IO[bytes]:
    """Seekable. An object is read in ranges, and raises `DataChanged` if it is replaced; a web file is copied first."""
    return io.BufferedReader(RangedFile(StoredObject.at(url))) if is_in_bucket(url) else download(url)
