"""A TIFF's pages: its pictures other than thumbnails, masks and the levels of a pyramid, with square pixels."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import Image
from PIL.ExifTags import Base as Tag

from dalidet.admit import Refusal
from dalidet.admit.formats.kinds import kind_of
from dalidet.admit.images import opened, upright_rgb
from dalidet.builds.card import Limits
from dalidet.data.documents.directories import Damaged, Directory, TiffFile
from dalidet.data.documents.document import Document, as_png
from dalidet.data.large_images import at_any_size
from dalidet.errors import InputError

_REDUCED, _PAGE, _MASK = 1, 2, 4  # the bits of NewSubfileType
_OLD_REDUCED = 2  # in SubfileType
_MASK_COLOURS = 4
_FAX_COMPRESSIONS = (2, 3, 4)
_INCH = 2
_INCHES_PER_UNIT = {_INCH: 1, 3: 1 / 2.54}
_SQUARE = 1.005  # resolutions that are nearer than this differ only by rounding
_MAX_STRETCH = 4.5  # a fax has at most 400 x 100 dpi; a larger ratio is a writer's mistake
_MAX_BETWEEN_PAGES = 1000  # directories


def is_tiff(start: bytes) -> bool:
    with suppress(Refusal):
        return kind_of(start) == "TIFF"
    return False


def is_tiff_document(file: IO[bytes]) -> bool:
    """Whether it has several pages, or a page that is a fax or follows its thumbnail."""
    first = first_pages(file)
    if len(first) != 1 or (page := first[0]) is None:
        return len(first) > 1
    is_first = page.offset == next(page.file.directories()).offset
    return not is_first or page.number(Tag.Compression) in _FAX_COMPRESSIONS or is_stretched(page)


def first_pages(file: IO[bytes]) -> list[Directory | None]:
    """At most two, as `_pages` gives them. There are none in a file of another format, or in a camera's raw image."""
    file.seek(0)
    return list(itertools.islice(_pages(file), 2)) if is_tiff(file.read(4)) else []


def is_stretched(page: Directory) -> bool:
    """Whether its pixels are not square."""
    return _stretch(page) != (1, 1)


class Tiff(Document):
    """A file that breaks off ends with a page that cannot be read."""

    def __init__(self, file: IO[bytes], limits: Limits) -> None:
        self._file, self._limits = TiffFile(file), limits
        self._pages = [(page.offset, _dpi(page)) if page else (0, None) for page in _pages(file)]
        if not self._pages:
            raise InputError("the TIFF has no pages, only thumbnails or a camera's raw image")

    def __len__(self) -> int:
        return len(self._pages)

    def dpi_of(self, number: int) -> float | None:
        return self._pages[number - 1][1]

    def file_of(self, number: int) -> bytes:
        if not (offset := self._pages[number - 1][0]):
            raise InputError(f"{Damaged()}: this page and any after it are missing")
        page = self._file.directory_at(offset)
        file = page.as_file(self._limits.max_file_bytes)
        try:
            return at_any_size(lambda: self._with_square_pixels(page, file)) if is_stretched(page) else file
        except Refusal as refusal:
            raise InputError(str(refusal)) from None

    def close(self) -> None:
        """The file is its caller's."""

    def _with_square_pixels(self, page: Directory, file: bytes) -> bytes:
        """The coarser direction is enlarged, so that no detail is lost."""
        across, down = _stretch(page)[:: -1 if 5 <= page.number(Tag.Orientation) <= 8 else 1]
        with opened(file, math.floor(self._limits.max_pixels / (across * down))) as image:
            picture = upright_rgb(image).convert("L" if image.mode in ("1", "L") else "RGB")
        size = round(picture.width * across), round(picture.height * down)
        return as_png(picture.resize(size, Image.Resampling.BILINEAR))


def _pages(file: IO[bytes]) -> Iterator[Directory | None]:
    """None stands for the rest of a file that breaks off."""
    try:
        tiff, last, others = TiffFile(file), None, 0
        for directory in tiff.directories():
            if Tag.DNGVersion in directory.fields or tiff.header.startswith(b"CR\x02", 8):
                return
            if _is_page(directory, last):
                _dpi(directory)  # raises here, so that no later use can
                yield directory
                last, others = directory, 0
            elif (others := others + 1) > _MAX_BETWEEN_PAGES:
                raise Damaged
    except Damaged:
        yield None


def _is_page(directory: Directory, last_page: Directory | None) -> bool:
    kind = directory.number(Tag.NewSubfileType)
    marks = int(kind) if math.isfinite(kind) else 0
    if marks & (_REDUCED | _MASK) or directory.number(Tag.SubfileType) == _OLD_REDUCED:
        return False
    if directory.number(Tag.PhotometricInterpretation) == _MASK_COLOURS:
        return False
    return bool(marks & _PAGE) or not (last_page and _is_level_of(last_page, directory))


def _is_level_of(page: Directory, other: Directory) -> bool:
    """Slide scanners do not mark their levels. Those follow a tiled picture, in its shape at half its size or less."""
    (width, height), (other_width, other_height) = (
        (one.number(Tag.ImageWidth), one.number(Tag.ImageLength)) for one in (page, other)
    )
    has_its_shape = abs(other_width * height - other_height * width) <= width + height  # within a pixel
    return Tag.TileWidth in page.fields and 2 * (other_width - 1) < width and has_its_shape


def _resolutions(page: Directory) -> tuple[float, float]:
    across, down = (page.number(tag) for tag in (Tag.XResolution, Tag.YResolution))
    return (across, down) if 0 < across < math.inf and 0 < down < math.inf else (0, 0)


def _stretch(page: Directory) -> tuple[float, float]:
    """By how much the stored width and height must grow."""
    across, down = _resolutions(page)
    finer, coarser = max(across, down), min(across, down)
    return (finer / across, finer / down) if _SQUARE * coarser < finer <= _MAX_STRETCH * coarser else (1, 1)


def _dpi(page: Directory) -> float | None:
    finer, unit = max(_resolutions(page)), page.number(Tag.ResolutionUnit, _INCH)
    if not finer or unit not in _INCHES_PER_UNIT:
        return None
    dpi = round(finer / _INCHES_PER_UNIT[int(unit)], 2)
    return int(dpi) if dpi.is_integer() else dpi
