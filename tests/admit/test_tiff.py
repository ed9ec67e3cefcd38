"""TIFF's layouts, as tifffile and OpenCV write them: the right pixels, or a refusal that names the layout."""

import io
import itertools

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, TiffImagePlugin

from dalidet.admit import Refusal
from dalidet.admit.images import admit_image, opened, read_rgb, upright_rgb
from dalidet.admit.masks import admit_mask
from dalidet.admit.shrink import shrunk
from dalidet.client.report.drawing import draw
from dalidet.client.runs.thumbnails import make_thumbnail
from dalidet.client.verification.references.reference import decode
from dalidet.detections import Detections
from dalidet.loader.values import _file, as_sample
from tests.support.samples import encode, picture

RGB = np.asarray(picture(37, 45))  # no side is a whole number of tiles, strips or bytes
GRAY = RGB[..., 1]
GRAYS = np.dstack([GRAY] * 3)
COLOURS = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16)
SAME_SIZE = {"edges": None, "resize": "stretch", "canvas_hw": GRAY.shape, "antialias": False}


def tiff(pixels, bits=None, planar=False, **options):
    """With `bits`, the 8-bit pixels are stretched to that depth."""
    if bits:
        pixels = np.round(pixels / 255 * (2**bits - 1)).astype({1: bool}.get(bits, "u1" if bits <= 8 else "u2"))
        options |= {} if bits in (1, 8, 16) else {"bitspersample": bits}
    if pixels.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
    file = io.BytesIO()
    stored = np.moveaxis(pixels, 2, 0) if planar else pixels
    if "bitspersample" in options:
        chunks = packed(stored if planar else [stored], options["bitspersample"], options.get("tile"))
        tifffile.imwrite(file, chunks, shape=stored.shape, dtype=stored.dtype, rowsperstrip=16, **options)
    else:
        tifffile.imwrite(file, stored, rowsperstrip=16, **options)
    return file.getvalue()


def packed(planes, bits, tile):
    """Strips or tiles of 16 rows. tifffile packs bits only with an imagecodecs that needs NumPy 2."""
    for plane in map(np.atleast_3d, planes):
        if tile:
            plane = np.pad(plane, [(0, -side % 16) for side in plane.shape[:2]] + [(0, 0)])
        step = 16 if tile else plane.shape[1]
        for top, left in itertools.product(range(0, len(plane), 16), range(0, plane.shape[1], step)):
            digits = plane[top : top + 16, left : left + step, :, None] >> np.arange(bits)[::-1] & 1
            yield np.packbits(digits.reshape(len(digits), -1), axis=1).tobytes()


def admitted(file):
    return admit_image(file, max_file_bytes=2**27, max_pixels=2**28)


