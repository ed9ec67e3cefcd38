"""Admits an image file. Usual files pass on their headers alone; rare ones are decoded here and rewritten."""

import contextlib
import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from . import QUICK_JPEG_PIXELS, Refusal, check_length
from .formats.jpeg import (
    admit_plain_jpeg,
    is_ended,
    is_jpeg,
    is_usual_jpeg,
    jpeg_for_dali,
    open_jpeg,
    whole_jpeg,
    with_tables,
)
from .formats.kinds import kind_of, open_as
from .formats.scan import safe_on_gpu
from .formats.tiff import LEVELS, check_range, corrected, is_usual_tiff

_UNSUPPORTED = re.compile("unsupported|not supported|no decoding plugin", re.IGNORECASE)  # as the decoders say it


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
    with opened(data, max_pixels) as image:
        if is_jpeg(image):
            return _admit_jpeg(data, image)
        if image.format in _IS_USUAL and _IS_USUAL[image.format](data, image):
            return AdmittedImage(data, (image.height, image.width))
        return _rewrite(open_as("PNG", data) if image.format == "PNG" else image)  # a verified PNG is used up


def for_gpu(admitted: AdmittedImage, max_pixels: int) -> AdmittedImage:
    """A JPEG that a GPU might leave unfinished is decoded here, unless all that it lacks is the standard tables."""
    if safe_on_gpu([admitted.data])[0]:
        return admitted
    with opened(admitted.data, max_pixels) as image:
        completed = with_tables(admitted.data)
        if completed is not admitted.data and safe_on_gpu([completed])[0]:
            return AdmittedImage(completed, admitted.size_hw)
        return _rewrite(decodable(admitted.data, image))


def readmitted(file: bytes) -> bytes:
    """As `for_gpu`, in a step after `admit`. A caller can skip `admit`, and an earlier build's has no such check."""
    return for_gpu(AdmittedImage(file, (0, 0)), QUICK_JPEG_PIXELS["gpu"]).data


def read_rgb(data: bytes) -> Image.Image:
    """The picture that the server sees in a file, of any size. Raises `Refusal` as the server would."""
    with opened(data, math.inf) as image:
        return upright_rgb(decodable(data, image))


@contextlib.contextmanager
def opened(data: bytes, max_pixels: float) -> Iterator[Image.Image]:
    """The picture, not yet decoded. What Pillow raises in the block becomes a refusal."""
    kind = kind_of(data)
    try:
        image = open_as(kind, data)
        if image.width * image.height > max_pixels:
            raise Refusal(
                f"the image has {image.width} x {image.height} pixels and the limit (max_pixels) is {max_pixels:,}"
            )
        check_range(image)
        yield image
    except (Refusal, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Refusal(f"the {kind} file is cut short or its header is damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Refusal(f"the {kind} image passes Pillow's limit (MAX_IMAGE_PIXELS): {error}") from None
    except Exception as error:  # Pillow's parsers raise many types on bad bytes
        fault = "is of a variant that cannot be read" if _UNSUPPORTED.search(str(error)) else "is cut short or damaged"
        raise Refusal(f"the {kind} file {fault}: {str(error).strip()}") from None


def decodable(data: bytes, image: Image.Image) -> Image.Image:
    """The opened picture, to be decoded here. Pillow by itself would make up the rest of a cut JPEG with a trailer."""
    return open_jpeg(whole_jpeg(data, image)[0]) if is_jpeg(image) else image


def upright_rgb(image: Image.Image) -> Image.Image:
    """The first frame as 8-bit RGB, turned upright. Alpha is dropped, and deeper gray is scaled, not clipped."""
    check_range(image)
    image = corrected(image)  # the loader's caller may have opened it
    return to_rgb(ImageOps.exif_transpose(image), image.format)


def to_rgb(image: Image.Image, kind: str | None) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and kind == "PPM"):
        black, white = image.info.get(LEVELS, (0, 2**16 - 1))
        levels = (np.asarray(image) >> (max(black, white).bit_length() - 8)).astype(np.uint8)
        image = Image.fromarray(~levels if black else levels)
    elif image.mode in ("I", "F"):
        raise Refusal("the image has signed or 32-bit samples, whose range is unknown; save it as 8 or 16 bits")
    elif image.mode == "La":
        image = image.convert("LA")
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _rewrite(image: Image.Image) -> AdmittedImage:
    rgb = upright_rgb(image)
    return AdmittedImage(as_bitmap(rgb), (rgb.height, rgb.width))


def as_bitmap(rgb: Image.Image) -> bytes:
    file = io.BytesIO()
    rgb.save(file, "BMP")
    return file.getvalue()


def ppm_header(height: int, width: int) -> bytes:
    """The bytes of an RGB array follow it as they are, so this is the quickest file to make of one."""
    return b"P6\n%d %d\n255\n" % (width, height)


def orientation_of(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def _admit_jpeg(data: bytes, image: Image.Image) -> AdmittedImage:
    whole, had_end = (data, True) if is_ended(data) else whole_jpeg(data, image)  # which takes a millisecond for 2 MB
    if not had_end or not is_usual_jpeg(image):
        return _rewrite(open_jpeg(whole))
    orientation = orientation_of(image)
    return AdmittedImage(jpeg_for_dali(whole, orientation), image.size if orientation >= 5 else image.size[::-1])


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


def _usual_ppm(data: bytes, image: Image.Image) -> bool:
    header = ppm_header(image.height, image.width)
    return data.startswith(header) and len(data) == len(header) + 3 * image.width * image.height


_IS_USUAL: dict[str, Callable[[bytes, Image.Image], bool]] = {
    "PNG": _usual_png,
    "WEBP": _usual_webp,
    "BMP": _usual_bmp,
    "PPM": _usual_ppm,
    "TIFF": is_usual_tiff,
}
