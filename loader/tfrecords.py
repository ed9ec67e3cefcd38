"""TFRecord files in the layout of TensorFlow's Object Detection API."""

import functools
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from dalidet.data.shards.sample import Sample
from dalidet.data.stamp import Stamp, read_unchanged
from dalidet.errors import InputError
from dalidet.loader.sources import SampleSource, SourceSample
from dalidet.loader.values import as_sample, unreadable

_EDGES = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
_CLASSES = "image/object/class/label"
_KEYS = ["image/source_id", "image/filename"]
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # a length and its checksum; the content's checksum

# The wire format of tf.train.Example, so that TensorFlow is not needed. Its map is a list of entries.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {name: "Bytes" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Floats" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT}}
message_type {name: "Integers" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {
  name: "Feature"
  field {name: "strings" number: 1 type_name: "Bytes"}
  field {name: "floats" number: 2 type_name: "Floats"}
  field {name: "integers" number: 3 type_name: "Integers"}
}
message_type {
  name: "Entry"
  field {name: "name" number: 1 type: TYPE_STRING}
  field {name: "feature" number: 2 type_name: "Feature"}
}
message_type {name: "Features" field {name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""


class _Record(NamedTuple):
    path: str
    offset: int
    size: int
    stamp: Stamp | None


class TFRecords(SampleSource):
    """Uncompressed files, or glob patterns for them, as a loader's source. They need no index."""

    label_format = "xyxy_normalised"

    def __init__(self, files: str | Path | Iterable[str | Path]) -> None:
        self._records: list[_Record] = []
        for pattern in map(str, [files] if isinstance(files, str | Path) else files):
            paths = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern))  # noqa: PTH207
            if not paths or not all(Path(path).is_file() for path in paths):
                raise InputError(f"there is no TFRecord file at {pattern}")
            self._records += [record for path in paths for record in _list_records(str(Path(path).resolve()))]
        if not self._records or len(set(self._records)) < len(self._records):
            raise InputError("the TFRecord files hold no records, or one of them is given twice")
        self.length = len(self._records)

    def read(self, items: Sequence[int]) -> list[SourceSample]:
        return [SourceSample(index, _sample(self._records[index], index), self._records[index].path) for index in items]


def _list_records(path: str) -> Iterator[_Record]:
    with Path(path).open("rb") as file:
        offset, end = 0, os.fstat(file.fileno()).st_size
        stamp = Stamp.of(file.fileno())
        while offset < end:
            header = os.pread(file.fileno(), _HEADER_BYTES, offset)
            size = int.from_bytes(header[:8], "little")
            if len(header) == _HEADER_BYTES and _checksum(header[:8]) != header[8:]:
                others = "" if offset else ", or is compressed, or is no TFRecord file"
                raise InputError(f"{path} is damaged at byte {offset:,} (a record's length fails its checksum){others}")
            if offset + _HEADER_BYTES + size + _FOOTER_BYTES > end:
                raise InputError(f"{path} is cut short in the record at byte {offset:,}")
            yield _Record(path, offset + _HEADER_BYTES, size, stamp)
            offset += _HEADER_BYTES + size + _FOOTER_BYTES


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow stores it."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


@functools.cache
def _example_type() -> Any:
    return message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Example"]


def _sample(record: _Record, index: int) -> Sample:
    stored = read_unchanged(record.path, record.stamp, record.path, record.offset, record.size + _FOOTER_BYTES)
    data = stored[: record.size]
    if _checksum(data) != stored[record.size :]:
        return unreadable(str(index), "the record is damaged: its content fails its checksum")
    try:
        entries = _example_type().FromString(data).features.entries
    except DecodeError:
        return unreadable(str(index), "the record is no detection tf.Example")
    strings = {one.name: one.feature.strings.value[0] for one in entries if one.feature.strings.value}
    numbers = {one.name: [*one.feature.floats.value, *one.feature.integers.value] for one in entries}
    key = next((strings[name].decode(errors="replace") for name in _KEYS if name in strings), str(index))
    if "image/encoded" not in strings:
        return unreadable(key, "the record has no image/encoded")
    if wrong := [name for name in (*_EDGES, _CLASSES) if name in strings]:
        return unreadable(key, f"the record's {wrong[0]} holds text, not numbers")
    columns = {name: numbers.get(name, []) for name in (*_EDGES, _CLASSES)}  # some writers leave out an empty list
    if len(set(map(len, columns.values()))) > 1:
        counts = ", ".join(f"{len(column)} of {name}" for name, column in columns.items())
        return unreadable(key, f"the record's lists differ in length: {counts}")
    return as_sample((key, strings["image/encoded"], np.column_stack(list(columns.values()))), key)
