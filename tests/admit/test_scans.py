"""A damaged file never shows an earlier picture. libjpeg, through OpenCV, says which JPEGs are damaged."""

import io
import itertools
import json
import os
import random
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from dalidet import InputError
from dalidet.admit import Refusal
from dalidet.admit.formats.scan import HELPERS, safe_in_shares, safe_on_gpu
from dalidet.admit.images import AdmittedImage, admit_image, for_gpu, read_rgb
from dalidet.admit.lane import SlowLane
from dalidet.admit.samples import image_under
from dalidet.builds.inventory import cards_in
from tests.admit.test_images import assert_pixels, turned
from tests.support.samples import END_OF_JPEG, NO_BOXES, encode, jpeg, picture, png, raw_png, unfinished_jpegs
from tests.support.servers import ROOT

[CARD] = cards_in(ROOT / "model_repository").values()
ON_GPU = CARD.model_copy(update={"device": "gpu"}).admission_rules()
TIFF_COMPRESSIONS = ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits")
CODINGS = [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 3, "optimize": True}]


def grainy(height, width, grain=20):
    noise = np.random.default_rng(0).normal(0, grain, (height, width, 3))
    return Image.fromarray(np.clip(picture(height, width) + noise, 0, 255).astype(np.uint8))


def scan_start(file):
    start = file.rindex(b"\xff\xda") + 2
    return start + int.from_bytes(file[start : start + 2])


def test_sound_files_go_to_the_gpu_as_they_are():
    pictures = [grainy(1, 1), grainy(17, 33), grainy(64, 48, 0), grainy(101, 131, 200), grainy(50, 70).convert("L")]
    files = [
        encode(image, "JPEG", quality=quality, subsampling=sampling if image.mode == "RGB" else 0, **coding)
        for image, quality, sampling, coding in itertools.product(pictures, (1, 75, 100), range(3), CODINGS)
    ]
    upright = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440]
    files.append(cv2.imencode(".jpg", np.array(grainy(40, 50)), upright)[1].tobytes())
    files += [encode(picture(), "JPEG", progressive=True), png()]
    files.append((ROOT / "pipelines/models/onnx/photos/coffee.jpg").read_bytes())
    files.append(encode(picture(), "MPO", save_all=True, append_images=[picture(9, 9)]))
    files += [jpeg()[:-2] + spare + END_OF_JPEG for spare in (bytes(40_000), b"\xff\xff")]
    files.append(encode(picture(32, 32), "JPEG", restart_marker_rows=1)[:-2] + b"\xff\xd1" + END_OF_JPEG)
    assert all(safe_on_gpu(files))
    for file in (jpeg(), turned("JPEG", 6)):
        assert image_under(ON_GPU, file) == admit_image(file, max_file_bytes=2**27, max_pixels=2**27)


@pytest.mark.parametrize("coding", CODINGS)
def test_a_scan_that_lacks_even_one_byte_is_unsafe(coding):
    file = encode(grainy(40, 50), "JPEG", **coding)
    assert not any(safe_on_gpu([file[:end] + END_OF_JPEG for end in range(2, len(file) - 2) if file[end - 1] != 0xFF]))
    assert not any(safe_on_gpu([file[:end] for end in range(2, len(file))]))
    ends = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", file) if found.start() > scan_start(file)]
    assert not any(safe_on_gpu([file[: end - 1] + file[end:] for end in ends]))


@pytest.mark.parametrize("coding", CODINGS)
def test_what_libjpeg_finds_unfinished_is_unsafe(coding, capfd):
    file, draw, unfinished = encode(grainy(120, 160), "JPEG", quality=90, **coding), random.Random(0), []
    for _ in range(200):
        start, length = draw.randrange(scan_start(file), len(file) - 300), draw.choice([1, 4, 200])
        new = draw.choice([b"", bytes(length), draw.randbytes(length), b"\xff\0" * length, b"\xff\xd3"])
        damaged = file[:start] + new + file[start + length :]
        cv2.imdecode(np.frombuffer(damaged, np.uint8), cv2.IMREAD_COLOR)
        if re.search("premature end|bad Huffman code|instead of RST", capfd.readouterr().err):
            unfinished.append(damaged)
    assert len(unfinished) > 50
    assert not any(safe_on_gpu(unfinished))


def test_a_layout_that_decoders_might_read_differently_is_unsafe():
    file, tables = jpeg(), jpeg().index(b"\xff\xc4")
    restarts, progressive = b"\xff\xdd\0\4\0\1", b"\xff\xc2" + file.partition(b"\xff\xc0")[2][:17]
    layouts = [
        file[:-2] + restarts + END_OF_JPEG,
        file[:tables] + b"junk" + file[tables:],
        file[:2] + progressive + file[2:],
        file[:tables] + file[file.index(b"\xff\xda") :],
        file[: scan_start(file)] + b"\xff\0" * 20_000 + END_OF_JPEG,  # invalid codes, which libjpeg may pass over
    ]
    assert not any(safe_on_gpu(layouts))


@pytest.mark.parametrize("count", [0, 1, 5, 23])
def test_threads_that_share_a_batch_give_each_file_its_own_verdict(count):
    sound, expected = encode(grainy(400, 500), "JPEG", quality=95), [place % 3 != 1 for place in range(count)]
    files = [memoryview(sound if is_safe else sound[:-9] + END_OF_JPEG) for is_safe in expected]
    with ThreadPoolExecutor(HELPERS) as helpers:
        assert safe_in_shares(files, helpers) == expected


