"""The slow lane: large files are decoded here, one at a time and at low priority, so that no batch waits for one."""

import contextlib
import ctypes
import fcntl
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

from . import Overload, Refusal, check_length
from .formats.jpeg import admit_plain_jpeg, is_quick_jpeg
from .formats.scan import checks_scans, safe_on_gpu
from .images import AdmittedImage, as_bitmap, decodable, opened
from .samples import image_under
from .shrink import shrunk

QUICK_PIXELS = 2**22  # of a PNG, a progressive JPEG and any other kind that is decoded at about 50 megapixels a second
_QUICK_BYTES = 2**25
_SPARSE_PIXELS_PER_BYTE = 32  # a photo has about 4
_QUICK_PIXELS_IN_PYTHON = 2**16  # of the kinds that Pillow decodes in Python, such as ASCII PPM

_MAX_WAITING, _MAX_WAITING_BYTES = 16, 2**28
_NICENESS = 10
_BLOCK_BYTES = 2**26  # malloc maps a block this large apart, and so returns it to the system when it is freed


class SlowLane:
    def __init__(self, rules: Mapping[str, Any]) -> None:
        self._rules = rules
        self._thread = ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,))  # on Linux, of that thread
        self._waiting: list[int] = []
        self._turn = threading.Lock()
        Image.core.set_block_size(_BLOCK_BYTES)  # type: ignore[attr-defined]

    def quick_jpeg(self, file: bytes | memoryview) -> tuple[bytes | memoryview, tuple[int, int]] | None:
        """As `admit_plain_jpeg`, for a file that is within every limit and does not belong here."""
        rules = self._rules
        if len(file) > min(_QUICK_BYTES, rules["max_file_bytes"]):
            return None
        return admit_plain_jpeg(file, min(rules["max_pixels"], rules["quick_jpeg_pixels"]), QUICK_PIXELS)

    def takes(self, file: bytes) -> bool:
        """A file that will be refused for its header is not slow."""
        if (plain := self.quick_jpeg(file)) and not _is_sparse(file, math.prod(plain[1])):
            return False
        try:
            check_length(file, self._rules["max_file_bytes"])
            with opened(file, self._rules["max_pixels"]) as image:
                return len(file) > _QUICK_BYTES or self._is_large(file, image) or _is_slow_to_parse(image)
        except Refusal:
            return False

    def submit(self, length: int, job: Callable[[], object]) -> None:
        """`job` holds `length` bytes until it has run. Raises `Overload` if the lane is full."""
        with self._turn:
            if self._waiting and (
                len(self._waiting) >= _MAX_WAITING or sum(self._waiting) + length > _MAX_WAITING_BYTES
            ):
                raise Overload("Exceeds maximum queue size for large files; send it again later")
            self._waiting.append(length)
        self._thread.submit(job).add_done_callback(lambda _: self._leave(length))

    def admit(self, file: bytes) -> AdmittedImage:
        """For a job. A large picture comes back already resized, with the size of the original."""
        check_length(file, self._rules["max_file_bytes"])
        with opened(file, self._rules["max_pixels"]) as image:
            if self._is_large(file, image):
                share = image.width * image.height / self._rules["max_pixels"]
                with _room_for(share), contextlib.closing(decodable(file, image)) as whole:
                    small, size_hw = shrunk(whole, self._rules["preprocessing"])
                return AdmittedImage(as_bitmap(small), size_hw)
        return image_under(self._rules, file)

    def close(self) -> None:
        self._thread.shutdown()

    def _is_large(self, file: bytes, image: Image.Image) -> bool:
        pixels = image.width * image.height
        if pixels > (self._rules["quick_jpeg_pixels"] if is_quick_jpeg(image) else QUICK_PIXELS):
            return True
        return _is_sparse(file, pixels) and checks_scans(self._rules["device"]) and not safe_on_gpu([file])[0]

    def _leave(self, length: int) -> None:
        with self._turn:
            self._waiting.remove(length)
        ctypes.CDLL(None).malloc_trim(0)


def _is_sparse(file: bytes, pixels: int) -> bool:
    """Whether a few bytes would become a huge bitmap if the JPEG were damaged. Only those are worth checking twice."""
    return pixels > max(QUICK_PIXELS, _SPARSE_PIXELS_PER_BYTE * len(file))


def _is_slow_to_parse(image: Image.Image) -> bool:
    in_python = any(tile.codec_name in Image.DECODERS for tile in getattr(image, "tile", ()))
    return in_python and image.width * image.height > _QUICK_PIXELS_IN_PYTHON


@contextlib.contextmanager
def _room_for(share: float) -> Iterator[None]:
    """A server's workers, at most four to a model, hold `max_pixels` between them: a larger share is decoded alone.

    They lock their common parent's folder in /proc, which needs no file to be made or removed.
    """
    descriptor = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if share > 1 / 4 else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
