"""A TIFF's directories, each of which describes one picture, and a file of its own for any of them.

Pillow can seek to a later directory, but carries settings over from the earlier ones and passes over a cut in silence.
A picture in a file of its own is read by the same rules as every other TIFF, and travels still compressed.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from PIL.ExifTags import Base as Tag

from dalidet.errors import InputError

_LONG = 4
_CODES = {1: "B", 2: "B", 3: "H", 4: "I", 5: "II", 6: "b", 7: "B", 8: "h", 9: "i", 10: "ii", 11: "f", 12: "d", 16: "Q"}
_MAX_FIELDS = 4096  # as in libtiff
_LENGTHS = {Tag.StripOffsets: Tag.StripByteCounts, Tag.TileOffsets: Tag.TileByteCounts}
_OLD_JPEG = 6
_OLD_JPEG_TABLES = {Tag.JpegQTables: 64, Tag.JpegDCTables: 16 + 256, Tag.JpegACTables: 16 + 256}  # bytes, at most
# What decoding needs: TIFF's own fields, up to the last about JPEG and YCbCr, and that for volumes, which are refused.
_KEPT = frozenset({*range(Tag.ImageWidth, Tag.ReferenceBlackWhite + 1), 32997})
_POINTERS = frozenset({Tag.FreeOffsets, Tag.SubIFDs, 400, Tag.JpegIFOffset, *_OLD_JPEG_TABLES})
_MAX_OFFSET = 2**32 - 1


class Damaged(InputError):
    def __init__(self, message: str = "the TIFF is cut short or damaged") -> None:
        super().__init__(message)


class Field(NamedTuple):
    kind: int
    length: int  # in values
    inline: bytes  # the values if they fit, and else their offset


class TiffFile:
    """Every method raises `Damaged` where the file does not hold what it points to."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        self.header = self.read(0, 16)
        self.order = "<" if self.header.startswith(b"II") else ">"
        is_big = b"+" in self.header[2:4]
        self._count, self._word = (self.order + code for code in ("QQ" if is_big else "HI"))
        (self._first,) = struct.unpack_from(self._word, self.header, 8 if is_big else 4)

    def directories(self) -> Iterator["Directory"]:
        offset, seen = self._first, set()
        while offset and offset not in seen:
            seen.add(offset)
            directory = self.directory_at(offset)
            yield directory
            offset = directory.next_offset

    def directory_at(self, offset: int) -> "Directory":
        count_bytes, word_bytes = struct.calcsize(self._count), struct.calcsize(self._word)
        (count,) = struct.unpack(self._count, self.read(offset, count_bytes))
        if not 0 < count <= _MAX_FIELDS:
            raise Damaged
        layout = struct.Struct(f"{self.order}HH{self._word[1]}{word_bytes}s")
        table = self.read(offset + count_bytes, count * layout.size + word_bytes)
        fields = {tag: Field(*rest) for tag, *rest in layout.iter_unpack(table[:-word_bytes]) if rest[0] in _CODES}
        if Tag.ImageWidth not in fields or Tag.ImageLength not in fields:
            raise Damaged
        return Directory(self, offset, fields, *struct.unpack(self._word, table[-word_bytes:]))

    def bytes_of(self, field: Field) -> bytes:
        size = field.length * struct.calcsize(self.order + _CODES[field.kind])
        if size <= len(field.inline):
            return field.inline[:size]
        return self.read(struct.unpack(self._word, field.inline)[0], size)

    def read(self, offset: int, size: int) -> bytes:
        if size < 0 or offset + size > self.size:
            raise Damaged
        self._file.seek(offset)
        if len(data := self._file.read(size)) < size:
            raise Damaged
        return data


@dataclass(frozen=True)
class Directory:
    file: TiffFile
    offset: int
    fields: dict[int, Field]
    next_offset: int

    def number(self, tag: int, default: float = 0) -> float:
        """The value of a field that has one."""
        field = self.fields.get(tag)
        if field is None or field.length != 1:
            return default
        values = struct.unpack(self.file.order + _CODES[field.kind], self.file.bytes_of(field))
        if len(values) == 2:
            return float(values[0] / values[1]) if values[1] else default
        return float(values[0])

    def as_file(self, max_bytes: int) -> bytes:
        """A TIFF of this picture alone. Raises `InputError` if that has more than `max_bytes`."""
        order, body, limit = self.file.order, bytearray(8), min(max_bytes, _MAX_OFFSET)

        def append(data: bytes) -> int:
            offset = len(body)
            if offset + len(data) > limit:
                raise InputError(f"the page has more bytes than the limit (max_file_bytes), which is {limit:,}")
            body.extend(data + bytes(len(data) % 2))
            return offset

        def longs(values: list[int]) -> tuple[int, int, bytes]:
            return _LONG, len(values), struct.pack(f"{order}{len(values)}I", *values)

        kept = {tag: field for tag, field in self.fields.items() if tag in _KEPT and tag not in _POINTERS}
        fields = {tag: (field.kind, field.length, self.file.bytes_of(field)) for tag, field in kept.items()}
        for tag, spans in self._spans():
            fields[tag] = longs([offset and append(self.file.read(offset, size)) for offset, size in spans])
            if tag in _LENGTHS:
                fields[_LENGTHS[Tag(tag)]] = longs([min(size, _MAX_OFFSET) for _, size in spans])
        table = bytearray(struct.pack(f"{order}H", len(fields)))
        for tag, (kind, length, data) in sorted(fields.items()):
            inline = data if len(data) <= 4 else struct.pack(f"{order}I", append(data))
            table += struct.pack(f"{order}HHI4s", tag, kind, length, inline)
        body[:8] = self.file.header[:2] + struct.pack(f"{order}HI", 42, append(bytes(table) + bytes(4)))
        return bytes(body)

    def _spans(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each field that points to pixels or to tables for them, with the offset and size of each part."""
        for tag in self.fields.keys() & _LENGTHS.keys():
            offsets, sizes = self._whole_numbers(tag), self._whole_numbers(_LENGTHS[Tag(tag)])
            if len(offsets) != len(sizes):
                raise Damaged
            yield tag, list(zip(offsets, sizes, strict=True))
        if self.number(Tag.Compression) == _OLD_JPEG:
            most = {**_OLD_JPEG_TABLES, Tag.JpegIFOffset: int(self.number(Tag.JpegIFByteCount)) or 64 << 10}
            for tag in self.fields.keys() & most.keys():
                yield tag, [(at, min(most[Tag(tag)], self.file.size - at)) for at in self._whole_numbers(tag)]

    def _whole_numbers(self, tag: int) -> tuple[int, ...]:
        field = self.fields.get(tag)
        if field is None or _CODES[field.kind] not in ("H", "I", "Q"):
            raise Damaged
        return struct.unpack(f"{self.file.order}{field.length}{_CODES[field.kind]}", self.file.bytes_of(field))
