"""Each image, page and frame in a catalogue's files."""

import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import xxhash

from dalidet.client.frames import as_file
from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.stamps import NO_STAMP, stamp_of
from dalidet.client.runs.records import Place
from dalidet.data.documents import Document, is_picture
from dalidet.data.media import Kind
from dalidet.data.remote.bucket import is_in_bucket
from dalidet.data.remote.download import spool
from dalidet.data.remote.files import open_file, read_file, read_start
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.store import is_url
from dalidet.data.video import Frame, frames, stream_name
from dalidet.data.video.pieces import Piece, Wanted
from dalidet.errors import InputError

WHOLE_FILE, NOT_DRAWN, NOT_LABELLED = -1, -2, -3  # the positions of failures that are no one item's

_POSITIONS_PER_STREAM = 1 << 40
_VIDEO_START_BYTES = 4 << 20  # from which its checksum is made, so that no video is read twice

Video = Callable[[str, int, int], Iterable[Frame | Piece]]  # takes what `frames` takes
Opener = Callable[[IO[bytes]], Document]  # `open_document`, for one model and dpi


class InDocument(NamedTuple):
    page: int
    dpi: float | None
    checksum: str  # of the whole file


class Item(NamedTuple):
    """An image, a page or a frame that has not been read yet."""

    entry: Entry
    position: int
    source: str  # as its line gives it
    stem: str  # for the files that are made of it
    read: Callable[[int], bytes]  # an image file of at most so many bytes; it raises `InputError`
    frame: int | None = None
    time_s: float | None = None
    is_remote: bool = False
    in_piece: tuple[Piece, Wanted] | None = None  # of a frame that is not read, since the server decodes it
    video_checksum: str | None = None
    in_document: InDocument | None = None

    @property
    def place(self) -> Place:
        return self.entry.index, self.position

    def checksum_of(self, file: bytes) -> str | None:
        """For its line, given what `read` returned."""
        if self.in_document:
            return self.in_document.checksum
        return xxhash.xxh3_64_hexdigest(file) if self.frame is None else self.video_checksum


def items_of(
    entry: Entry, document: Opener, *, every: int = 1, portable: bool = False, video: Video = frames
) -> Iterator[Item]:
    """Those from `entry.start` on. A file that breaks off ends with an item that cannot be read.

    Each must be read before the next is taken, unless they are `portable`; see `Shard.portable`.
    """
    try:
        if entry.kind == Kind.VIDEO:
            yield from _video_items(entry, video(entry.location, every, entry.start))
        elif entry.kind == Kind.SHARD:
            yield from (item for item in _shard_items(entry, portable) if item.position >= entry.start)
        elif entry.kind == Kind.DOCUMENT:
            yield from (item for item in _document_items(entry, document) if item.position >= entry.start)
        elif not entry.start:
            remote = is_url(entry.location)
            read = functools.partial(read_file if remote else _read_local, entry.location)
            yield Item(entry, 0, entry.name, entry.stem, read, is_remote=remote)
    except (InputError, OSError) as error:
        yield broken(entry, error)


def _frame_items(entry: Entry, video: Iterable[Frame | Piece]) -> Iterator[Item]:
    def item(stream: int, number: int, time_s: float, read: Callable[[int], bytes]) -> Item:
        source, stem = stream_name(entry.name, stream), f"{stream_stem(entry, stream)}@{number:06d}"
        return Item(entry, frame_position(stream, number), source, stem, read, number, time_s)

    for one in video:
        if isinstance(one, Piece):
            unread = functools.partial(_refuse, "it is not decoded")
            yield from (
                item(one.stream, frame.number, frame.time_s, unread)._replace(in_piece=(one, frame))
                for frame in one.wanted
            )
        else:
            yield item(one.stream, one.number, one.time_s, functools.partial(_read_frame, one))


def frame_position(stream: int, number: int) -> int:
    return stream * _POSITIONS_PER_STREAM + number


def stream_of(position: int) -> int:
    return position // _POSITIONS_PER_STREAM


def stream_stem(entry: Entry, stream: int) -> str:
    return f"{entry.stem}@stream{stream + 1}" if stream else entry.stem


