"""Tells an image file's format by its content, and opens it as that format.

Pillow reads some variants of the rare formats wrongly or not at all, so those have openers of their own.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import AvifImagePlugin, Image, Jpeg2KImagePlugin, SunImagePlugin

from .. import Refusal
from .jpeg import open_jpeg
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
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d+)\s+(\d+)\s+(\S+)\s")
_SUN_RUN_LENGTHS = 2
_CODESTREAM = b"\xff\x4f\xff\x51"
_BANDS_AT = 40  # in a codestream: their number, then each one's depth and subsampling
_SYCC = b"colr\x01\0\0\0\0\0\x12"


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
    if name := unread_kind(data):
        raise Refusal(f"the file is {name}, which is not supported; {advice}")
    raise Refusal(f"the file is not an image: it starts with {data[:12]!r}; {advice}")


def unread_kind(data: bytes) -> str | None:
    """What the file is, if it is an image in a format that is known but not read."""
    return next((name for name, signature in _UNREAD.items() if re.match(signature, data, re.DOTALL)), None)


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


def _open_pfm(data: bytes) -> Image.Image:
    """Gray or colour, with the values as levels from 0 to 255, as OpenCV writes them. It is decoded at once."""
    if not (header := _PFM_HEADER.match(data)):
        raise ValueError("it has no size and scale")
    bands, width, height, scale = 3 if header[1] == b"F" else 1, int(header[2]), int(header[3]), float(header[4])
    values = np.frombuffer(data, "<f4" if scale < 0 else ">f4", height * width * bands, header.end())
    low, high = values.min(), values.max()
    # Readers differ on the scale, and values up to 1 may be a dark picture or the whole range.
    if abs(scale) != 1 or not (low >= 0 and high <= 255) or 0 < high <= 1:
        raise Refusal(
            f"the PFM image has floating-point values from {low:g} to {high:g} at scale {abs(scale):g}, "
            "whose range is unknown; save it as 8 or 16 bits"
        )
    levels = values.round().astype(np.uint8).reshape(height, width, bands)[::-1]
    return Image.fromarray(levels if bands == 3 else levels[..., 0])


def _open_sun_raster(data: bytes) -> Image.Image:
    image = SunImagePlugin.SunImageFile(io.BytesIO(data))
    depth, _, coding = struct.unpack_from(">III", data, 12)
    if depth == 32:
        raise Refusal("a 32-bit Sun raster is not supported, since writers differ on its bands' order; save 24 bits")
    if coding == _SUN_RUN_LENGTHS and (image.width * depth + 7) // 8 % 2:
        raise Refusal("a run-length Sun raster with padded rows is not supported; convert the file to PNG")
    return image


def _open_jpeg_2000(data: bytes) -> Image.Image:
    start = data.index(_CODESTREAM)
    bands, depth = struct.unpack_from(">HB", data, start + _BANDS_AT)
    bits, is_signed = depth % 128 + 1, depth >= 128
    is_ycc = _SYCC in data[:start] or set(data[start + _BANDS_AT + 3 : start + _BANDS_AT + 2 + 3 * bands : 3]) != {1}
    if bands > 4 or is_signed or (bits < 8 and b"pclr" not in data[:start]) or (bits > 8 and is_ycc):
        raise Refusal(
            f"a {bands}-band{' YCbCr' if is_ycc else ''} JPEG 2000 image with {bits}-bit"
            f"{' signed' if is_signed else ''} samples is not supported; save it as 8-bit gray or RGB"
        )
    return (_DeepJpeg2000 if bits > 8 else Jpeg2KImagePlugin.Jpeg2KImageFile)(io.BytesIO(data))


class _DeepJpeg2000(Jpeg2KImagePlugin.Jpeg2KImageFile):
    """Where Pillow reduces deep samples to 8 bits, it rounds white up to 256, which becomes black.

    Labelled as 8 bits deep, the same stream is clipped, and so tells white from black.
    """

    def load(self) -> Any:
        if self.tile and self.mode != "I;16":
            assert isinstance(self.fp, io.BytesIO)
            data = self.fp.getvalue()
            stream, bands = bytearray(data[data.index(_CODESTREAM) :]), len(self.getbands())
            stream[_BANDS_AT + 2 : _BANDS_AT + 2 + 3 * bands : 3] = bytes([8 - 1]) * bands
            is_light = np.asarray(Image.open(io.BytesIO(stream), formats=["JPEG2000"])) > 127
            super().load()
            pixels = np.array(self)
            pixels[is_light & (pixels == 0)] = 255
            self.frombytes(pixels.tobytes())
        return super().load()


_OPENERS: dict[str, Callable[[bytes], Image.Image]] = {
    "JPEG": open_jpeg,
    "TIFF": open_tiff,
    "PFM": _open_pfm,
    "SUN": _open_sun_raster,
    "JPEG2000": _open_jpeg_2000,
    "AVIF": _open_avif,
    "HEIC": _open_heic,
}