def by_the_server(file):
    return cv2.imdecode(np.frombuffer(admitted(file).data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def by_the_lane(file):
    with opened(file, 2**28) as image:
        return shrunk(image, SAME_SIZE)[0]


def drawn(file):
    return draw(file, Detections.empty())


def apart(found, expected):
    return np.abs(np.asarray(found, float) - expected)


def with_extra(pixels, *kinds):
    bands = [np.full_like(GRAY, 255) if kind == "assocalpha" else GRAY[::-1] for kind in kinds]
    return np.dstack([pixels, *bands])


# The stored pixels, the picture that they stand for, the depths that must be read, and how to write them.
LAYOUTS = {
    "gray": (GRAY, GRAYS, (1, 2, 4, 8, 12, 16), {"photometric": "minisblack"}),
    "min-is-white": (255 - GRAY, GRAYS, (1, 2, 4, 8, 16), {"photometric": "miniswhite"}),
    "RGB": (RGB, RGB, (8, 16), {"photometric": "rgb"}),
    "CMYK": (np.dstack([255 - RGB, 0 * GRAY]), RGB, (8, 16), {"photometric": "separated"}),
    "YCbCr": (np.asarray(picture(37, 45).convert("YCbCr")), RGB, (8,), {"photometric": "ycbcr", "subsampling": (1, 1)}),
    **{
        f"{name} with {kind}": (with_extra(stored, kind), seen, depths, {"photometric": name, "extrasamples": [kind]})
        for name, stored, seen, depths, kinds in [
            ("rgb", RGB, RGB, (8, 16), ("unspecified", "assocalpha", "unassalpha")),
            ("minisblack", GRAY, GRAYS, (8,), ("assocalpha", "unassalpha")),
        ]
        for kind in kinds
    },
}
PACKINGS = [{}, {"compression": "lzw"}, {"compression": "zlib", "predictor": True}, {"compression": "packbits"}]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_decoded_rightly_or_refused_by_name(name):
    stored, seen, readable, options = LAYOUTS[name]
    planes = [False, True][: stored.ndim - 1]
    for case in itertools.product((1, 2, 4, 8, 10, 12, 14, 16), planes, (None, (16, 16)), PACKINGS, "<>"):
        bits, planar, tile, packing, order = case
        if (bits % 8 and packing) or (bits == 1 and stored.ndim == 3):  # which tifffile does not write
            continue
        file = tiff(stored, bits, planar, tile=tile, byteorder=order, **packing, **options)
        expected = np.round(seen / 255 * (2**bits - 1)) * 255 / (2**bits - 1)
        for read in (by_the_server, by_the_lane):
            try:
                # YCbCr is rounded on the way in and on the way out.
                assert apart(read(file), expected).max() <= (3 if name == "YCbCr" else 1), case
            except Refusal as refusal:
                assert f"TIFF with {bits}-bit samples" in str(refusal), case
                assert bits not in readable or (order == ">" and (bits == 12 or name == "min-is-white")), case


@pytest.mark.parametrize("bits", [4, 12])
def test_tifffile_reads_the_packed_samples_back(bits):
    for tile in (None, (16, 16)):
        stored = tifffile.imread(io.BytesIO(tiff(GRAY, bits, tile=tile)))
        np.testing.assert_array_equal(stored, np.round(GRAY / 255 * (2**bits - 1)))


@pytest.mark.parametrize("compression", [1, 5, 8, 32773])
@pytest.mark.parametrize("pixels", [GRAY, RGB, np.dstack([RGB, np.full_like(GRAY, 255)])], ids=["gray", "BGR", "BGRA"])
def test_opencvs_files_are_read_as_it_reads_them(pixels, compression):
    for deep in (pixels, pixels.astype(np.uint16) * 257):
        file = cv2.imencode(".tif", deep, [cv2.IMWRITE_TIFF_COMPRESSION, compression])[1]
        assert not apart(read_rgb(file.tobytes()), cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1]).any()


@pytest.mark.parametrize("scale", [257, 1])
def test_a_palette_of_16_or_8_bits(scale):
    file = tiff(GRAY, photometric="palette", colormap=COLOURS * scale)
    assert not apart(by_the_server(file), COLOURS.T[GRAY]).any()


def test_lab_gives_the_colours_of_its_definition():
    to_xyz = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])  # sRGB under D50
    xyz = np.where(RGB > 10, ((RGB / 255 + 0.055) / 1.055) ** 2.4, RGB / 255 / 12.92) @ to_xyz.T / to_xyz.sum(axis=1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), 2, 0)
    stored = np.dstack([(116 * y - 16) * 2.55, 500 * (x - y), 200 * (y - z)]).round() % 256
    # Eight bits of Lab are coarser than eight of RGB; a wrong sign or white point is off by over 10.
    assert apart(by_the_server(tiff(stored.astype(np.uint8), photometric="cielab")), RGB).mean() < 3


@pytest.mark.parametrize("options", [{"compression": "jpeg"}, {"compression": "zstd"}, {"bigtiff": True}], ids=str)
def test_other_packings_give_what_tifffile_reads(options):
    file = tiff(RGB, tile=(16, 16), **options)
    assert apart(by_the_server(file), tifffile.imread(io.BytesIO(file))).mean() < 1


MISREAD_BY_PILLOW = {
    "12-bit": (tiff(GRAY, 12), GRAYS),
    "planar": (tiff(RGB, 16, planar=True, photometric="rgb"), RGB),
    "min-is-white": (tiff(255 - GRAY, 16, photometric="miniswhite"), GRAYS),
    "turned": (tiff(np.rot90(GRAY), 12, extratags=[(274, "H", 1, 6)]), GRAYS),
}


@pytest.mark.parametrize("name", MISREAD_BY_PILLOW)
def test_every_path_sees_the_same_picture(name):
    file, expected = MISREAD_BY_PILLOW[name]
    for read in (by_the_server, by_the_lane, decode, drawn, lambda file: upright_rgb(Image.open(io.BytesIO(file)))):
        assert apart(read(file), expected).max() <= 1
    thumbnail = Image.open(io.BytesIO(make_thumbnail(file).jpeg))
    assert apart(thumbnail, Image.open(io.BytesIO(encode(Image.fromarray(expected), "JPEG", quality=80)))).mean() < 1


def test_the_loader_refuses_an_image_that_pillow_has_already_garbled():
    image = Image.open(io.BytesIO(MISREAD_BY_PILLOW["planar"][0]))
    image.load()
    assert "Pillow has already decoded a 3-band planar TIFF" in as_sample((image, np.zeros((0, 5))), "a").problem


def test_a_later_page_that_the_caller_opened_is_read_and_pillow_is_left_as_it_was(tmp_path):
    pages = np.moveaxis([RGB[::-1], RGB], 3, 1).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", pages, photometric="rgb", planarconfig="separate")
    with Image.open(tmp_path / "a.tif") as image:
        image.seek(1)
        assert not apart(upright_rgb(image), RGB).any()
    assert TiffImagePlugin.READ_LIBTIFF is False


def test_a_picture_over_pillows_limit_is_verified_and_shown(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for file in (MISREAD_BY_PILLOW["planar"][0], encode(Image.fromarray(RGB), "JPEG")):
        assert decode(file).size == (45, 37) == make_thumbnail(file)[1::-1]


def behind_a_thumbnail(*tags):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1, subifds=1, extratags=tags)
        writer.write(GRAY.astype(np.uint16))
    return file.getvalue()


