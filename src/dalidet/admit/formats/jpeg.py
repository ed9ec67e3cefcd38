"""Reads a JPEG's markers: whether it is whole, how it is coded, and what of it DALI gets."""

import functools
import io
import math
import re
import struct
from typing import Any

from PIL import ExifTags, Image, JpegImagePlugin

from .. import Refusal

_APP1, _START_OF_SCAN, _PROGRESSIVE, _HUFFMAN_TABLES = 0xE1, 0xDA, 0xC2, 0xC4
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}  # baseline, extended and progressive
# Also tables, comments and applications' blocks; not Adobe's, which may change the colours.
_PLAIN_MARKERS = {_START_OF_SCAN, *_HUFFMAN_FRAMES, _HUFFMAN_TABLES, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)} - {0xEE}
_ORIENTATION_SIGNS = (b"\x01\x12", b"\x12\x01", b"Orientation")  # EXIF's tag in either byte order, and XMP's
_USUAL_SAMPLING = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11"}

_END = b"\xff\xd9"
_ARITHMETIC_FRAMES, _LOSSLESS = {0xC9, 0xCA}, 0xC3
_UNREAD_FRAMES = {
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xCB: "lossless arithmetic JPEG",
    0xF7: "JPEG-LS image",
}
_FRAMES = {*_HUFFMAN_FRAMES, *_ARITHMETIC_FRAMES, _LOSSLESS, *_UNREAD_FRAMES}
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")  # not a stuffed byte, filler or restart
_BETWEEN_SCANS = {_START_OF_SCAN, _HUFFMAN_TABLES, 0xCC, 0xDB, 0xDC, 0xDD, 0xFE, *range(0xE0, 0xF0)}
_LOOK_AHEAD_BYTES = 8  # that libjpeg wants to see beyond the last code


def admit_plain_jpeg(
    data: bytes | memoryview, max_pixels: int, max_progressive_pixels: float = math.inf
) -> tuple[bytes | memoryview, tuple[int, int]] | None:
    """The file for DALI and the size of a whole, usual JPEG that has no orientation; None for any other file.

    Most requests are such files, and this needs a tenth of the time that Pillow takes to open one.
    """
    if data[:2] != b"\xff\xd8" or not is_ended(data):
        return None
    position, size_hw, pieces, kept_from = 2, None, [], 0
    while position + 12 < len(data):
        fill, marker, length = struct.unpack_from(">BBH", data, position)
        end = position + 2 + length
        if fill != 0xFF or marker not in _PLAIN_MARKERS or length < 2 or end + 2 >= len(data):
            return None
        if marker == _START_OF_SCAN:
            return size_hw and (b"".join([*pieces, data[kept_from:]]) if pieces else data, size_hw)
        if marker == _APP1:  # left out, as `jpeg_for_dali` does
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


def is_baseline_jpeg(admitted: bytes | memoryview) -> bool:
    """Whether a file that has passed admission is one that a GPU's hardware decoder takes."""
    position = 2 if admitted[:2] == b"\xff\xd8" else len(admitted)
    while position + 4 <= len(admitted):
        _, marker, length = struct.unpack_from(">BBH", admitted, position)
        if marker in _FRAMES:
            return bool(marker != _PROGRESSIVE)
        position += 2 + length
    return False


def open_jpeg(data: bytes) -> Image.Image:
    segments, _ = _segments(data)
    frame = next((segment for segment in segments if segment[1] in _FRAMES), b"")
    if frame and (name := _unread_variant(frame)):
        raise Refusal(f"the file is {name}, which is not supported; save it as an 8-bit baseline JPEG or a PNG")
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    assert isinstance(image, JpegImagePlugin.JpegImageFile)
    is_converted = "jfif" in image.info or image.info.get("adobe_transform")
    if frame[1] == _LOSSLESS and image.mode != "L" and is_converted:
        raise Refusal("the file is a lossless JPEG in YCbCr, which is not supported; save it as a PNG")
    if frame[1] not in _HUFFMAN_FRAMES:
        image.info["rare_coding"] = True
        image.decodermaxblock = len(data)  # the arithmetic decoder cannot wait for more
    return image


def is_quick_jpeg(image: Image.Image) -> bool:
    """Whether a GPU's hardware decoder takes it."""
    return is_usual_jpeg(image) and "progressive" not in image.info


def is_usual_jpeg(image: Image.Image) -> bool:
    """Whether DALI decodes it."""
    return is_jpeg(image) and "rare_coding" not in image.info and _usual_colours(image)


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def is_ended(data: bytes | memoryview) -> bool:
    return data[-2:] == _END


