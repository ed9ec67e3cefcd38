"""TIFF's layouts: which are refused, and what Pillow must be told to decode the others rightly."""

import io
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImagePalette, TiffImagePlugin
from PIL.TiffImagePlugin import TiffImageFile

from .. import Refusal

LEVELS = "dalidet_levels"  # in a 16-bit gray image's `info`: the values of black and of white

MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
_COLOURS = {  # the name, and the bands without extra samples
    MIN_IS_WHITE: ("min-is-white", 1),
    MIN_IS_BLACK: ("gray", 1),
    RGB: ("RGB", 3),
    PALETTE: ("palette", 1),
    CMYK: ("CMYK", 4),
    YCBCR: ("YCbCr", 3),
    LAB: ("Lab", 3),
}
_OTHER_COLOURS = {4: "transparency mask", 9: "ICC Lab", 10: "ITU Lab", 32844: "LogL", 32845: "LogLuv"}
_SENSOR_COLOURS = (32803, 34892)  # a colour filter array, and linear raw
UNSIGNED, SIGNED = 1, 2
_NUMBERS = {UNSIGNED: "", SIGNED: " signed", 3: " floating-point", 5: " complex", 6: " complex"}

_NONE, _PACKBITS = 1, 32773
LOSSY = {6, 7}  # JPEG, old and new
_PREDICTING = {5, 8, 32946, 34925, 50000}  # LZW, Deflate twice, LZMA, Zstandard
_COMPRESSIONS = {_NONE, 2, 3, 4, 32771, _PACKBITS, 32809, *LOSSY, *_PREDICTING}
_OTHER_COMPRESSIONS = {
    **dict.fromkeys((33003, 33004, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    34887: "LERC",
    34933: "PNG",
    50001: "WebP",
}
_IMAGE_DEPTH = 32997
_ADVICE = "save it as 8-bit or 16-bit gray or RGB"
_Tag = ExifTags.Base
_OPENING = threading.Lock()  # Pillow's choice of reader holds for the whole process
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_OPENING.acquire, after_in_parent=_OPENING.release, after_in_child=_OPENING.release)


@dataclass(frozen=True)
class Layout:
    colours: int | None
    bands: int
    bits: int
    numbers: int
    planar: bool
    compression: int
    predictor: int

    @classmethod
    def of(cls, tags: Mapping[int, Any]) -> Self:
        compression, bands = tags.get(_Tag.Compression, _NONE), tags.get(_Tag.SamplesPerPixel, 1)
        return cls(
            colours=tags.get(_Tag.PhotometricInterpretation),
            bands=bands,
            bits=tags.get(_Tag.BitsPerSample, (1,))[0],
            numbers=tags.get(_Tag.SampleFormat, (UNSIGNED,))[0],
            planar=tags.get(_Tag.PlanarConfiguration) == 2,
            compression=compression,
            predictor=1 if compression == _NONE else tags.get(_Tag.Predictor, 1),
        )

    @property
    def needs_libtiff(self) -> bool:
        """Pillow's own reader, which takes uncompressed files, garbles most planar ones and ignores subsampling."""
        return self.compression == _NONE and (self.planar or self.colours == YCBCR)

    def __str__(self) -> str:
        colours = _COLOURS[self.colours][0] if self.colours in _COLOURS else _OTHER_COLOURS.get(self.colours or 0)
        return (
            f"a {self.bands}-band{' planar' if self.planar else ''} TIFF with {self.bits}-bit"
            f"{_NUMBERS.get(self.numbers, ' untyped')} samples ({colours or 'colours not stated'})"
        )


def open_tiff(data: bytes) -> Image.Image:
    tags = _first_directory(data)
    if data.startswith(b"CR\x02", 8):
        raise Refusal("the file is a camera's raw image (CR2), which is not supported; export it as JPEG")
    try:
        _check(tags)
        image = _open(data, libtiff=Layout.of(tags).needs_libtiff)
    except (Refusal, SyntaxError) as error:
        if tags.next < 0:
            raise EOFError("its directory is incomplete") from None
        if isinstance(error, Refusal):
            raise
        raise Refusal(f"{Layout.of(tags)} is not supported; {_ADVICE}") from None  # Pillow does not know it
    return corrected(image)


def corrected(image: Image.Image) -> Image.Image:
    """Returns a TIFF that Pillow has opened, set to decode rightly, or refuses it. Other images are left alone."""
    if not isinstance(image, TiffImageFile):
        return image
    _check(image.tag_v2)
    layout = Layout.of(image.tag_v2)
    if layout.needs_libtiff and not image.use_load_libtiff:
        if image.tile and image.fp:
            image.fp.seek(0)
            image = _open(image.fp.read(), libtiff=True, frame=image.tell())
        elif (layout.colours, layout.bands, layout.bits) != (RGB, 3, 8):
            raise Refusal(f"Pillow has already decoded {layout}, which it may garble; pass the file's bytes or path")
    if image.use_load_libtiff and image.tile and image.mode == "I":  # libtiff has already put the bytes in order
        rawmode = f"I;{layout.bits}N{'S' if layout.numbers == SIGNED else ''}"
        image.tile = [tile._replace(args=(rawmode, *tuple(tile.args or ())[1:])) for tile in image.tile]
    if image.mode.startswith("I;16"):  # Pillow neither scales nor inverts these
        white = 2**layout.bits - 1
        image.info[LEVELS] = (white, 0) if layout.colours == MIN_IS_WHITE else (0, white)
    if image.tile and layout.colours == PALETTE and max(colours := image.tag_v2[_Tag.ColorMap]) < 256:
        image.palette = ImagePalette.raw("RGB;L", bytes(colours))  # 8 bits where 16 belong, which libtiff allows
    return image


def check_range(image: Image.Image) -> None:
    """For a picture; a mask may have any whole numbers."""
    layout = Layout.of(image.tag_v2) if isinstance(image, TiffImageFile) else None
    if layout and (layout.numbers != UNSIGNED or layout.bits > 16):
        raise Refusal(f"the file is {layout}; signed or 32-bit samples have no known range, so {_ADVICE}")


def is_usual_tiff(data: bytes, image: Any) -> bool:
    """Whether DALI decodes it."""
    tags = image.tag_v2
    layout = Layout.of(tags)
    return (
        (layout.colours, layout.bands, layout.bits, layout.planar) == (RGB, 3, 8, False)
        and image.mode == "RGB"
        and _Tag.StripByteCounts in tags
        and _Tag.TileWidth not in tags
        and tags.get(_Tag.FillOrder, 1) == image.getexif().get(_Tag.Orientation, 1) == 1
        and layout.compression in (_NONE, 5, 8, _PACKBITS)
        and data[:4] in (b"II*\0", b"MM\0*")  # not BigTIFF
        and bool(np.max(np.add(tags[_Tag.StripOffsets], tags[_Tag.StripByteCounts])) <= len(data))
    )


def _first_directory(data: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Pillow opens no file whose layout it does not know, and gives no reason."""
    if data.startswith(b"MM\0+"):
        raise Refusal("a big-endian BigTIFF is not supported; save it as a little-endian one")
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data.startswith(b"II+") else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.next = -1  # stays so if the directory is cut short
    tags.load(file)
    has_pixels = _Tag.StripOffsets in tags or _Tag.TileOffsets in tags
    if not (has_pixels and _Tag.ImageWidth in tags and _Tag.ImageLength in tags):
        raise EOFError("its directory is incomplete")
    return tags


def _check(tags: TiffImagePlugin.ImageFileDirectory_v2) -> None:
    layout = Layout.of(tags)
    reduced = tags.get(_Tag.NewSubfileType, 0) & 1
    if layout.colours in _SENSOR_COLOURS or (_Tag.DNGVersion in tags and (reduced or _Tag.SubIFDs in tags)):
        kind = "DNG" if _Tag.DNGVersion in tags else "TIFF"
        raise Refusal(f"the file is a camera's raw image ({kind}), which is not supported; export it as JPEG")
    if reduced and (tags.next or _Tag.SubIFDs in tags):
        raise Refusal("the TIFF begins with a thumbnail, as a camera's raw image does; export the full picture")
    if (feature := _unsupported(tags, layout)) is not None:
        raise Refusal(f"{layout}{feature} is not supported; {_ADVICE}")


def _unsupported(tags: Mapping[int, Any], layout: Layout) -> str | None:
    """None for a supported layout; otherwise the words, if any, that its name lacks."""
    if layout.colours not in _COLOURS:
        return None if layout.colours is None and (layout.bits == 1 or layout.compression == 6) else ""
    extra = tags.get(_Tag.ExtraSamples, ())
    has_alpha = layout.bands == 2 and any(extra)
    if _COLOURS[layout.colours][1] == 1 < layout.bands and not has_alpha:  # nothing says which bands are the picture
        return ""
    if layout.planar and (layout.colours == LAB or (len(extra) > 1 and any(extra))):
        return ""
    odd_jpeg = layout.compression in LOSSY and (layout.bits != 8 or layout.colours in (PALETTE, LAB))
    if layout.compression not in _COMPRESSIONS or odd_jpeg:
        name = "JPEG" if layout.compression in LOSSY else _OTHER_COMPRESSIONS.get(layout.compression)
        return f" and {name or f'type {layout.compression}'} compression"
    if layout.predictor != 1 and not (layout.compression in _PREDICTING and layout.bits % 8 == 0):
        return " and a predictor"
    if layout.colours == CMYK and tags.get(_Tag.InkSet, 1) != 1:
        return " in other inks"
    if tags.get(_IMAGE_DEPTH, 1) != 1:
        return " that holds a volume"
    if 0 in tags.get(_Tag.TileOffsets, tags.get(_Tag.StripOffsets, ())):
        return " that is sparse"
    return None


def _open(data: bytes, *, libtiff: bool, frame: int = 0) -> TiffImageFile:
    """Unless `libtiff`, Pillow hands only compressed files to that library."""
    with _OPENING:
        usual = TiffImagePlugin.READ_LIBTIFF
        TiffImagePlugin.READ_LIBTIFF = usual or libtiff
        try:
            image = TiffImageFile(io.BytesIO(data))
            image.seek(frame)
            return image
        finally:
            TiffImagePlugin.READ_LIBTIFF = usual
