"""How a shard is compressed, by its first bytes."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from typing import IO, Any

from dalidet.errors import InputError

START_BYTES = 512

Decompressor = Callable[[IO[bytes]], Any]

_READ: dict[bytes, Decompressor] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0|\x5d\0\0": lzma.open,
}
_DECOMPRESS = "decompress it, or compress the tar with gzip, bzip2 or xz"
_EXTRACT = "extract it, then put its files in a tar or run dalidet pack"
_NOT_READ = {
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ("compressed with zstd", _DECOMPRESS),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": ("compressed with lz4", _DECOMPRESS),
    rb"LZIP\x01": ("compressed with lzip", _DECOMPRESS),
    rb"\x89LZO\0": ("compressed with lzop", _DECOMPRESS),
    rb"\x1f\x9d": ("compressed with compress (.Z)", _DECOMPRESS),
    rb"\xff\x06\0\0sNaPpY": ("compressed with snappy", _DECOMPRESS),
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": ("a zip archive", _EXTRACT),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _EXTRACT),
    rb"Rar!\x1a\x07": ("a rar archive", _EXTRACT),
    rb"PAR1\x15": ("a Parquet file", "dalidet pack makes shards of it"),
}


def opener_for(start: bytes, shard: str) -> Decompressor | None:
    """What decompresses a file that begins with `start`, if anything must. Refuses a known kind that is not read."""
    if has_tar_magic(start):  # a tar begins with a member's name, which may be any text
        return None
    for magic, (kind, advice) in _NOT_READ.items():
        if re.match(magic, start):
            raise InputError(f"{shard} is {kind}, which is not read as a shard; {advice}")
    if shard.lower().endswith(".tar.br") and not start.startswith(b"\x1f\x8b"):  # the one kind without a signature
        raise InputError(f"{shard} is compressed with brotli, which is not read as a shard; {_DECOMPRESS}")
    return next((opener for magic, opener in _READ.items() if re.match(magic, start)), None)


def has_tar_magic(start: bytes) -> bool:
    return start.startswith(b"ustar", 257)
