"""What PDFs and TIFFs have in common."""

import io
from abc import abstractmethod
from dataclasses import dataclass, field

from PIL import Image

from dalidet.admit import Refusal
from dalidet.admit.images import read_rgb
from dalidet.data.large_images import at_any_size
from dalidet.data.picture_size import upright_size
from dalidet.errors import InputError
from dalidet.interfaces import Resource


@dataclass(frozen=True)
class Page:
    """A page as the model sees it. The boxes found on it are in these pixels."""

    number: int  # from 1
    dpi: float | None  # None for a TIFF that states none
    width: int
    height: int
    file: bytes = field(repr=False)  # an image file

    def image(self) -> Image.Image:
        """The page in RGB, from which boxes can be cropped."""
        return at_any_size(lambda: read_rgb(self.file))


class Document(Resource):
    """Its pages are numbered from 1, and are read in any order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def dpi_of(self, number: int) -> float | None: ...

    @abstractmethod
    def file_of(self, number: int) -> bytes:
        """The page as an image file. Raises `InputError` for one that is damaged or too large."""

    def suffix_of(self, number: int) -> str:
        """What sets a page apart in the names of files that are made of it."""
        return page_suffix(number) if len(self) > 1 else ""

    def page(self, number: int) -> Page:
        """Raises `InputError` as `file_of` does."""
        file = self.file_of(number)
        try:
            height, width = upright_size(file)
        except Refusal as refusal:
            raise InputError(str(refusal)) from None
        return Page(number, self.dpi_of(number), width, height, file)


def page_suffix(number: int) -> str:
    return f"@page{number:04d}"


def as_png(picture: Image.Image) -> bytes:
    picture.info.clear()
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
