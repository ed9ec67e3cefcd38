"""Whether a video file is as long as its own structure says. FFmpeg ends quietly at most cuts."""

import os
from typing import IO

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_BOXES = (*_FIRST_BOXES, b"moof", b"mfra", b"sidx", b"styp", b"meta", b"uuid")
_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"


def is_cut(file: IO[bytes]) -> bool:
    """Knows MP4, MOV, Matroska, WebM and AVI. Leaves the file's position as it was."""
    position = file.tell()
    try:
        size, start = file.seek(0, os.SEEK_END), _read_at(file, 0, 8)
        if start[4:] in _FIRST_BOXES:
            return _boxes_overrun(file, size)
        if start.startswith(_EBML):
            return _elements_overrun(file, size)
        return start.startswith(b"RIFF") and 8 + int.from_bytes(start[4:], "little") > size
    finally:
        file.seek(position)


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
    """An element of unknown length, as a recorder writes while it runs, is judged by those inside it."""
    offset = 0
    while offset < size:
        header = _read_at(file, offset, 12).ljust(18, b"\x80")
        id_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[id_bytes].bit_length()
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        offset += id_bytes + length_bytes + (0 if length == unknown else length)
        if header.startswith(_SEGMENT) and length != unknown:
            break
    return offset > size


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
