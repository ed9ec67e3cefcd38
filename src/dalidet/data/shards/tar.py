"""Lists the files in a USTAR, GNU or PAX tar, and proves that it is whole.

`tarfile` ends quietly at a cut or damaged header, and needs longer for a sample's headers than a GPU needs to
detect its objects.
"""

import contextlib
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dalidet.data.shards.compression import has_tar_magic, opener_for
from dalidet.errors import InputError

BLOCK = 512
_END = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_FILES, _HARD_LINK, _SOFT_LINK, _SPARSE = (b"0", b"\0", b"7"), b"1", b"2", b"S"
_PAX, _GNU_NAMES = (b"x", b"X"), {b"L": b"path", b"K": b"linkpath"}

Read = Callable[[int, int], bytes]  # of a size at an offset, as `os.pread`


class Member(NamedTuple):
    name: str
    offset: int
    size: int


class _JoinedTars(Exception):
    """Another tar follows the end of this one."""


def first_member(read: Read, offset: int) -> Member | None:
    """The entry whose header lies at `offset`, if one does."""
    with contextlib.suppress(EOFError, ValueError, StopIteration):
        return next(_walk(read, offset, offset))[1]
    return None


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def list_members(read: Read, tar_bytes: int, shard: str) -> list[Member]:
    members: list[Member] = []
    links = []
    try:
        for kind, member, target in _walk(read, 0, tar_bytes):
            if kind == _SPARSE:
                raise InputError(f"{shard}: {member.name} is a sparse file; write the shard without --sparse")
            if kind in _FILES:
                members.append(member)
            elif kind in (_HARD_LINK, _SOFT_LINK):
                folder = posixpath.dirname(member.name) if kind == _SOFT_LINK else ""
                links.append((member.name, posixpath.normpath(posixpath.join(folder, _text(target)))))
    except _JoinedTars:
        advice = "give each as its own file, or join them with tar --concatenate"
        raise InputError(f"{shard} is several tars joined, of which most readers see one; {advice}") from None
    except (EOFError, ValueError) as error:
        if not members:
            raise InputError(f"{shard} {_fault_at_start(read(BLOCK, 0), shard)}") from None
        if isinstance(error, ValueError):
            raise InputError(f"{shard} is damaged after {members[-1].name}") from None
        advice = "copy it again, or close the writer that makes it"
        raise InputError(f"{shard} is cut short at {members[-1].name}; {advice}") from None
    by_name = {member.name: member for member in members} if links else {}
    # A link to a file outside the shard has no content, and is refused later as an empty file.
    return members + [by_name.get(target, Member("", 0, 0))._replace(name=name) for name, target in links]


def _fault_at_start(start: bytes, shard: str) -> str:
    if not start:
        return "is empty, or cut short at its start"
    if has_tar_magic(start) or (len(start) < BLOCK and re.fullmatch(rb"[^\0]+\0+", start[:100])):
        return "is cut short or damaged at its start"
    if opener_for(start, shard):
        return "is compressed twice; decompress it once"
    return f"is not a tar file: it starts with {start[:12]!r}; dalidet pack makes shards of a data set"


def _walk(read: Read, offset: int, end: int) -> Iterator[tuple[bytes, Member, bytes]]:
    """Each entry's kind, place and link target. Raises `EOFError` at a cut, and `ValueError` at damage."""
    extended: dict[bytes, bytes] = {}
    while True:
        header = read(BLOCK, offset)
        if len(header) < BLOCK:
            raise EOFError
        if header == _END:
            return _check_only_zeros_follow(read, offset, end)
        if _number(header[148:156]) != _sum(header) - sum(header[148:156]) + 8 * ord(" "):
            raise ValueError("wrong checksum")
        kind, size, offset = header[156:157], _number(header[124:136]), offset + BLOCK
        if kind in _PAX or kind in _GNU_NAMES:
            content = read(min(size, _MAX_EXTENSION_BYTES), offset)
            if len(content) < size:
                raise EOFError
            extended |= _pax_records(content) if kind in _PAX else {_GNU_NAMES[kind]: content}
        else:
            size = int(extended.get(b"size", size))
            name = extended.get(b"path") or header[:100]
            if b"path" not in extended and header[257:263] == b"ustar\0" and header[345]:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
                kind = _SPARSE
            yield kind, Member(_text(name), offset, size), extended.get(b"linkpath") or header[157:257]
            extended = {}
        if size < 0:
            raise ValueError("negative size")
        offset += padded(size)


def _check_only_zeros_follow(read: Read, offset: int, end: int) -> None:
    for start in range(offset, end, 1 << 20):
        if rest := read(1 << 20, start).lstrip(b"\0"):
            raise _JoinedTars if has_tar_magic(rest) else ValueError("data after the end")


def _sum(header: bytes) -> int:
    """Of its bytes, in C: the low half of Adler-32 is one more than that, and 256 bytes cannot overflow it."""
    return (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)


def _pax_records(content: bytes) -> dict[bytes, bytes]:
    """Each record is `LENGTH key=value` and a newline."""
    records = {}
    while content.strip(b"\0"):
        digits = content.partition(b" ")[0]
        if (length := int(digits)) <= len(digits):
            raise ValueError("record too short")
        key, _, value = content[len(digits) + 1 : length - 1].partition(b"=")
        records[key], content = value, content[length:]
    return records


def _text(name: bytes) -> str:
    text = name.partition(b"\0")[0].decode("utf-8", "backslashreplace")
    return posixpath.normpath(text).lstrip("/") if "/" in text else text
