"""The slow lane, and the memory that a large request leaves behind."""

import io
import queue
import re
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from nvidia.dali import Pipeline, fn, types
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException

from dalidet.admit.shrink import resized_size, shrunk
from dalidet.builds.card import EdgeRule, Preprocessing
from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.dali.geometry import place
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import NO_BOXES, encode, jpeg, picture, raw_png
from tests.support.servers import plain_call, plain_inputs, started

LETTERBOX = Preprocessing(resize="letterbox", canvas_hw=(64, 96))
ONE_BIT = raw_png(16384, 16384, 1, 0, zlib.compress(bytes(2049 * 16384), 1))


@pytest.mark.parametrize(
    "settings",
    [
        LETTERBOX,
        Preprocessing(resize="stretch", canvas_hw=(64, 96)),
        Preprocessing(resize="checkpoint", fit_hw=(416, 640), rounding="down"),
        Preprocessing(resize="checkpoint", edges=EdgeRule(shortest=800, longest=1333)),
        Preprocessing(resize="letterbox", canvas_hw=(1344, 1344), edges=EdgeRule(shortest=800, longest=1333)),
        Preprocessing(resize="checkpoint", edges=EdgeRule(shortest=512, longest=864, multiple=16)),
    ],
)
def test_the_lane_resizes_to_the_size_that_dali_chooses(settings):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 10, (500, 2))).astype(np.int32)
    sizes[:20, 0] = sizes[:20, 1]
    with (pipeline := Pipeline(batch_size=len(sizes), num_threads=1, device_id=None, prefetch_queue_depth=1)):
        size_hw = fn.external_source(name="SIZE", dtype=types.INT32)
        pipeline.set_outputs(place(size_hw, settings).resized_hw, size_hw)
    expected = np.array(pipeline.run(SIZE=sizes)[0].as_tensor())
    np.testing.assert_array_equal([resized_size(size, settings.model_dump()) for size in sizes.tolist()], expected)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(
    ("kind", "mode", "orientation"),
    [("PNG", "RGB", 6), ("PNG", "P", 1), ("TIFF", "RGBA", 7), ("JPEG", "CMYK", 3), ("PNG", "1", 1)],
)
def test_the_lane_gives_pillows_or_opencvs_pixels(kind, mode, orientation, antialias, monkeypatch):
    monkeypatch.setattr("dalidet.admit.shrink._STRIP_PIXELS", 10_000)
    noise, exif = np.random.default_rng(0).integers(0, 256, (301, 517, 3), np.uint8), Image.Exif()
    exif[274] = orientation
    file = encode(Image.fromarray(noise).convert(mode), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    small, size_hw = shrunk(Image.open(io.BytesIO(file)), LETTERBOX.model_dump() | {"antialias": antialias})
    assert size_hw == upright.size[::-1] == ((517, 301) if orientation > 4 else (301, 517))
    assert small.size == ((37, 64) if orientation > 4 else (96, 56))
    expected = upright.resize(small.size, Image.BILINEAR) if antialias else cv2.resize(np.asarray(upright), small.size)
    assert np.abs(np.asarray(small, int) - np.asarray(expected)).max() <= 1


@pytest.fixture(scope="module", params=["onnx", pytest.param("compiled", marks=pytest.mark.slow)])
def live(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    recipe = Recipe(
        model=str(save_onnx(folder / "a.onnx", "raw")), engine=request.param, precision="fp32", max_file_bytes=2**25
    )
    with started(
        build_repository(recipe, folder / "r"), only=["detect", "evaluate", "preprocess"], as_built=True
    ) as server:
        yield server


def test_a_large_picture_is_answered_in_its_own_pixels(live):
    small = picture(64, 96)
    file = encode(small.resize((96 * 31, 64 * 31), Image.NEAREST), compress_level=1)
    with Detector(live.grpc_url) as detector:
        found, expected = detector.evaluate(file, NO_BOXES).detections, detector.detect(encode(small))
        pixels = detector.preprocess(file, NO_BOXES)["PIXELS"]
    np.testing.assert_allclose(pixels, np.asarray(small).transpose(2, 0, 1) / 255, atol=1e-6)
    np.testing.assert_allclose(found.boxes_xyxy[:10], 31 * expected.boxes_xyxy[:10], atol=0.5)
    with pytest.raises(InferenceServerException, match="IMAGE: the PNG file is cut short or damaged"):
        plain_call(live, "detect", IMAGE=file[: len(file) // 2])


def test_small_requests_pass_large_ones_and_a_full_lane_says_so(live):
    answers, large = queue.Queue(), raw_png(6000, 6000, 1, 0, zlib.compress(bytes(751 * 6000), 1))
    with tritonclient.grpc.InferenceServerClient(live.grpc_url) as client:
        for file in [ONE_BIT] * 4 + [large] * 76:
            client.async_infer("detect", plain_inputs(IMAGE=file), lambda result, error: answers.put(error))
        with Detector(live.grpc_url) as detector:
            assert len(detector.detect(jpeg())) > 0
        unanswered = 80 - answers.qsize()
        errors = [answers.get(timeout=120) for _ in range(80)]
    assert unanswered > 8
    assert {error and error.status() for error in errors} == {None, "StatusCode.UNAVAILABLE"}
    assert any("for large files" in error.message() for error in errors if error)


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def test_an_oversized_file_leaves_nothing_in_shared_memory(live, protocol):
    regions = set(re.findall(r"/dev/shm/triton\S+", Path(f"/proc/{live.pid}/maps").read_text()))
    before = sum(Path(region).stat().st_blocks for region in regions)
    with protocol.InferenceServerClient(live.grpc_url if protocol is tritonclient.grpc else live.http_url) as client:
        with pytest.raises(InferenceServerException, match="100,000,000 bytes and the limit"):
            client.infer("detect", plain_inputs(protocol, IMAGE=bytes(10**8)))
        for _ in range(4):
            assert client.infer("detect", plain_inputs(protocol, IMAGE=jpeg())).as_numpy("COUNT") > 0
    assert 512 * (sum(Path(region).stat().st_blocks for region in regions) - before) < 5 * 10**6
