"""The pages of PDFs, faxes and TIFFs, as image files.

PDFium is imported on first use, so that this package loads without the `pdf` extra.
"""

import math
from typing import IO

from dalidet.admit import Refusal
from dalidet.admit.formats.kinds import kind_of
from dalidet.builds.card import Card
from dalidet.data.documents.document import Document, Page
from dalidet.data.documents.pdf import Pdf, is_pdf
from dalidet.data.documents.tiff import Tiff, is_tiff, is_tiff_document
from dalidet.errors import InputError

__all__ = ["PAGES_IN_FLIGHT", "Document", "Page", "check_dpi", "is_document", "is_picture", "open_document"]

PAGES_IN_FLIGHT = 4  # for each server. Rendering is slower than a GPU, so more would only hold memory

_USUAL_DPI, _DPI_STEP, _MAX_DPI = 150, 50, 9600
_LETTER_INCHES = 11
_START_BYTES = 1024


def is_document(file: IO[bytes]) -> bool:
    """Whether it is a PDF, a fax, or a TIFF of several pages. Any other TIFF is a picture like the rest."""
    return is_pdf(_start_of(file)) or is_tiff_document(file)


def is_picture(file: IO[bytes]) -> bool:
    """Whether it is an image file that is no document, whatever its name says."""
    try:
        kind_of(_start_of(file))
    except Refusal:
        return False
    return not is_tiff_document(file)


def open_document(file: IO[bytes], card: Card, dpi: int | None = None) -> Document:
    """A PDF or any TIFF, for the model of `card`. The caller closes `file`, after the document.

    `dpi` applies to a PDF. Raises `InputError` for a file that is protected, damaged or neither.
    """
    start = _start_of(file)
    if is_tiff(start):
        return Tiff(file, card.limits)
    if b"%PDF-" in start:  # viewers allow other bytes before it
        return Pdf(file, card.limits, dpi or _default_dpi(card))
    raise InputError(
        f"the file is not a PDF or a TIFF: it starts with {start[:12]!r}" if start else "the file is empty"
    )


def check_dpi(dpi: int | None) -> None:
    if dpi is not None and not 1 <= dpi <= _MAX_DPI:
        raise InputError(f"--dpi is from 1 to {_MAX_DPI:,}, not {dpi}")


def _default_dpi(card: Card) -> int:
    """More than usual where a page of Letter or A4 would not fill the model's input."""
    filling = max(card.preprocessing.largest_hw()) / _LETTER_INCHES
    return max(_USUAL_DPI, _DPI_STEP * math.ceil(filling / _DPI_STEP))


def _start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(_START_BYTES)
