"""Admits a mask, whose pixels are class ids and must come out as they were stored."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from . import Refusal, check_length
from .formats import tiff
from .formats.kinds import kind_of, open_as

_KINDS = ("PNG", "TIFF", "BMP", "GIF", "PPM")
_NO_MASK = "the file is no whole PNG, TIFF, BMP, GIF or PGM; a lossy format would blur the ids"
_ADVICE = "save the class ids as a gray or palette image"


def admit_mask(file: bytes, size_hw: tuple[int, int], max_file_bytes: int) -> NDArray[np.uint16]:
    """(H, W, 1) ids. DALI's decoder would replace a palette's indices with their colours."""
    check_length(file, max_file_bytes)
    kind = _lossless_kind(file)
    try:
        image = open_as(kind, file)
        fits = sorted(image.size) == sorted(size_hw)  # from the header, before anything is decoded
        ids = stored_ids(image) if fits else np.zeros((0, 0))
    except Refusal:
        raise
    except Exception:  # Pillow's parsers raise many types on bad bytes
        raise Refusal(_NO_MASK) from None
    if ids.shape[:2] != size_hw:
        raise Refusal(f"the mask is {image.width} x {image.height} pixels, and its image {size_hw[1]} x {size_hw[0]}")
    if ids.ndim == 3:
        if ids.shape[2] > 2 and (ids[..., :3] != ids[..., :1]).any():
            raise Refusal(f"the mask holds colours; {_ADVICE}")
        ids = ids[..., 0]
    if ids.dtype.kind == "f" or ids.min() < 0 or ids.max() >= 2**16:
        raise Refusal("the mask's ids must be whole numbers from 0 to 65535")
    return ids.astype(np.uint16)[..., None]


def stored_ids(image: Image.Image) -> NDArray[Any]:
    """The upright values as the file has them, where Pillow would stretch them to the range of its mode."""
    image = tiff.corrected(image)
    largest = _largest_stored(image)
    values = np.asarray(ImageOps.exif_transpose(image))
    if isinstance(image, TiffImageFile) and image.mode == "L" and tiff.Layout.of(image.tag_v2).numbers == tiff.SIGNED:
        return values.view(np.int8)
    if largest:
        return np.asarray(np.round(values * (largest / (65535 if image.mode == "I" else 255))), np.uint16)
    return values


def _lossless_kind(file: bytes) -> str:
    with contextlib.suppress(Refusal):  # whose advice lists lossy formats too
        if (kind := kind_of(file)) in _KINDS:
            return kind
    raise Refusal(_NO_MASK)


def _largest_stored(image: Image.Image) -> int | None:
    """The stored value that Pillow makes white, if it scales. Refuses a file whose ids it does not give back."""
    if isinstance(image, TiffImageFile):
        layout = tiff.Layout.of(image.tag_v2)
        if layout.compression in tiff.LOSSY:
            raise Refusal(f"the mask is a TIFF with JPEG compression, which blurs the ids; {_ADVICE}")
        # Readers differ on whether to invert min-is-white, and Pillow keeps only the high byte of deep colours.
        plain = layout.colours in (tiff.MIN_IS_BLACK, tiff.PALETTE, tiff.RGB)
        if not plain or (layout.bits > 8 and layout.bands > 1):
            raise Refusal(f"the mask is {layout}, whose ids cannot be read for certain; {_ADVICE}")
        return 2**layout.bits - 1 if image.mode == "L" and layout.bits < 8 else None
    for tile in getattr(image, "tile", ()):
        largest = tile.args[-1] if tile.codec_name.startswith("ppm") and image.mode != "1" else None
        is_deep = (largest or 0) > 255 or (image.format == "PNG" and ";16" in tile.args)
        if is_deep and len(image.getbands()) > 1:
            raise Refusal(f"the mask has several bands of 16 bits, whose ids cannot be read for certain; {_ADVICE}")
        return largest
    return None
