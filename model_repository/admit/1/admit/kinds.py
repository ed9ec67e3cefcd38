"""Tells an image file's format by its content, and opens it as that format."""

import io
import re
from collections.abc import Callable

from PIL import AvifImagePlugin, Image

from . import Refusal
from .jpeg import open_jpeg
from .rasters import open_jpeg_2000, open_pfm, open_sun_raster
from .tiff import open_tiff

_SIGNATURES = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "WEBP": rb".{8}WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0",
    "BMP": rb"BM",
    "GIF": rb"GIF8",
    "PPM": rb"P[1-6]\s",
    "PFM": rb"P[Ff]\s",
    "SUN": rb"\x59\xa6\x6a\x95",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
}
_BRANDS = {  # the first that fits: an AVIF file has HEIF's general brands too
    "AVIF": {b"avif", b"avis"},
    "HEIC": {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"},
}
_UNREAD = {
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG XR image": rb"II\xbc",
    "an OpenEXR image": rb"\x76\x2f\x31\x01",
    "a Radiance HDR image": rb"#\?(RADIANCE|RGBE)",
    "a PAM image": rb"P7\s",
    "a Photoshop image": rb"8BPS",
    "a QOI image": rb"qoif",
    "a DICOM image": rb".{128}DICM",
    "a camera's raw image": rb"IIR[OS]|IIU\0|FUJIFILMCCD-RAW|.{4}ftypcrx ",
}
_MAX_BRANDS_END = 256


def kind_of(data: bytes) -> str:
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return kind
    if data.startswith(b"ftyp", 4):
        end = min(int.from_bytes(data[:4]), _MAX_BRANDS_END)
        brands = {data[start : start + 4] for start in range(8, end, 4)}
        for kind, known in _BRANDS.items():
            if brands & known:
                return kind
    advice = f"send one of {', '.join([*_SIGNATURES, *_BRANDS])}"
    for name, signature in _UNREAD.items():
        if re.match(signature, data, re.DOTALL):
            raise Refusal(f"the file is {name}, which is not supported; {advice}")
    raise Refusal(f"the file is not an image: it starts with {data[:12]!r}; {advice}")


def open_as(kind: str, data: bytes) -> Image.Image:
    """Reads the header, and refuses by its name a variant that would not be decoded rightly."""
    return _OPENERS[kind](data) if kind in _OPENERS else Image.open(io.BytesIO(data), formats=[kind])


def _open_avif(data: bytes) -> Image.Image:
    return AvifImagePlugin.AvifImageFile(io.BytesIO(data))  # Image.open looks at the first brand alone


def _open_heic(data: bytes) -> Image.Image:
    """The primary image, which libheif turns upright. Nothing is registered with the caller's Pillow."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise Refusal(
            "the file is a HEIC image, and reading it needs pillow-heif; install dalidet's heic extra, "
            "or convert the file to JPEG"
        ) from None
    image: Image.Image = HeifImageFile(io.BytesIO(data))
    return image


_OPENERS: dict[str, Callable[[bytes], Image.Image]] = {
    "JPEG": open_jpeg,
    "TIFF": open_tiff,
    "PFM": open_pfm,
    "SUN": open_sun_raster,
    "JPEG2000": open_jpeg_2000,
    "AVIF": _open_avif,
    "HEIC": _open_heic,
}
