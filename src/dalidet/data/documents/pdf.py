"""A PDF's pages, rendered by PDFium as a viewer shows them."""

import logging
import math
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import IO, Any

from PIL import Image

from dalidet.admit.images import as_bitmap
from dalidet.builds.card import Limits
from dalidet.data.documents.document import Document, as_png
from dalidet.errors import InputError
from dalidet.interfaces import Returned

_POINTS_PER_INCH = 72
_MAX_PIXELS = 160_000_000  # A0 at 300 dpi has 139 million
_PAGES_PER_OPENING = 8  # PDFium keeps all that it has read, scans included, until the document is closed
_END_BYTES = 64 << 10
_BITMAP_HEADER_BYTES = 54
_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-\d")
_ENDING = re.compile(rb"startxref\s+(\d{1,20})")
_OBJECT = re.compile(rb"\d\s+obj\b")
_DAMAGED = "the PDF is damaged"

_IN_PDFIUM = threading.RLock()  # it is not thread-safe, even across documents
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_IN_PDFIUM.acquire, after_in_parent=_IN_PDFIUM.release, after_in_child=_IN_PDFIUM.release
    )


def is_pdf(start: bytes) -> bool:
    return bool(_HEADER.match(start))


class Pdf(Document):
    """Raises `InputError` if it is protected or damaged, or if PDFium is not installed."""

    def __init__(self, file: IO[bytes], limits: Limits, dpi: int) -> None:
        self._file, self._limits, self._dpi = file, limits, dpi
        self._pdfium, self._opened, self._pages_rendered = _pdfium(), None, 0
        self._size = file.seek(0, os.SEEK_END)
        # PDFium reads through a callback, in which the main thread would lose a Ctrl-C and leave the page half drawn.
        self._thread = ThreadPoolExecutor(1, "dalidet-pdf")
        try:
            _check_ending(file, self._size)
            self._count = self._call(self._count_pages)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._count

    def dpi_of(self, number: int) -> float:
        return self._dpi

    def file_of(self, number: int) -> bytes:
        picture = self._call(lambda: self._render(number))
        if self._file.seek(0, os.SEEK_END) != self._size:  # PDFium leaves out what it cannot read
            raise InputError("the PDF changed while it was being read")
        bitmap_bytes = _BITMAP_HEADER_BYTES + (3 * picture.width + 3) * picture.height
        return as_bitmap(picture) if bitmap_bytes <= self._limits.max_file_bytes else as_png(picture)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        with _IN_PDFIUM:
            self._forget()

    def _call(self, work: Callable[[], Returned]) -> Returned:
        def alone() -> Returned:
            with _IN_PDFIUM:
                return work()

        try:
            return self._thread.submit(alone).result()
        except self._pdfium.PdfiumError as error:
            causes = {
                self._pdfium.raw.FPDF_ERR_PASSWORD: "the PDF is protected by a password; save a copy without one",
                self._pdfium.raw.FPDF_ERR_SECURITY: "the PDF is protected by a certificate or by DRM",
                None: f"{_DAMAGED}: a page cannot be loaded",
            }
            raise InputError(causes.get(error.err_code, f"{_DAMAGED}, or has no pages")) from None

    def _document(self) -> Any:
        if self._opened is None:
            self._opened = document = self._pdfium.PdfDocument(self._file)
            document.init_forms()
        return self._opened

    def _forget(self) -> None:
        if self._opened is not None:
            self._opened.close()
            self._opened = None

    def _count_pages(self) -> int:
        document = self._document()
        if document.get_formtype() == self._pdfium.raw.FORMTYPE_XFA_FULL:
            raise InputError("the PDF is an XFA form, whose pages only Adobe's programs lay out; print it to a PDF")
        document.get_page_size(len(document) - 1)  # raises if the count is only a claim
        return len(document)

    def _render(self, number: int) -> Image.Image:
        if self._pages_rendered % _PAGES_PER_OPENING == 0:
            self._forget()
        self._pages_rendered += 1
        scale = self._dpi / _POINTS_PER_INCH * (1 - 1e-9)  # sizes are rounded up, and 11 inches must not gain a pixel
        self._check_size(*(math.ceil(side * scale) for side in self._document().get_page_size(number - 1)))
        with closing(self._document()[number - 1]) as page, closing(page.render(scale)) as bitmap:
            picture: Image.Image = bitmap.to_pil()  # a copy, since Pillow has no BGR
            return picture

    def _check_size(self, width: int, height: int) -> None:
        limit = min(self._limits.max_pixels, _MAX_PIXELS)
        if width * height > limit:
            raise InputError(
                f"the page is too large: at {self._dpi} dpi it has {width:,} x {height:,} pixels, "
                f"and the limit is {limit:,}; pass a lower --dpi"
            )
        if min(width, height) < 1:
            raise InputError("the page has no area")


def _pdfium() -> Any:
    try:
        import pypdfium2
    except ImportError:
        raise InputError("the file is a PDF, and reading it needs pypdfium2; install dalidet's pdf extra") from None
    logging.getLogger("pypdfium2").setLevel(logging.ERROR)  # it warns at every opening of a form that also has XFA
    return pypdfium2


def _check_ending(file: IO[bytes], size: int) -> None:
    """PDFium opens many a cut file, and shows what is missing as blank paper."""
    file.seek(max(0, size - _END_BYTES))
    *before, rest = _ENDING.split(file.read())
    if not before or _OBJECT.search(rest):
        raise InputError(f"{_DAMAGED}: it is cut short")
    if int(before[-1]) >= size:  # where its index should begin
        raise InputError(f"{_DAMAGED}: a part of it is missing")