def whole_jpeg(data: bytes, image: Image.Image) -> tuple[bytes, bool]:
    """The file closed by an end marker, and whether its first picture had one. Refuses a file that lacks pixels."""
    _, position = _segments(data)
    single_scan = "progressive" not in image.info and data[position + 4] == len(image.getbands())
    while True:
        found = _MARKER.search(data, position + 2 + int.from_bytes(data[position + 2 : position + 4]))
        position = found.start() if found else len(data)
        if found and found[0] == _END:
            return data[: data.rfind(_END) + 2], True
        if not found or single_scan or found[0][1] not in _BETWEEN_SCANS:
            break
    # Given zeros, libjpeg makes pixels of them, and given any marker it paints the rest gray; so it gets neither.
    scan = data[:position].rstrip(b"\0")
    scan += b"\0" if scan.endswith(b"\xff") and len(scan) < position else b""
    look_ahead = b"\xff\0" * min(_LOOK_AHEAD_BYTES, len(data) - len(scan))
    try:
        Image.frombytes(image.mode, image.size, scan + look_ahead, "jpeg", image.mode, "")
    except ValueError:
        if is_ended(data):  # so the marker was damage, which libjpeg may get past
            return data, True
        raise Refusal("the JPEG file is cut short: its end marker is missing") from None
    return scan + _END, False


def jpeg_for_dali(data: bytes, orientation: int) -> bytes:
    """Pillow and DALI read odd EXIF and XMP blocks differently. One plain tag keeps size and pixels in step."""
    segments, scan_start = _segments(data)
    header = [segment for segment in segments if segment[1] != _APP1]
    if len(header) == len(segments):
        return data
    if orientation != 1:
        exif = b"Exif\0\0MM" + struct.pack(">HIHHHIHHI", 42, 8, 1, ExifTags.Base.Orientation, 3, 1, orientation, 0, 0)
        header.insert(0, struct.pack(">BBH", 0xFF, _APP1, len(exif) + 2) + exif)
    return b"".join([data[:2], *header, memoryview(data)[scan_start:]])


def with_tables(data: bytes) -> bytes:
    """A webcam's frames leave out the standard Huffman tables."""
    segments, scan_start = _segments(data)
    if any(segment[1] == _HUFFMAN_TABLES for segment in segments):
        return data
    return b"".join([data[:scan_start], _standard_tables(), memoryview(data)[scan_start:]])


@functools.cache
def _standard_tables() -> bytes:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    return b"".join(segment for segment in _segments(file.getvalue())[0] if segment[1] == _HUFFMAN_TABLES)


def _unread_variant(frame: bytes) -> str | None:
    bits, height, _, bands = struct.unpack_from(">BHHB", frame, 4)
    if frame[1] in _UNREAD_FRAMES:
        return f"a {_UNREAD_FRAMES[frame[1]]}"
    if bits != 8:
        return f"a {bits}-bit {'lossless ' if frame[1] == _LOSSLESS else ''}JPEG"
    if bands not in (1, 3, 4):
        return f"a {bands}-band JPEG"
    if not height:
        return "a JPEG that states its height after its pixels"
    for factors in zip(*(divmod(sampling, 16) for sampling in frame[11::3]), strict=True):
        if any(max(factors) % factor for factor in factors):
            return "a JPEG with fractional subsampling"
    return None


def _usual_colours(jpeg: Any) -> bool:
    """The hardware decoder silently garbles RGB-coded files, and gray ones that claim to be subsampled."""
    sampling = [(across, down) for _, across, down, _ in jpeg.layer]
    if jpeg.mode == "L":
        return sampling == [(1, 1)]
    rgb_coded = jpeg.info.get("adobe_transform") == 0 or bytes(layer[0] for layer in jpeg.layer) == b"RGB"
    return not rgb_coded and sampling[1:] == [(1, 1)] * 2 and sampling[0] in ((1, 1), (2, 1), (1, 2), (2, 2))


def _segments(data: bytes) -> tuple[list[bytes], int]:
    """The header's segments, and the offset of the first scan."""
    segments: list[bytes] = []
    position = 2
    while found := _MARKER.search(data, position):
        start, marker = found.start(), found[0][1]
        if marker == _START_OF_SCAN:
            return segments, start
        position = found.end()
        if marker not in (0xD8, 0xD9):  # which have no length
            position += int.from_bytes(data[position : position + 2])
            segments.append(data[start:position])
    raise EOFError("it ends within its header")