def test_the_check_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("DALIDET_CHECK_JPEGS", "0")
    assert [image_under(ON_GPU, file).data for file in unfinished_jpegs()] == unfinished_jpegs()


def test_pillow_decodes_an_unfinished_file_for_a_gpu_build_alone():
    for file in [*unfinished_jpegs(), turned("JPEG", 6)[:-300] + END_OF_JPEG]:
        admitted, expected = image_under(ON_GPU, file), read_rgb(file)
        found = Image.open(io.BytesIO(admitted.data))
        assert (found.format, admitted.size_hw, found.tobytes()) == ("BMP", (90, 120), expected.tobytes())
        assert image_under(CARD.admission_rules(), file).data.startswith(b"\xff\xd8")


def test_a_file_with_another_picture_in_place_of_its_end_marker_keeps_its_pixels():
    admitted = image_under(ON_GPU, jpeg()[:-2] + jpeg(16, 16))
    assert Image.open(io.BytesIO(admitted.data)).tobytes() == Image.open(io.BytesIO(jpeg())).tobytes()


def test_a_webcams_frame_gets_the_standard_tables_and_stays_a_jpeg():
    file = jpeg()
    bare = file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]
    assert image_under(ON_GPU, bare).data == file
    assert image_under(ON_GPU, bare[:-99] + END_OF_JPEG).data.startswith(b"BM")


def test_an_unfinished_file_is_limited_by_its_own_size_and_not_by_the_stated_one():
    with pytest.raises(Refusal, match="has 120 x 90 pixels"):
        for_gpu(AdmittedImage(unfinished_jpegs()[0], (16, 16)), max_pixels=1000)


def test_a_large_unfinished_file_takes_the_slow_lane():
    file, lane = encode(Image.new("RGB", (2400, 2400)), "JPEG"), SlowLane(ON_GPU)
    unfinished = file[: scan_start(file) + 9] + END_OF_JPEG
    assert (lane.takes(file), lane.takes(unfinished)) == (False, True)
    admitted = lane.admit(unfinished)
    lane.close()
    assert admitted.size_hw == (2400, 2400)
    assert Image.open(io.BytesIO(admitted.data)).width < 2400


def test_a_repositorys_own_copy_checks_scans_or_without_a_compiler_lets_no_jpeg_through(repository):
    program = (
        "import sys; from admit.formats.scan import safe_on_gpu; print(safe_on_gpu([sys.stdin.buffer.read(), b'BM']))"
    )
    for compiler, expected in [("cc -w", [True, True]), ("no-such-compiler", [False, True])]:
        options = {"cwd": repository / "admit/1", "env": os.environ | {"CC": compiler}, "capture_output": True}
        done = subprocess.run([sys.executable, "-Bc", program], input=jpeg(), check=True, **options)
        assert json.loads(done.stdout.lower()) == expected
        assert (b"install a C compiler" in done.stderr) == (not expected[0])


def pixels_after(detector, colour, like, file):
    """Or the error. The earlier file has the same size and format, and reaches every worker."""
    with Image.open(io.BytesIO(like)) as image:
        options = {"compression": image.info["compression"]} if image.format == "TIFF" else {}
        options |= {"progressive": True} if "progressive" in image.info else {"subsampling": 0}
        earlier = encode(Image.new("RGB", image.size, colour), image.format, **options)
    for _ in range(3):
        detector.preprocess(earlier, NO_BOXES)
    try:
        return detector.preprocess(file, NO_BOXES)["PIXELS"]
    except InputError as error:
        return str(error)


def test_the_server_shows_an_unfinished_jpeg_as_pillow_does(detector):
    for file in unfinished_jpegs():
        pixels_after(detector, "magenta", jpeg(), png())
        assert_pixels(detector, file, Image.open(io.BytesIO(file)))


def damaged_files():
    """Each with the sound file that it was made from."""
    progressive = encode(picture(), "JPEG", progressive=True)
    first, second = (found.start() for found in itertools.islice(re.finditer(b"\xff\xda", progressive), 2))
    yield from ((jpeg(), file) for file in unfinished_jpegs())
    yield from ((progressive, progressive[:end] + END_OF_JPEG) for end in (first + 20, second, len(progressive) // 2))
    yield progressive, progressive[:first] + progressive[second:]
    yield png(), raw_png(120, 90, 8, 2, zlib.compress(bytes(361 * 10)))
    for kind, options in [("WEBP", {}), *(("TIFF", {"compression": one}) for one in TIFF_COMPRESSIONS)]:
        file = encode(picture(), kind, **options)
        start, end = len(file) // 4, len(file) * 3 // 4
        yield from ((file, file[:start] + fill * (end - start) + file[end:]) for fill in (b"\0", b"\x80"))
        if kind == "TIFF":
            [length] = Image.open(io.BytesIO(file)).tag_v2[279]
            yield file, file.replace(*(struct.pack("<HHII", 279, 4, 1, one) for one in (length, length // 2)))


@pytest.mark.parametrize(("sound", "damaged"), [*damaged_files()], ids=lambda file: Image.open(io.BytesIO(file)).format)
def test_a_damaged_files_pixels_do_not_depend_on_the_file_before(detector, sound, damaged):
    assert damaged != sound
    np.testing.assert_equal(*(pixels_after(detector, colour, sound, damaged) for colour in ("magenta", "lime")))
