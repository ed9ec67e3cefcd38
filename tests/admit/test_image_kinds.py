"""HEIC, JPEG's rarer codings and endings, and the formats that Pillow and OpenCV both read."""

import io
import struct
import sys

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from dalidet.admit import Refusal
from dalidet.admit.images import opened, orientation_of, read_rgb
from dalidet.admit.lane import SlowLane
from dalidet.admit.samples import stack_files
from dalidet.data.shards.keys import is_image
from tests.admit.test_images import STORED, assert_pixels
from tests.admit.test_tiff import MISREAD_BY_PILLOW, admitted, apart, by_the_server
from tests.support.samples import encode, jpeg, picture

RGB = np.array(picture())
RGB[:9] = 255  # which rounding may take past the largest level
GRAY = np.ascontiguousarray(RGB[..., 1])
DEEP = RGB.astype(np.uint16) * 257
LOSSLESS = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def by_opencv(file):
    return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def opencvs(ending, pixels, *options):
    return cv2.imencode(ending, pixels[..., ::-1] if pixels.ndim == 3 else pixels, options)[1].tobytes()


def heic(mode, *frames, **options):
    container, file = pillow_heif.HeifFile(), io.BytesIO()
    for frame in frames:
        container.add_frombytes(mode, frame.shape[1::-1], frame.tobytes())
    container.save(file, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


def turned_heic(orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(RGB).transpose(STORED[orientation]) if orientation in STORED else RGB
    return heic("RGB", np.asarray(stored), exif=exif.tobytes(), **LOSSLESS, **options)


@pytest.fixture
def lane(monkeypatch):
    """One to which every picture here is large, and which keeps its size."""
    monkeypatch.setattr("dalidet.admit.lane.QUICK_PIXELS", 100)
    resizing = {"edges": None, "resize": "stretch", "canvas_hw": GRAY.shape, "antialias": False}
    lane = SlowLane({"max_file_bytes": 2**27, "max_pixels": 2**28, "quick_jpeg_pixels": 100, "preprocessing": resizing})
    yield lane
    lane.close()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(orientation, lane):
    file = turned_heic(orientation)
    assert admitted(file).size_hw == lane.admit(file).size_hw == GRAY.shape
    for found in (by_the_server(file), by_opencv(lane.admit(file).data), read_rgb(file)):
        assert not apart(found, RGB).any()
    with opened(file, 2**28) as image:
        assert (image.size, orientation_of(image)) == ((120, 90), 1)


HEICS = {
    "10-bit": lambda: (heic("RGB;16", DEEP, **LOSSLESS), RGB),
    "10-bit gray": lambda: (heic("I;16", DEEP[..., 1], quality=-1), GRAY[..., None]),
    "the second is primary": lambda: (heic("RGB", RGB[::-1, :64], RGB, primary_index=1, **LOSSLESS), RGB),
    "tiles and a thumbnail": lambda: (turned_heic(6, tile_size=64, thumbnails=[64]), RGB),
    "general brand": lambda: (heic("RGB", RGB, **LOSSLESS).replace(b"ftypheix", b"ftypmif1"), RGB),
}


@pytest.mark.parametrize("name", HEICS)
def test_a_heic_gives_its_primary_image(name):
    file, expected = HEICS[name]()
    assert apart(by_the_server(file), expected).max() <= 1


def test_a_cut_heic_is_refused():
    file = heic("RGB", RGB)
    for length in (30, len(file) // 2, len(file) - 20):
        with pytest.raises(Refusal, match="the HEIC file is cut short"):
            admitted(file[:length])


def test_without_its_library_only_heic_is_refused(monkeypatch):
    file = turned_heic(1)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(Refusal, match="HEIC image, and reading it needs pillow-heif"):
        admitted(file)
    assert admitted(encode(picture(), "AVIF").replace(b"ftypavif", b"ftypmif1")).size_hw == (90, 120)


TRAILERS = {
    "a phone's notes": b"\0\0\x01\x0aImage_UTC_Data1600000000000SEFHSEFT",
    "zeros": bytes(200_000),
    "another picture": jpeg(16, 16),
    "a video": b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(20_000),
}


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("trailer", TRAILERS)
def test_a_trailer_stands_for_the_end_marker_but_not_for_pixels(trailer, options, lane):
    file, rest = encode(picture(), "JPEG", **options), TRAILERS[trailer] + b"."[: trailer != "zeros"]
    for read in (read_rgb, by_the_server, lambda file: by_opencv(lane.admit(file).data)):
        assert not apart(read(file[:-2] + rest), by_opencv(file)).any()
        with pytest.raises(Refusal, match="cut short: its end marker is missing"):
            read(file[: len(file) // 2] + rest)


def test_a_cut_frame_is_not_completed_by_the_padding_of_its_clip():
    for file in (jpeg(), encode(picture(), "JPEG", progressive=True)):
        with pytest.raises(Refusal, match="cut short"):
            admitted(stack_files([file[:-200], bytes(10**5)])[0].tobytes())


def with_frame(file, marker):
    return file.replace(b"\xff\xc0", bytes([0xFF, marker]), 1)


def arithmetic():
    """Any bytes are an arithmetic code. A comment puts them across the end of the first block that Pillow reads."""
    file = with_frame(jpeg(), 0xC9)
    length = 2**16 - file.index(b"\xff\xda") - 20
    return file[:2] + struct.pack(">HH", 0xFFFE, length) + bytes(length - 2) + file[2:]


def sun_raster(depth, coding, pixels):
    return struct.pack(">8I", 0x59A66A95, 3, 2, depth, len(pixels), coding, 0, 0) + pixels


BOTH_READ = {
    "MPO": lambda: encode(picture(), "MPO", save_all=True, append_images=[picture(seed=5)]),
    "arithmetic JPEG": arithmetic,
    "lossless JPEG": lambda: imagecodecs.jpeg8_encode(RGB, lossless=True),
    "ASCII PBM": lambda: opencvs(".pbm", GRAY // 128 * 255, cv2.IMWRITE_PXM_BINARY, 0),
    "ASCII PGM": lambda: opencvs(".pgm", GRAY, cv2.IMWRITE_PXM_BINARY, 0),
    "ASCII PPM": lambda: opencvs(".ppm", RGB, cv2.IMWRITE_PXM_BINARY, 0),
    "PPM on one line": lambda: b"P6 120 90 255 " + RGB.tobytes(),
    "PGM with a comment": lambda: b"P5\r\n# a note\r\n120\t90\r\n255\n" + GRAY.tobytes(),
    "colour PFM": lambda: opencvs(".pfm", RGB),
    "Sun raster": lambda: opencvs(".ras", RGB),
    "16-bit JPEG 2000": lambda: opencvs(".jp2", DEEP, cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000),
    "lossy 12-bit JPEG 2000": lambda: imagecodecs.jpeg2k_encode(DEEP >> 4, 60, bitspersample=12, reversible=False),
}


@pytest.mark.parametrize("name", BOTH_READ)
def test_a_picture_is_read_as_opencv_reads_it(name, lane):
    file = BOTH_READ[name]()
    for found in (by_the_server(file), by_opencv(lane.admit(file).data)):
        assert apart(found, by_opencv(file)).max() <= 1


def test_a_gray_pfm_holds_levels():
    assert not apart(by_the_server(encode(Image.fromarray(GRAY).convert("F"), "PPM")), GRAY[..., None]).any()


@pytest.mark.parametrize("brand", [b"mif1", b"miaf", b"MA1B"])
def test_an_avif_is_known_by_any_of_its_brands(brand):
    file = encode(picture(), "AVIF")
    assert not apart(by_the_server(file[:8] + brand + file[12:]), Image.open(io.BytesIO(file))).any()


REFUSED = {
    "a 12-bit JPEG": lambda: imagecodecs.jpeg8_encode(DEEP >> 4, bitspersample=12),
    "a 16-bit lossless JPEG": lambda: imagecodecs.jpeg8_encode(DEEP, lossless=True, bitspersample=16),
    "lossless JPEG in YCbCr": lambda: imagecodecs.jpeg8_encode(
        RGB, lossless=True, colorspace="ycbcr", outcolorspace="ycbcr"
    ),
    "hierarchical JPEG": lambda: with_frame(jpeg(), 0xC5),
    "JPEG-LS": lambda: imagecodecs.jpegls_encode(RGB),
    "JPEG XL": lambda: imagecodecs.jpegxl_encode(RGB),
    "5-band JPEG 2000": lambda: imagecodecs.jpeg2k_encode(np.dstack([GRAY] * 5)),
    "JPEG 2000 image with 16-bit signed": lambda: imagecodecs.jpeg2k_encode(GRAY.astype(np.int16)),
    "Radiance HDR": lambda: opencvs(".hdr", RGB),
    "PAM": lambda: opencvs(".pam", RGB),
    "PFM image has floating-point values from 0 to 1": lambda: opencvs(".pfm", np.float32([[0, 0.5, 1]])),
    "32-bit Sun raster": lambda: sun_raster(32, 1, bytes(24)),
    "run-length Sun raster": lambda: sun_raster(8, 2, bytes(8)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_sound_file_is_refused_by_its_name(name):
    with pytest.raises(Refusal, match=name) as refusal:
        admitted(bytes(REFUSED[name]()))
    assert "damaged" not in str(refusal.value)


def test_a_file_that_is_parsed_in_python_takes_the_slow_lane(lane, monkeypatch):
    monkeypatch.setattr("dalidet.admit.lane.QUICK_PIXELS", 2**22)
    files = [opencvs(".pgm", np.zeros((300, 300), np.uint8), cv2.IMWRITE_PXM_BINARY, binary) for binary in (0, 1)]
    assert [lane.takes(file) for file in files] == [True, False]


def test_the_names_of_these_files_are_images():
    assert all(is_image(f"a.{ending}") for ending in ("MPO", "heif", "HEIC", "dng", "pnm", "pbm", "pfm", "ras"))


def test_the_live_server_gives_these_pixels(detector):
    photo = jpeg()
    files = {"HEIC": (turned_heic(6), RGB), **MISREAD_BY_PILLOW}
    files |= {name: (photo[:-2] + trailer, by_opencv(photo)) for name, trailer in TRAILERS.items()}
    for name, (file, expected) in files.items():
        assert_pixels(detector, file, Image.fromarray(expected), name)
