"""Admits an image file. Usual files pass on their headers alone; rare ones are decoded here and rewritten."""

import contextlib
import io
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from . import Refusal, check_length

_SIGNATURES = {
    "JPEG": (0, b"\xff\xd8"),
    "PNG": (0, b"\x89PNG"),
    "WEBP": (8, b"WEBP"),
    "TIFF": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    "BMP": (0, b"BM"),
    "GIF": (0, b"GIF8"),
    "AVIF": (4, (b"ftypavif", b"ftypavis")),
    "PPM": (0, (b"P4\n", b"P5\n", b"P6\n")),
    "JPEG2000": (0, (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")),
}
_APP1, _START_OF_SCAN, _PROGRESSIVE = 0xE1, 0xDA, 0xC2
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}  # baseline, extended and progressive
# Also tables, comments and applications' blocks; not Adobe's, which may change the colours.
_PLAIN_MARKERS = {_START_OF_SCAN, *_HUFFMAN_FRAMES, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)} - {0xEE}
_ORIENTATION_SIGNS = (b"\x01\x12", b"\x12\x01", b"Orientation")  # EXIF's tag in either byte order, and XMP's
_USUAL_SAMPLING = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11"}


@dataclass(frozen=True)
class AdmittedImage:
    data: bytes  # a file that DALI decodes to the upright picture, which the slow lane has already resized
    size_hw: tuple[int, int]  # upright


def prepare_pillow() -> None:
    """For a process that only admits."""
    Image.MAX_IMAGE_PIXELS = None  # max_pixels takes its place
    Image.init()  # loads the format plug-ins now, and not during a request


def admit_image(data: bytes, *, max_file_bytes: int, max_pixels: int) -> AdmittedImage:
    check_length(data, max_file_bytes)
    if plain := admit_plain_jpeg(data, max_pixels):
        return AdmittedImage(bytes(plain[0]), plain[1])
    kind = _kind(data)
    with opened(data, max_pixels) as image:
        if kind == "JPEG":
            return _admit_jpeg(data, image)
        if kind in _IS_USUAL and _IS_USUAL[kind](data, image):
            return AdmittedImage(data, (image.height, image.width))
        return _rewrite(Image.open(io.BytesIO(data), formats=[kind]))


