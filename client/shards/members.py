"""Lists the files in a tar, and proves that it is whole."""

import os
import posixpath
import tarfile
from typing import IO, NamedTuple

from dalidet.errors import InputError

_BLOCK = tarfile.BLOCKSIZE


class Member(NamedTuple):
    name: str
    offset: int
    size: int


def list_members(file: IO[bytes], shard: str) -> list[Member]:
    """`tarfile` ends quietly at a cut or damaged header, so this checks what follows the last member."""
    members: list[Member] = []
    links = []
    end = 0
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as tar:
            for info in tar:
                end, name = tar.offset, _clean(info.name)
                if info.issparse():
                    raise InputError(f"{shard}: {name} is a sparse file; write the shard without --sparse")
                if info.isfile():
                    members.append(Member(name, info.offset_data, info.size))
                elif info.islnk() or info.issym():
                    folder = posixpath.dirname(name) if info.issym() else ""
                    links.append((name, _clean(posixpath.join(folder, info.linkname))))
    except tarfile.TarError as error:
        if not end:
            raise InputError(f"{shard} is not a tar file, or is cut short ({error})") from None
    _check_end(file, end, shard, members[-1].name if members else "its start")
    by_name = {member.name: member for member in members}
    # A link to a file outside the shard has no content, and is refused later as an empty file.
    return members + [by_name.get(target, Member("", 0, 0))._replace(name=name) for name, target in links]


def _clean(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _check_end(file: IO[bytes], end: int, shard: str, last: str) -> None:
    length = os.fstat(file.fileno()).st_size
    if length < end + _BLOCK:
        raise InputError(f"{shard} is cut short at {last}; copy it again, or close the writer that makes it")
    for offset in range(end, length, 1 << 20):
        if os.pread(file.fileno(), 1 << 20, offset).strip(b"\0"):
            raise InputError(f"{shard} is damaged after {last}, or is several tar files joined into one")
