"""Whether a video file is whole, by its own structure. FFmpeg ends quietly at most cuts, and skips some damage."""

import os
from typing import IO, NamedTuple

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_BOXES = (*_FIRST_BOXES, b"moof", b"mfra", b"sidx", b"styp", b"meta", b"uuid")
_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER, _BLOCK = 0x18538067, 0x1F43B675, 0xA3
_NO_TRACK = (b"\0", b"\x80")  # as a block's first byte
_IN_SEGMENT = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, _CLUSTER}
_IN_CLUSTER = {0xE7, 0x5854, 0xA7, 0xAB, _BLOCK, 0xA0, 0xAF}
_ELEMENTS = {int.from_bytes(_EBML), _SEGMENT, 0xEC, 0xBF, *_IN_SEGMENT, *_IN_CLUSTER}  # with padding and checksums


class _Element(NamedTuple):
    kind: int
    start: int  # of its content
    length: int | None  # a recorder that is still running does not know it


class MatroskaWalk:
    """Follows FFmpeg, which would go on after a damaged cluster and so shift the frames' numbers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offset = 0
        self._end = _size(file) if _read_at(file, 0, 4) == _EBML else 0

    def is_sound(self, up_to: int | None = None) -> bool:
        """Up to an offset, or to the end. Always true of another container."""
        while self._offset < min(self._end, self._end if up_to is None else up_to):
            kind, start, length = _element_at(self._file, self._offset)
            if kind not in _ELEMENTS or (kind == _BLOCK and _read_at(self._file, start, 1) in _NO_TRACK):
                return False
            if kind == _SEGMENT and length is not None:
                self._end = min(self._end, start + length)
            self._offset = start + (0 if kind in (_SEGMENT, _CLUSTER) else length or 0)
        return True


def is_cut(file: IO[bytes]) -> bool:
    """Knows MP4, MOV, Matroska, WebM, AVI and MPEG-TS."""
    size, start = _size(file), _read_at(file, 0, 8)
    if start[4:] in _FIRST_BOXES:
        return _boxes_overrun(file, size)
    if start.startswith(_EBML):
        return _elements_overrun(file, size)
    for packet_bytes, mark_at in ((188, 0), (192, 4)):  # MPEG-TS, and its Blu-ray form
        if _read_at(file, mark_at, 3 * packet_bytes)[::packet_bytes] == b"GGG":
            return size % packet_bytes != 0
    return start.startswith(b"RIFF") and 8 + int.from_bytes(start[4:], "little") > size


def _boxes_overrun(file: IO[bytes], size: int) -> bool:
    offset = 0
    while offset < size:
        header = _read_at(file, offset, 16)
        if len(header) < 8:
            return any(header)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8:  # the box runs to the end of the file, wherever that is
            return False
        offset += length
        if offset > size:
            return header[4:8] in _BOXES  # some cameras append data of their own, which is no box
    return False


def _elements_overrun(file: IO[bytes], size: int) -> bool:
    offset = 0
    while offset < size:
        kind, start, length = _element_at(file, offset)
        offset = start + (length or 0)  # one of unknown length is judged by those inside it
        if kind == _SEGMENT and length is not None:
            break
    return offset > size


def _element_at(file: IO[bytes], offset: int) -> _Element:
    header = _read_at(file, offset, 12).ljust(18, b"\x80")
    kind_bytes = 9 - header[0].bit_length()
    length_bytes = 9 - header[kind_bytes].bit_length()
    unknown = (1 << 7 * length_bytes) - 1
    length = int.from_bytes(header[kind_bytes : kind_bytes + length_bytes]) & unknown
    start = offset + kind_bytes + length_bytes
    return _Element(int.from_bytes(header[:kind_bytes]), start, None if length == unknown else length)


def _size(file: IO[bytes]) -> int:
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    """Leaves the position, which is FFmpeg's, as it was."""
    position = file.tell()
    file.seek(offset)
    data = file.read(size)
    file.seek(position)
    return data