def check_unchanged(entry: Entry) -> None:
    """Raises `InputError` unless the file is as it was when it was listed."""
    if entry.stamp == NO_STAMP or (entry.kind == Kind.IMAGE and is_url(entry.location)):
        return  # a remote image is compared by its checksum
    try:
        if stamp_of(entry.location, entry.kind) != entry.stamp:
            raise InputError("it has changed since it was sent")
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None


def broken(entry: Entry, error: Exception) -> Item:
    return Item(entry, WHOLE_FILE, entry.name, entry.stem, functools.partial(_refuse, str(error)))


def _video_items(entry: Entry, video: Iterable[Frame | Piece]) -> Iterator[Item]:
    checksum = None
    for item in _frame_items(entry, video):
        checksum = checksum or xxhash.xxh3_64_hexdigest(_start_of_video(entry.location))
        yield item._replace(video_checksum=checksum)


def _start_of_video(location: str) -> bytes:
    if is_url(location):
        return read_start(location, _VIDEO_START_BYTES)
    with open(location, "rb") as file:  # noqa: PTH123
        return file.read(_VIDEO_START_BYTES)


def _document_items(entry: Entry, opener: Opener) -> Iterator[Item]:
    with _open_whole(entry.location) as file:
        if is_picture(file):
            yield Item(entry, 0, entry.name, entry.stem, functools.partial(_read_open, file))
            return
        file.seek(0)
        checksum = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        with opener(file) as document:
            for page in range(1, len(document) + 1):
                stem, read = entry.stem + document.suffix_of(page), functools.partial(_read_page, document, page)
                where = InDocument(page, document.dpi_of(page), checksum)
                yield Item(entry, page - 1, entry.name, stem, read, in_document=where)


def _open_whole(location: str) -> IO[bytes]:
    """A remote file is copied to disk, since a document is read out of order."""
    if is_url(location):
        return spool(open_file(location)) if is_in_bucket(location) else open_file(location)
    try:
        _check_regular(os.stat(location))  # noqa: PTH116
        return open(location, "rb")  # noqa: PTH123
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None


def _shard_items(entry: Entry, portable: bool) -> Iterator[Item]:
    """Every image but the masks, since without labels nothing says which of a sample's is the one to detect on."""
    with ShardSet([entry.location], keep_copies=False) as shard_set, shard_set.open(entry.location) as shard:
        samples = map(shard.portable if portable else shard.__getitem__, range(len(shard)))
        images = ((sample, name) for sample in samples for name in sample.members if _is_picture(name))
        position = -1
        for position, (sample, name) in enumerate(images):
            read = (
                functools.partial(_refuse, sample.problem) if sample.problem else functools.partial(sample.read, name)
            )
            source = f"{entry.name}#{sample.key}.{name}"
            yield Item(entry, position, source, f"{entry.stem}@{position:06d}", read)
    if position < 0:
        raise InputError("the shard holds no images")


def _is_picture(member: str) -> bool:
    return is_image(member) and member.lower() != f"mask.{extension(member)}"


def _read_local(path: str, max_bytes: int) -> bytes:
    try:
        status = os.stat(path)  # noqa: PTH116
        _check_regular(status)
        _check_length(status.st_size, max_bytes)
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None


def _check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise InputError("the folder cannot be listed")
    if not stat.S_ISREG(status.st_mode):  # a pipe would never end
        raise InputError("it is not a regular file")


def _check_length(length: int, max_bytes: int) -> None:
    if length > max_bytes:
        raise InputError(f"the file has {length:,} bytes and the limit (max_file_bytes) is {max_bytes:,}")


def _read_open(file: IO[bytes], max_bytes: int) -> bytes:
    _check_length(file.seek(0, os.SEEK_END), max_bytes)
    file.seek(0)
    return file.read()


def _read_page(document: Document, page: int, _max_bytes: int) -> bytes:
    return document.file_of(page)


def _read_frame(frame: Frame, max_bytes: int) -> bytes:
    return as_file(frame.rgb, max_bytes=max_bytes)


def _refuse(cause: str, _max_bytes: int) -> bytes:
    raise InputError(cause)