DNG_VERSION = (50706, "B", 4, (1, 4, 0, 0))
REFUSED = {
    r"4-band TIFF with 8-bit samples \(gray\)": tiff(np.dstack([RGB, GRAY]), photometric="minisblack"),
    "3-band planar TIFF": tiff(RGB, planar=True, photometric="minisblack", compression="lzw"),
    "13-band TIFF with 16-bit samples": tiff(np.dstack([GRAY] * 13), 16, photometric="minisblack"),
    "8-bit signed samples": tiff(GRAY.astype(np.int8)),
    "16-bit signed samples": tiff(GRAY.astype(np.int16)),
    "32-bit samples": tiff(GRAY.astype(np.uint32)),
    "16-bit floating-point": tiff(GRAY.astype(np.float16)),
    "1-band TIFF with 32-bit floating-point": tiff(GRAY.astype(np.float32)),
    "3-band TIFF with 32-bit floating-point": tiff(RGB.astype(np.float32), photometric="rgb"),
    "64-bit complex": tiff(GRAY.astype(np.complex64)),
    r"planar TIFF with 8-bit samples \(Lab\)": tiff(RGB, planar=True, photometric="cielab"),
    "ICC Lab": tiff(RGB, photometric="icclab"),
    "WebP compression": tiff(RGB, compression="webp"),
    "JPEG 2000 compression": tiff(RGB, compression="jpeg2000"),
    "and a predictor": tiff(RGB, compression="packbits", predictor=True),
    "big-endian BigTIFF": tiff(RGB, bigtiff=True, byteorder=">"),
    r"raw image \(DNG\)": behind_a_thumbnail(DNG_VERSION),
    r"camera's raw image \(DNG\)": tiff(GRAY, 16, photometric="cfa", extratags=[DNG_VERSION]),
    "begins with a thumbnail": behind_a_thumbnail(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_sound_file_is_refused_by_its_name(name):
    for read in (admitted, by_the_lane, decode):
        with pytest.raises(Refusal, match=name) as refusal:
            read(REFUSED[name])
        assert "damaged" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File Read")
@pytest.mark.parametrize("file", [MISREAD_BY_PILLOW["planar"][0], encode(picture(), "TIFF", compression="tiff_lzw")])
def test_a_cut_file_is_not_blamed_on_its_layout(file):
    for length in (6, 30, 100, len(file) // 2, len(file) - 20):
        with pytest.raises(Refusal, match="the TIFF file is cut short"):
            admitted(file[:length])


def test_a_strip_whose_length_is_overstated_is_read():
    file = io.BytesIO(encode(Image.fromarray(RGB), "TIFF"))
    with tifffile.TiffFile(file) as editor:
        editor.pages[0].tags["StripByteCounts"].overwrite(RGB.size + 1000)
    assert not apart(by_the_server(file.getvalue()), RGB).any()


IDS = GRAY % 13
MASKS = {
    "4-bit": tiff(IDS, bitspersample=4),
    "12-bit": tiff(IDS.astype(np.uint16), bitspersample=12),
    "tiled": tiff(IDS.astype(np.uint16), tile=(16, 16), byteorder=">"),
    "planar": tiff(np.dstack([IDS] * 3), planar=True, photometric="rgb"),
    "palette": tiff(IDS, photometric="palette", colormap=COLOURS * 257),
    "PGM up to 12": b"P5 45 37 12\n" + IDS.tobytes(),
    "PGM up to 1000": b"P5 45 37 1000\n" + IDS.astype(">u2").tobytes(),
    **{
        f"{order}{kind} {compression}": tiff(IDS.astype(kind), byteorder=order, compression=compression)
        for kind, order, compression in itertools.product(("i1", "i2", "i4"), "<>", (None, "lzw"))
    },
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_its_stored_ids(name):
    np.testing.assert_array_equal(admit_mask(MASKS[name], IDS.shape, 2**20)[..., 0], IDS)


@pytest.mark.parametrize("name", ["4-bit", "palette", "PGM up to 12"])
def test_a_pillow_image_given_to_the_loader_keeps_its_ids(name):
    file = _file("mask.png", Image.open(io.BytesIO(MASKS[name])))
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(file)), IDS)


BAD_MASKS = {
    "no whole PNG": b"<html>",
    "a lossy format": encode(Image.fromarray(IDS), "JPEG"),
    "min-is-white": tiff(IDS, photometric="miniswhite"),
    "JPEG compression": tiff(IDS, compression="jpeg"),
    "3-band TIFF with 16-bit": tiff(np.dstack([IDS] * 3).astype(np.uint16), photometric="rgb"),
    "several bands of 16 bits": cv2.imencode(".png", np.dstack([IDS] * 3).astype(np.uint16))[1].tobytes(),
    "64-bit signed": tiff(IDS.astype(np.int64)),
    "from 0 to 65535": tiff(IDS.astype(np.int8) - 1),
}


@pytest.mark.parametrize("cause", BAD_MASKS)
def test_a_mask_whose_ids_are_uncertain_is_refused(cause):
    with pytest.raises(Refusal, match=cause):
        admit_mask(BAD_MASKS[cause], IDS.shape, 2**20)
