"""Notices a file that is replaced or written to while offsets into it are in use."""

import os
from pathlib import Path
from typing import NamedTuple, Self

from dalidet.errors import DalidetError


class DataChanged(DalidetError):
    """Not an `InputError`, which would be taken for one bad sample and passed over."""

    @classmethod
    def at(cls, name: str) -> Self:
        return cls(f"{name} was changed or removed while it was in use; start again on the data as it is now")


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: int | str | Path) -> Self | None:
        """None if there is no such file."""
        try:
            status = os.stat(file)  # noqa: PTH116
        except FileNotFoundError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def read_unchanged(file: int | str | Path, stamp: Stamp | None, name: str, offset: int, size: int) -> bytes:
    """From an open file or a path. Raises `DataChanged` unless the file still has this `stamp`."""
    if isinstance(file, int):
        data = os.pread(file, size, offset)
        if len(data) < size or Stamp.of(file) != stamp:
            raise DataChanged.at(name)
        return data
    try:
        descriptor = os.open(file, os.O_RDONLY)
    except FileNotFoundError:
        raise DataChanged.at(name) from None
    try:
        return read_unchanged(descriptor, stamp, name, offset, size)
    finally:
        os.close(descriptor)
