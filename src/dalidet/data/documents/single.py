"""For whoever gives one answer to a file: which files hold more than one picture."""

import io

from dalidet.admit import Refusal
from dalidet.admit.formats.kinds import kind_of
from dalidet.builds.card import Limits
from dalidet.data.documents.pdf import is_pdf
from dalidet.data.documents.tiff import Tiff, first_pages, is_stretched
from dalidet.data.video.animation import is_animated, is_mjpeg
from dalidet.errors import InputError

_START_BYTES = 1024
_ANIMATIONS = {"GIF": "GIF", "PNG": "PNG", "WEBP": "WebP", "AVIF": "AVIF"}


def several_in(file: bytes) -> str | None:
    """What the file is, such as "an animated GIF", if it has pages or frames after its first picture.

    The further pictures of a phone's photo, such as its gain map or depth, are not counted.
    """
    try:
        kind = kind_of(file)
        if kind == "TIFF" and len(pages := first_pages(io.BytesIO(file))) > 1:
            return "a TIFF of several pages" if pages[1] else "a TIFF that is cut short or damaged after its first page"
        if kind == "JPEG" and is_mjpeg(file):
            return "an MJPEG video"
        if kind in _ANIMATIONS and is_animated(io.BytesIO(file)):
            return f"an animated {_ANIMATIONS[kind]}"
    except Refusal:  # whoever reads the file says why
        return "a PDF" if is_pdf(file[:_START_BYTES]) else None
    return None


def only_picture(file: bytes, limits: Limits, advice: str) -> bytes:
    """The file itself or, for a fax of one page, that page with square pixels.

    Raises `InputError`, which ends with `advice`, for a PDF and for a file of several pages or frames.
    """
    if what := several_in(file):
        raise InputError(f"the file is {what}, and one picture is expected; {advice}")
    if any(page and is_stretched(page) for page in first_pages(io.BytesIO(file))):
        return Tiff(io.BytesIO(file), limits).file_of(1)
    return file
