"""What only a container's own bytes tell. FFmpeg ends quietly at most cuts, and skips some damage without a sign."""

import os
from typing import IO, TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from av.container import InputContainer

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_BOXES = (*_FIRST_BOXES, b"moof", b"mfra", b"sidx", b"styp", b"meta", b"uuid")
_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER, _BLOCK = 0x18538067, 0x1F43B675, 0xA3
_NO_TRACK = (b"\0", b"\x80")  # as a block's first byte
_IN_SEGMENT = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, _CLUSTER}
_IN_CLUSTER = {0xE7, 0x5854, 0xA7, 0xAB, _BLOCK, 0xA0, 0xAF}
_ELEMENTS = {int.from_bytes(_EBML), _SEGMENT, 0xEC, 0xBF, *_IN_SEGMENT, *_IN_CLUSTER}  # with padding and checksums
_SEARCH_BYTES = 1 << 20
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_NUT_INDEX = bytes.fromhex("4e58dd672f23e64e")
_PACK = 0xBA
_MAX_OGG_PAGE = 1 << 16
_DV_FRAME_BYTES = (120_000, 144_000)  # at 30 and at 25 a second
_SYNC, _TS_BYTES = b"G", 188  # a transport stream's packet begins with the first
_TS_STRIDES = (188, 192, 204)  # plain, with Blu-ray's times, and with DVB's parity


class TsHeader(NamedTuple):
    stream_id: int
    counter: int  # of its stream's packets, from 0 to 15


class _Element(NamedTuple):
    kind: int
    start: int  # of its content
    length: int | None  # a recorder that is still running does not know it


class MatroskaWalk:
    """Follows FFmpeg, which goes on at the next cluster after damage. It finds nothing in another container."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, _size(file)
        self._offset = self._cluster_end = self._segment_end = 0  # an end that is unknown is 0
        self._end = self._size if read_at(file, 0, 4) == _EBML else 0

    @property
    def is_cut(self) -> bool:
        """Known once the walk has ended."""
        return max(self._offset, self._cluster_end, self._segment_end) > self._size

    def skips(self, up_to: int | None = None) -> bool:
        """Walks up to an offset or to the end, and returns whether there was damage on the way."""
        has_skipped = False
        while self._offset < min(self._end, self._end if up_to is None else up_to):
            element = _element_at(self._file, self._offset)
            if element.start > self._size:  # each part of a browser's recording ends with the next block's first byte
                self._offset = self._size
            elif self._is_sound(element):
                self._enter(element)
            else:
                is_declared = self._offset < max(self._cluster_end, self._segment_end)
                has_skipped |= self._find_cluster() or is_declared
        return has_skipped

    def _is_sound(self, element: _Element) -> bool:
        kind, start, length = element
        if self._offset < self._cluster_end < start + (length or 0):
            return False
        return kind in _ELEMENTS and not (kind == _BLOCK and read_at(self._file, start, 1) in _NO_TRACK)

    def _enter(self, element: _Element) -> None:
        kind, start, length = element
        end = 0 if length is None else start + length
        if kind == _SEGMENT:
            self._segment_end = end
            if end and read_at(self._file, end, 4) != _EBML:  # what follows is no second file
                self._end = min(self._end, end)
        elif kind == _CLUSTER:
            self._cluster_end = end
        self._offset = start if kind in (_SEGMENT, _CLUSTER) else end or start

    def _find_cluster(self) -> bool:
        """Moves to the next cluster or to the end. Returns False if there was nothing but zeros up to the end."""
        has_data, self._cluster_end = False, 0
        while self._offset < self._end:
            block = read_at(self._file, self._offset, _SEARCH_BYTES + 4)
            if (place := block.find(_CLUSTER.to_bytes(4), 1)) > 0:
                self._offset += place
                return True
            has_data |= bool(block.strip(b"\0"))
            self._offset = min(self._offset + _SEARCH_BYTES, self._end)
        return has_data


def is_cut(file: IO[bytes], container: "InputContainer", last: range) -> bool:
    """Whether the file is shorter than it says, given its last picture's bytes. Matroska has `MatroskaWalk`."""
    size = _size(file)
    match container.format.name.partition(",")[0]:
        case "mov":
            return boxes_overrun(file)
        case "mpegts":
            return _ends_within_ts_packet(read_at(file, max(0, size - 1024), 1024))
        case "mpeg":
            return _units_overrun(file, last.start, size)
        case "ogg":
            page = read_at(file, max(0, size - _MAX_OGG_PAGE), _MAX_OGG_PAGE).rpartition(b"OggS")[2]
            return len(page) < 23 or len(page) < 23 + page[22] + sum(page[23 : 23 + page[22]])
        case "yuv4mpegpipe":
            return read_at(file, last.stop, 1) == b"F"  # of FRAME
        case "dv":
            return all(size % frame_bytes for frame_bytes in _DV_FRAME_BYTES)
        case "nut":  # it ends with its index, whose last 12 bytes give its length and a checksum
            index_bytes = int.from_bytes(read_at(file, size - 12, 8))
            return index_bytes > size or read_at(file, size - index_bytes, 8) != _NUT_INDEX
        case "avi":
            return _riffs_overrun(file, size)
        case "flv":
            declared = container.metadata.get("filesize", "")
            return declared.isdecimal() and int(declared) > size
        case "asf":
            properties = read_at(file, 0, 1 << 16).partition(_ASF_FILE_PROPERTIES)[2]
            is_broadcast = int.from_bytes(properties[72:73]) & 1
            return not is_broadcast and int.from_bytes(properties[24:32], "little") > size
    return False


