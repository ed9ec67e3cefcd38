"""From a shard, wherever it lies and however it is stored, to a plain tar file that can be read in any order."""

import contextlib
import io
import lzma
import zlib
from pathlib import Path
from typing import IO

from dalidet.data.addresses import shown
from dalidet.data.remote.bucket import StoredObject, is_in_bucket
from dalidet.data.remote.download import download, spool
from dalidet.data.remote.ranges import RangedFile
from dalidet.data.remote.tar import RemoteTar
from dalidet.data.shards.compression import START_BYTES, Decompressor, opener_for
from dalidet.data.store import is_url
from dalidet.errors import InputError

PlainTar = IO[bytes] | RemoteTar


def is_plain_tar(shard: str) -> bool:
    """Whether its members can be read where they lie, by any process of this machine."""
    if is_url(shard):
        return False
    with Path(shard).open("rb") as file:
        return not _opener(file, shard)


def check_compression(shard: str) -> None:
    """Raises `InputError` for a local file of a kind that is not read. Other faults show when it is opened."""
    with contextlib.suppress(OSError):
        if not is_url(shard) and Path(shard).is_file():
            is_plain_tar(shard)


def open_plain_tar(shard: str, stored: StoredObject | None = None) -> PlainTar:
    """A shard that is compressed or on a web server is first copied to a temporary file that has no name.

    `stored` is the version to read of a shard in a bucket; by default its current one.
    """
    try:
        if not is_in_bucket(shard):
            return _decompressed(download(shard) if is_url(shard) else Path(shard).open("rb"), shard)
        tar = RemoteTar(stored or StoredObject.at(shard))
        if not opener_for(tar.ranges.read(START_BYTES, 0), shard):
            return tar
        return _decompressed(io.BufferedReader(RangedFile(tar.stored)), shard)
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{shown(shard)} is cut short or damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {shown(shard)}: {error.strerror or error}") from None


def _opener(file: IO[bytes], shard: str) -> Decompressor | None:
    start = file.read(START_BYTES)
    file.seek(0)
    return opener_for(start, shown(shard))


def _decompressed(file: IO[bytes], shard: str) -> IO[bytes]:
    """Closes `file` unless it returns it."""
    with contextlib.ExitStack() as stack:
        if not (opener := _opener(stack.enter_context(file), shard)):
            stack.pop_all()
            return file
        try:
            return spool(opener(file))
        except OSError as error:
            if error.errno:  # the system's, such as a full disk; those of gzip and bz2 have no number
                raise
            raise EOFError(error) from None