@contextlib.contextmanager
def opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """The picture, not yet decoded. What Pillow raises in the block becomes a refusal."""
    kind = _kind(data)
    try:
        image = Image.open(io.BytesIO(data), formats=[kind])
        if image.width * image.height > max_pixels:
            raise Refusal(
                f"the image has {image.width} x {image.height} pixels and the limit (max_pixels) is {max_pixels:,}"
            )
        yield image
    except (Refusal, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Refusal(f"the {kind} file is cut short or its header is damaged") from None
    except Exception as error:  # Pillow's parsers raise many types on bad bytes
        raise Refusal(f"the {kind} file is cut short or damaged: {error}") from None


def is_quick_jpeg(image: Image.Image) -> bool:
    """Whether a GPU's hardware decoder takes it."""
    return image.format in ("JPEG", "MPO") and "progressive" not in image.info and _usual_colours(image)


def admit_plain_jpeg(
    data: bytes | memoryview, max_pixels: int, max_progressive_pixels: float = math.inf
) -> tuple[bytes | memoryview, tuple[int, int]] | None:
    """The file for DALI and the size of a whole, usual JPEG that has no orientation; None for any other file.

    Most requests are such files, and this needs a tenth of the time that Pillow takes to open one.
    """
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None
    position, size_hw, pieces, kept_from = 2, None, [], 0
    while position + 12 < len(data):
        fill, marker, length = struct.unpack_from(">BBH", data, position)
        end = position + 2 + length
        if fill != 0xFF or marker not in _PLAIN_MARKERS or length < 2 or end + 2 >= len(data):
            return None
        if marker == _START_OF_SCAN:
            return size_hw and (b"".join([*pieces, data[kept_from:]]) if pieces else data, size_hw)
        if marker == _APP1:  # left out, as `_admit_jpeg` does
            if any(sign in bytes(data[position:end]) for sign in _ORIENTATION_SIGNS):
                return None
            pieces.append(data[kept_from:position])
            kept_from = end
        elif marker in _HUFFMAN_FRAMES:
            bits, height, width, count = struct.unpack_from(">BHHB", data, position + 4)
            layers = bytes(data[position + 10 : end])
            usual = layers[1::3] in _USUAL_SAMPLING and layers[::3] != b"RGB" and len(layers) == 3 * count
            if size_hw or bits != 8 or not usual or not 0 < height * width <= max_pixels:
                return None
            if marker == _PROGRESSIVE and height * width > max_progressive_pixels:
                return None
            size_hw = height, width
        position = end
    return None


def upright_rgb(image: Image.Image) -> Image.Image:
    """The first frame as 8-bit RGB, turned upright. Alpha is dropped, and 16-bit grey is scaled, not clipped."""
    return to_rgb(ImageOps.exif_transpose(image), image.format)


def to_rgb(image: Image.Image, kind: str | None) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and kind == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise Refusal("the image has signed or 32-bit samples, whose range is unknown; save it as 8 or 16 bits")
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _kind(data: bytes) -> str:
    for kind, (offset, signature) in _SIGNATURES.items():
        if data.startswith(signature, offset):  # type: ignore[arg-type]
            return kind
    if data.startswith((b"ftyphei", b"ftypmif1"), 4):
        raise Refusal("HEIC images are not supported; convert the file to JPEG")
    raise Refusal(f"the file is not an image: it starts with {data[:12]!r}; send one of {', '.join(_SIGNATURES)}")


def _rewrite(image: Image.Image) -> AdmittedImage:
    rgb = upright_rgb(image)
    return AdmittedImage(as_bitmap(rgb), (rgb.height, rgb.width))


def as_bitmap(rgb: Image.Image) -> bytes:
    file = io.BytesIO()
    rgb.save(file, "BMP")
    return file.getvalue()


def orientation_of(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def _admit_jpeg(data: bytes, image: Image.Image) -> AdmittedImage:
    segments, scan_start = _jpeg_segments(data)
    end = data.rfind(b"\xff\xd9", scan_start) + 2
    if end < scan_start:
        raise Refusal("the JPEG file is cut short: its end marker is missing")
    markers = {segment[1] for segment in segments}
    if not markers & _HUFFMAN_FRAMES or not _usual_colours(image):
        return _rewrite(image)
    if _APP1 not in markers:
        return AdmittedImage(data[:end], (image.height, image.width))
    # Pillow and DALI read odd EXIF and XMP blocks differently. One plain tag keeps size and pixels in step.
    orientation = orientation_of(image)
    header = [segment for segment in segments if segment[1] != _APP1]
    if orientation != 1:
        exif = b"Exif\0\0MM" + struct.pack(">HIHHHIHHI", 42, 8, 1, ExifTags.Base.Orientation, 3, 1, orientation, 0, 0)
        header.insert(0, struct.pack(">BBH", 0xFF, _APP1, len(exif) + 2) + exif)
    size_hw = image.size if orientation >= 5 else image.size[::-1]
    return AdmittedImage(b"".join([data[:2], *header, data[scan_start:end]]), size_hw)


def _usual_colours(jpeg: Any) -> bool:
    """The hardware decoder silently garbles RGB-coded files, and gray ones that claim to be subsampled."""
    sampling = [(across, down) for _, across, down, _ in jpeg.layer]
    if jpeg.mode == "L":
        return sampling == [(1, 1)]
    rgb_coded = jpeg.info.get("adobe_transform") == 0 or bytes(layer[0] for layer in jpeg.layer) == b"RGB"
    return not rgb_coded and sampling[1:] == [(1, 1)] * 2 and sampling[0] in ((1, 1), (2, 1), (1, 2), (2, 2))


def _jpeg_segments(data: bytes) -> tuple[list[bytes], int]:
    """The header's segments, and the offset of the first scan."""
    segments: list[bytes] = []
    position = 2
    while True:
        position = data.index(0xFF, position)
        marker = data[position + 1]
        if marker == _START_OF_SCAN:
            return segments, position
        if marker in (0x00, 0xFF) or 0xD0 <= marker <= 0xD9:  # filler, or a marker with no length
            position += 1
            continue
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        segments.append(data[position:end])
        position = end


def _usual_png(data: bytes, image: Image.Image) -> bool:
    may_be_turned = b"eXIf" in data or b"Raw profile type exif" in data or b"tiff:Orientation" in data
    bit_depth = data[24]  # on its way to the GPU, DALI misreads samples of fewer than 8 bits
    usual = bit_depth == 8 and not may_be_turned and not getattr(image, "is_animated", False)
    usual &= "transparency" not in image.info
    image.verify()  # walks every chunk to the end marker and checks its CRC
    return usual and b"IEND\xaeB`\x82" in data[-12:]


def _usual_webp(data: bytes, image: Image.Image) -> bool:
    return data[12:16] in (b"VP8 ", b"VP8L") and len(data) >= 8 + int.from_bytes(data[4:8], "little")


def _usual_bmp(data: bytes, image: Image.Image) -> bool:
    offset, header_size, _, height, _, bits, compression = struct.unpack_from("<IIiiHHI", data, 10)
    row_bytes = (3 * image.width + 3) // 4 * 4
    plain = (header_size, bits, compression) == (40, 24, 0) and height > 0
    return plain and len(data) >= offset + row_bytes * image.height


def _usual_tiff(data: bytes, image: Image.Image) -> bool:
    tags, tag = image.getexif(), ExifTags.Base
    if image.mode != "RGB" or tag.StripOffsets not in tags or tag.StripByteCounts not in tags:
        return False
    plain = (
        tags.get(tag.BitsPerSample) == (8, 8, 8)
        and tags.get(tag.PhotometricInterpretation) == 2
        and tags.get(tag.PlanarConfiguration, 1) == tags.get(tag.Orientation, 1) == 1
        and image.info.get("compression") in ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits")
        and b"+" not in data[:4]  # BigTIFF
    )
    return plain and bool(np.max(np.add(tags[tag.StripOffsets], tags[tag.StripByteCounts])) <= len(data))


_IS_USUAL: dict[str, Callable[[bytes, Image.Image], bool]] = {
    "PNG": _usual_png,
    "WEBP": _usual_webp,
    "BMP": _usual_bmp,
    "TIFF": _usual_tiff,
}
