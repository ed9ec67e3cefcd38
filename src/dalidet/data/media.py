"""What a file is to `predict`. A well-known ending is believed; any other file is opened, and its content decides."""

import importlib.util
import io
import os
import re
from collections.abc import Callable
from enum import IntEnum
from typing import IO

from dalidet.admit import Refusal
from dalidet.admit.formats.kinds import kind_of, unread_kind
from dalidet.data.addresses import shown
from dalidet.data.documents import is_document
from dalidet.data.documents.tiff import is_tiff
from dalidet.data.remote.bucket import is_in_bucket
from dalidet.data.remote.cameras import is_endless
from dalidet.data.remote.files import open_file, read_start
from dalidet.data.shards.keys import extension, is_image
from dalidet.data.store import is_url
from dalidet.data.video import holds_video, is_live, is_video
from dalidet.data.video.animation import ANIMATED_ENDINGS, ANIMATION_START_BYTES, is_animated, is_mjpeg, may_be_animated

NO_MEDIA = "no image, video or shard"

_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz|txz|tbz2?|tzst)$", re.IGNORECASE)
# These often lie beside every image, and opening each would be slow in a bucket.
_SIDECARS = frozenset({"txt", "json", "jsonl", "xml", "xmp", "csv", "yaml", "yml", "md", "npy", "idx"})
# These look like TIFF files, whose first picture is a thumbnail.
_RAW_PHOTOS = frozenset({"3fr", "arw", "cr2", "dcr", "erf", "iiq", "kdc", "mos", "nef", "nrw", "pef", "sr2", "srw"})
_START_BYTES = 512
_MJPEG_START_BYTES = 8 << 20  # in which its second frame begins
_WEB_START_BYTES = (256 << 10, 4 << 20)  # the second holds a large video's first frame


class Kind(IntEnum):
    IMAGE = 0
    SHARD = 1
    VIDEO = 2
    LIVE = 3
    DOCUMENT = 4


_BY_ENDING: tuple[tuple[Kind, Callable[[str], object]], ...] = (
    (Kind.IMAGE, lambda name: "." in name and is_image(name)),
    (Kind.SHARD, _SHARD.search),
    (Kind.VIDEO, is_video),
    (Kind.DOCUMENT, lambda name: name.lower().endswith(".pdf")),
)


def identify(location: str, *, is_named: bool = False, is_alone: bool = False) -> Kind | str:
    """Its kind or, for a file that is passed over, what it is. One that the user named is opened whatever its ending.

    A web address may be a camera. With an image's ending, it is asked only if it is the only source.
    Raises `InputError` or `OSError` if it must be opened and cannot be.
    """
    name, is_on_web = shown(location), is_url(location) and not is_in_bucket(location)
    may_be_camera = is_on_web and not _SHARD.search(name) and (is_alone or not is_image(name))
    if is_live(location) or (may_be_camera and is_endless(location)):
        return Kind.LIVE
    if name.lower().endswith((".tif", ".tiff")):
        return Kind.DOCUMENT if _may_have_pages(location) else Kind.IMAGE
    if name.lower().endswith(ANIMATED_ENDINGS) and _is_animation(location):
        return Kind.VIDEO
    for kind, has_ending in _BY_ENDING:
        if has_ending(name):
            return kind
    if extension(name) in _RAW_PHOTOS:
        return "a camera's raw image"
    if extension(name) in _SIDECARS and not is_named:
        return NO_MEDIA
    if is_on_web:
        return _on_the_web(location)
    if not is_url(location) and not os.path.isfile(location):  # noqa: PTH113 - a pipe would never end
        return NO_MEDIA if os.path.exists(location) else "a link that leads nowhere"  # noqa: PTH110
    with open_file(location) if is_url(location) else open(location, "rb") as file:  # noqa: PTH123
        return _by_content(file, is_whole=True)


def _on_the_web(url: str) -> Kind | str:
    for size in _WEB_START_BYTES:
        start = read_start(url, size)
        kind = _by_content(io.BytesIO(start), is_whole=False)
        if kind != NO_MEDIA or len(start) < size:
            break
    return kind


def _may_have_pages(tiff: str) -> bool:
    """One on a web server is not fetched to find out."""
    if is_in_bucket(tiff) or os.path.isfile(tiff):  # noqa: PTH113
        with open_file(tiff) if is_url(tiff) else open(tiff, "rb") as file:  # noqa: PTH123
            return is_document(file)
    return is_url(tiff)


def _is_animation(location: str) -> bool:
    if is_url(location) and not is_in_bucket(location):
        if not may_be_animated(read_start(location, ANIMATION_START_BYTES)):
            return False
    elif not is_url(location) and not os.path.isfile(location):  # noqa: PTH113
        return False
    with open_file(location) if is_url(location) else open(location, "rb") as file:  # noqa: PTH123
        return is_animated(file)


def _by_content(file: IO[bytes], *, is_whole: bool) -> Kind | str:
    start = file.read(_START_BYTES)
    if is_document(file) or (is_tiff(start) and not is_whole):
        return Kind.DOCUMENT
    if start.isascii() and b"\0" not in start and not start.startswith(b"YUV4MPEG"):
        return NO_MEDIA  # text, which may well begin with BM or P1
    try:
        kind_of(start)
    except Refusal:
        return unread_kind(start) or _video_or_not(file, is_cut_mp4=not is_whole and start.startswith(b"ftyp", 4))
    file.seek(0)
    return Kind.VIDEO if is_mjpeg(file.read(_MJPEG_START_BYTES)) or is_animated(file) else Kind.IMAGE


def _video_or_not(file: IO[bytes], *, is_cut_mp4: bool) -> Kind | str:
    """FFmpeg cannot open the start of an MP4 whose index comes last."""
    if not importlib.util.find_spec("av"):
        return "no image or shard; videos need the [video] extra"
    return Kind.VIDEO if is_cut_mp4 or holds_video(file) else NO_MEDIA
