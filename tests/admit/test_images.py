"""Image files as people have them, through the live server."""

import io
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from tritonclient.utils import InferenceServerException

from dalidet import InputError
from dalidet.admit import images
from tests.support import references
from tests.support.samples import NO_BOXES, encode, jpeg, npy, picture, png, raw_png
from tests.support.servers import executions, plain_call

# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    2: Image.FLIP_LEFT_RIGHT,
    3: Image.ROTATE_180,
    4: Image.FLIP_TOP_BOTTOM,
    5: Image.TRANSPOSE,
    6: Image.ROTATE_90,
    7: Image.TRANSVERSE,
    8: Image.ROTATE_270,
}


def assert_pixels(detector, file, expected, what=""):
    outputs = detector.preprocess(file, NO_BOXES)
    assert outputs["GEOMETRY"][:2].tolist() == [expected.height, expected.width], what
    difference = references.levels_apart(outputs["PIXELS"], references.letterbox(expected))
    # A wrong turn, channel order or bit depth is off by tens; two right JPEG decoders round differently.
    assert difference.mean() < 1, f"{what} {difference.mean():.2f}"


def turned(kind, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = picture().transpose(STORED[orientation]) if orientation in STORED else picture()
    return encode(stored, kind, exif=exif, **options)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_gives_the_upright_picture(detector, kind, orientation):
    file = turned(kind, orientation, **({"quality": 100} if kind in ("JPEG", "WEBP", "AVIF") else {}))
    expected = references.upright(file)
    assert np.abs(np.asarray(expected, float) - picture()).mean() < 4
    assert_pixels(detector, file, expected)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_photo_gives_the_boxes_of_the_upright_one(detector, orientation):
    file = turned("JPEG", orientation, quality=100, subsampling=0)
    evaluation = detector.evaluate(file, npy([[100, 10, 130, 80, 1]]))
    expected = detector.detect(encode(references.upright(file)))
    references.assert_same_detections(evaluation.detections, expected, pixels=1.5, score=0.03)
    assert evaluation.targets.tolist() == [[100, 10, 120, 80, 1]]


def with_alpha(image):
    image = image.convert("RGBA" if image.mode == "RGB" else "LA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def with_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "a note")
    return encode(picture(), pnginfo=text)


XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
RGB_16 = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in np.asarray(picture()))
FRAMES = {"save_all": True, "append_images": [picture(seed=5)]}
VARIANTS = {
    "progressive JPEG": lambda: encode(picture(), "JPEG", progressive=True),
    "gray JPEG": lambda: encode(picture().convert("L"), "JPEG"),
    "gray JPEG marked as subsampled": lambda: encode(picture().convert("L"), "JPEG", subsampling=2),
    "CMYK JPEG": lambda: encode(picture().convert("CMYK"), "JPEG"),
    "RGB-coded JPEG": lambda: encode(picture(), "JPEG", keep_rgb=True),
    "4:2:0 JPEG of odd size": lambda: encode(picture(91, 123), "JPEG", subsampling=2),
    "4:2:2 JPEG": lambda: encode(picture(), "JPEG", subsampling=1),
    "1x1 JPEG": lambda: jpeg(1, 1),
    "4000x3 JPEG": lambda: jpeg(3, 4000),
    "JPEG with bytes after its end": lambda: jpeg() + b"a phone's video\xff\xd8\xff" * 50,
    "JPEG with a second picture": lambda: encode(picture(), "MPO", **FRAMES),
    "JPEG turned by XMP alone": lambda: encode(picture(), "JPEG", xmp=XMP),
    "JPEG with broken EXIF": lambda: encode(picture(), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xffjunk"),
    "JPEG with orientation 0": lambda: turned("JPEG", 0),
    "palette PNG": lambda: encode(picture().quantize(40)),
    "palette PNG with transparency": lambda: encode(picture().quantize(16), transparency=3),
    "RGB PNG with a transparent colour": lambda: encode(picture(), transparency=(1, 2, 3)),
    "gray PNG with a transparent level": lambda: encode(picture().convert("L"), transparency=90),
    "4-bit palette PNG": lambda: encode(picture().quantize(16)),
    "1-bit PNG": lambda: encode(picture().convert("1")),
    "RGBA PNG": lambda: encode(with_alpha(picture())),
    "gray PNG with alpha": lambda: encode(with_alpha(picture().convert("L"))),
    "16-bit RGB PNG": lambda: raw_png(120, 90, 16, 2, zlib.compress(RGB_16)),
    "PNG with text": with_text,
    "PNG with bytes after its end": lambda: png() + b"more",
    "animated PNG": lambda: encode(picture(), **FRAMES),
    "lossy WebP": lambda: encode(picture(), "WEBP"),
    "lossless WebP": lambda: encode(picture(), "WEBP", lossless=True),
    "WebP with alpha": lambda: encode(with_alpha(picture()), "WEBP", lossless=True),
    "animated WebP": lambda: encode(picture(), "WEBP", **FRAMES),
    "TIFF": lambda: encode(picture(), "TIFF"),
    "LZW TIFF": lambda: encode(picture(), "TIFF", compression="tiff_lzw"),
    "JPEG in TIFF": lambda: encode(picture(), "TIFF", compression="jpeg"),
    "CMYK TIFF": lambda: encode(picture().convert("CMYK"), "TIFF"),
    "BMP": lambda: encode(picture(91, 123), "BMP"),
    "palette BMP": lambda: encode(picture().quantize(40), "BMP"),
    "GIF": lambda: encode(picture(), "GIF"),
    "animated GIF": lambda: encode(picture(), "GIF", **FRAMES),
    "AVIF": lambda: encode(picture(), "AVIF"),
    "PPM": lambda: encode(picture(), "PPM"),
    "PPM whose pixels begin like more of its header": lambda: b"P6\n120 90\n255\n\n #" + picture().tobytes()[3:],
    "JPEG 2000": lambda: encode(picture(), "JPEG2000"),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_pixels_that_pillow_loads(detector, variant):
    file = VARIANTS[variant]()
    assert_pixels(detector, file, references.upright(file))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_is_scaled_and_not_clipped(detector, kind):
    gray = picture().convert("L")
    assert_pixels(
        detector, encode(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257), kind), gray.convert("RGB")
    )


def test_real_files_of_every_format(detector, data):
    files = [path for path in sorted((data / "formats").glob("*/*.*")) if path.suffix not in (".npy", ".txt")]
    assert len(files) > 70
    wrong = []
    for path in files:
        image = Image.open(path)
        if image.mode.startswith("I;16"):
            expected = Image.fromarray((np.asarray(image) // 256).astype(np.uint8)).convert("RGB")
        else:
            expected = references.upright(path.read_bytes())
        try:
            assert_pixels(detector, path, expected, path.name)
        except (AssertionError, InputError) as error:
            wrong.append(f"{path.name}: {str(error).splitlines()[0]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>404 Not Found</html>", "not an image: it starts with b'<html>404"),
        (NO_BOXES, "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "the HEIC file is cut short"),
        (b"\xff\xd8\xff", "JPEG file is cut short"),
        (encode(Image.new("F", (8, 8)), "TIFF"), "32-bit samples"),
    ],
    ids=["empty", "page", "npy", "heic", "stub", "float"],
)
def test_what_is_no_image_is_refused_by_name_for_a_plain_caller(server, file, cause):
    with pytest.raises(InferenceServerException, match=cause) as refusal:
        plain_call(server, "detect", IMAGE=file)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM"])
def test_a_cut_file_is_refused_before_it_reaches_dali(server, detector, kind):
    file = encode(picture(), kind)
    before = executions(server, "decode_image")
    for length in (30, len(file) // 2, len(file) - 20):
        with pytest.raises(InputError, match=f"the {kind} file is cut short"):
            detector.preprocess(file[:length], NO_BOXES)
    assert (executions(server, "decode_image") == before).all()


def test_a_cut_jpeg_is_not_saved_by_the_end_marker_of_its_thumbnail(detector):
    file = encode(picture(), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\0\0\0\0\0" + jpeg(8, 8))
    with pytest.raises(InputError, match="end marker is missing"):
        detector.detect(file[:-2])


def test_a_huge_png_is_refused_from_its_header(detector):
    # Its pixel data is nonsense: decoding would give another error.
    with pytest.raises(InputError, match=r"20000 x 20000 pixels and the limit \(max_pixels\) is 268,435,456"):
        detector.detect(raw_png(20000, 20000, 8, 2, b"nonsense"))


def test_a_png_named_jpg_is_read_by_its_content(detector, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(png())
    assert_pixels(detector, tmp_path / "photo.jpg", Image.open(io.BytesIO(png())))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_the_quick_look_at_a_jpeg_agrees_with_pillow(data, monkeypatch):
    files = [path.read_bytes() for path in sorted(data.rglob("*.jp*g"))] + [make() for make in VARIANTS.values()]
    quick = [(file, found) for file in files if (found := images.admit_plain_jpeg(file, 2**28))]
    assert 200 < len(quick) < len(files) - 50
    monkeypatch.setattr(images, "admit_plain_jpeg", lambda *_: None)
    for file, found in quick:
        assert images.admit_image(file, max_file_bytes=2**27, max_pixels=2**28) == images.AdmittedImage(*found)