def boxes_overrun(file: IO[bytes]) -> bool:
    """Whether it is an MP4 or MOV file whose last box is cut."""
    offset, size = 0, _size(file) if read_at(file, 4, 4) in _FIRST_BOXES else 0
    while offset < size:
        header = read_at(file, offset, 16)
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


def ts_header(file: IO[bytes], offset: int) -> TsHeader:
    """Of the transport stream's packet at `offset`, which in Blu-ray's form begins with four bytes of time."""
    header = read_at(file, offset, 8)
    bits = int.from_bytes(header[:4] if header.startswith(_SYNC) else header[4:])
    return TsHeader(bits >> 8 & 0x1FFF, bits & 0x0F)


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    """Leaves the position, which is FFmpeg's, as it was."""
    position = file.tell()
    file.seek(offset)
    data = file.read(size)
    file.seek(position)
    return data


def _ends_within_ts_packet(tail: bytes) -> bool:
    """Padding is no packet, so the last packets are found by their first bytes and not by the file's length."""
    lengths = [
        length for stride in _TS_STRIDES for length in range(1, stride + 1) if tail[-length::-stride][:4] == _SYNC * 4
    ]
    return bool(lengths) and max(lengths) < _TS_BYTES


def _units_overrun(file: IO[bytes], offset: int, size: int) -> bool:
    """Of MPEG-PS, from one at `offset` on. Each gives its length, except the header of a pack."""
    while (header := read_at(file, offset, 14).ljust(14, b"\0")).startswith(b"\0\0\1") and header[3] >= _PACK:
        pack_bytes = 14 + (header[13] & 7) if header[4] & 0x40 else 12  # in MPEG-2 and in MPEG-1
        offset += pack_bytes if header[3] == _PACK else 6 + int.from_bytes(header[4:6])
    return offset > size


def _riffs_overrun(file: IO[bytes], size: int) -> bool:
    """An AVI file has one for each gigabyte. Written to a pipe, it has no length."""
    offset = 0
    while (header := read_at(file, offset, 8)).startswith(b"RIFF") and header[4:] != b"\xff" * 4:
        offset += 8 + int.from_bytes(header[4:], "little")
        if offset > size:
            return True
    return False


def _element_at(file: IO[bytes], offset: int) -> _Element:
    header = read_at(file, offset, 12).ljust(18, b"\x80")
    kind_bytes = 9 - header[0].bit_length()
    length_bytes = 9 - header[kind_bytes].bit_length()
    if kind_bytes > 4 or length_bytes > 8:
        return _Element(0, offset, 0)
    unknown = (1 << 7 * length_bytes) - 1
    length = int.from_bytes(header[kind_bytes : kind_bytes + length_bytes]) & unknown
    start = offset + kind_bytes + length_bytes
    return _Element(int.from_bytes(header[:kind_bytes]), start, None if length == unknown else length)


def _size(file: IO[bytes]) -> int:
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    return size
