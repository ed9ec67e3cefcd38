"""Arrays and Pillow images, from `Detector` and `AsyncDetector`."""

import asyncio
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import grpc
import numpy as np
import pytest
from PIL import Image
from tritonclient.grpc import service_pb2_grpc

from dalidet import InputError, ServerError
from dalidet.admit.images import admit_image
from dalidet.client import AsyncDetector, Detector
from dalidet.client.frames import as_file
from tests.support.samples import NO_BOXES, encode, picture, png

RGB = np.asarray(picture(91, 123))


def assert_same(found, expected):
    """Batches of other sizes round a little differently."""
    np.testing.assert_allclose(found.boxes_xyxy, expected.boxes_xyxy, atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    assert found.class_ids.tolist() == expected.class_ids.tolist()


@pytest.mark.parametrize("array", [RGB, RGB[::-2, ::3, ::-1], np.asfortranarray(RGB), RGB[..., 1]])
def test_an_array_gives_the_boxes_of_its_png(detector, array):
    assert_same(detector.detect(array), detector.detect(encode(Image.fromarray(array))))
    file = as_file(array)
    assert admit_image(file, max_file_bytes=2**20, max_pixels=2**20).data is file


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1"])
def test_a_pillow_image_gives_the_boxes_of_its_file(detector, mode):
    exif = Image.Exif()
    exif[274] = 6  # a quarter turn
    file = encode(picture().convert(mode), exif=exif)
    image = Image.open(io.BytesIO(file))
    assert_same(detector.detect(image), detector.detect(file))
    assert (image.mode, image.size, image.getexif()[274]) == (mode, (120, 90), 6)


def test_a_frame_too_large_as_a_bitmap_is_packed_without_loss():
    file = as_file(RGB, max_bytes=RGB.size)
    assert len(file) < RGB.size
    assert np.array_equal(Image.open(io.BytesIO(file)), RGB)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB / 255, "dtype float64, whose range is unknown"),
        (RGB.astype(np.uint16), "dtype uint16"),
        (RGB.transpose(2, 0, 1), r"shape \(3, 91, 123\).*transpose\(1, 2, 0\)"),
        (RGB[None], "a batch to detect_many"),
        (np.dstack([RGB, RGB[..., 0]]), "RGBA, BGRA or CMYK"),
        (RGB[:0], "it is empty"),
        (np.frombuffer(png(), np.uint8), "tobytes"),
        (Image.new("F", (8, 8)), "range is unknown"),
        (Image.new("RGB", (0, 8)), "is empty"),
        (Image.open(io.BytesIO(png()[:2000])), "cannot read the Pillow image: .*truncated"),
        (None, "NumPy array or a Pillow image, not NoneType"),
        (RGB.tolist(), "not list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_image_is_refused_with_the_remedy(detector, image, message):
    with pytest.raises(InputError, match=message):
        detector.detect(image)


def test_many_frames_come_in_order_and_a_bad_one_fails_alone(detector):
    first, bad, last = detector.detect_many([RGB, 7, picture(seed=3)])
    assert_same(first, detector.detect(png(91, 123)))
    assert_same(last, detector.detect(png(seed=3)))
    assert "not int" in str(bad)
    assert len(list(detector.detect_many(np.stack([RGB, RGB])))) == 2
    with pytest.raises(InputError, match="several images, not one ndarray"):
        list(detector.detect_many(RGB))
    assert_same(detector.evaluate(RGB, NO_BOXES).detections, first)
    with pytest.raises(InputError, match="LABELS: expected a file's bytes or its path, not ndarray"):
        detector.evaluate(RGB, np.zeros((0, 5)))


def using(url, function, **options):
    async def main():
        async with asyncio.timeout(30), AsyncDetector(url, **options) as client:
            return await function(client)

    return asyncio.run(main())


def test_asyncio_gives_the_same_answers_and_errors(server, detector, tmp_path):
    async def calls(client):
        assert client.class_names == detector.class_names
        images = [RGB, b"oops", tmp_path / "absent.jpg", None]
        tiled = client.detect(png(100, 200), tile=True)
        return await asyncio.gather(tiled, *map(client.detect, images), return_exceptions=True)

    tiled, found, *errors = using(server.grpc_url, calls)
    assert_same(found, detector.detect(RGB))
    np.testing.assert_allclose(tiled.scores, detector.detect(png(100, 200), tile=True).scores, atol=1e-4)
    expected = detector.detect_many([b"oops", tmp_path / "absent.jpg", None])
    assert [(type(one), str(one)) for one in errors] == [(InputError, str(one)) for one in expected]
    with pytest.raises(ServerError, match="serves no model called other; its models are: one without a name"):
        using(server.grpc_url, calls, name="other")


def test_asyncio_takes_a_camera_that_blocks_and_reuses_its_array(server, detector):
    answered = threading.Event()

    def camera():
        frame = np.empty((90, 120, 3), np.uint8)
        for seed in range(4):
            frame[:] = picture(seed=seed)
            yield frame
        assert answered.wait(10)  # only a loop that runs, and yields before the source ends, sets it
        raise OSError("unplugged")

    async def stream(client):
        answers = []
        with pytest.raises(OSError, match="unplugged"):
            async for found in client.detect_many(camera()):
                answers.append(found)
                answered.set()
        return answers

    for seed, found in zip(range(4), using(server.grpc_url, stream), strict=True):
        assert_same(found, detector.detect(png(seed=seed)))


class Proxy(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Stands before the real server. It fails the first requests with `faults`, or holds every request."""

    def __init__(self, stub):
        self.stub, self.faults, self.holds, self.seen, self.withdrawn = stub, [], False, [], []

    def ModelConfig(self, request, context):
        return self.stub.ModelConfig(request)

    def ModelInfer(self, request, context):
        self.seen.append(request)
        if self.faults:
            context.abort(self.faults.pop(), "a planted fault")
        if not self.holds:
            return self.stub.ModelInfer(request)
        while context.is_active():
            time.sleep(0.01)
        self.withdrawn.append(request)
        context.abort(grpc.StatusCode.CANCELLED, "withdrawn")


@pytest.fixture
def proxy(server):
    with grpc.insecure_channel(server.grpc_url) as channel:
        front, servicer = grpc.server(ThreadPoolExecutor(64)), Proxy(service_pb2_grpc.GRPCInferenceServiceStub(channel))
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, front)
        servicer.url = f"127.0.0.1:{front.add_insecure_port('127.0.0.1:0')}"
        front.start()
        yield servicer
        front.stop(0).wait()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_asyncio_retries_an_outage_and_an_overload(proxy, detector):
    proxy.faults = [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED]
    assert_same(using(proxy.url, lambda client: client.detect(RGB)), detector.detect(RGB))
    assert len(proxy.seen) == 3


def test_a_tile_that_fails_fails_its_picture_once(proxy):
    proxy.faults = [grpc.StatusCode.INVALID_ARGUMENT] * 2
    with Detector(proxy.url) as client:
        [error] = client.detect_many([png(100, 200)], tile=True)
    assert (type(error), str(error)) == (InputError, "a planted fault")


def test_cancelling_withdraws_the_request_and_leaves_the_client_usable(proxy, detector):
    async def calls(client):
        proxy.holds = True
        call = asyncio.create_task(client.detect(RGB))
        await until(lambda: proxy.seen)
        call.cancel()
        await until(lambda: proxy.withdrawn)
        proxy.holds = False
        found = await client.detect(RGB)

        proxy.holds = True
        late = asyncio.create_task(client.detect(RGB))
        await until(lambda: len(proxy.seen) == 3)
        await client.close()
        await until(lambda: late.done() and len(proxy.withdrawn) == 2)
        assert (call.cancelled(), late.cancelled()) == (True, True)
        with pytest.raises(InputError, match="is closed"):
            await client.detect(RGB)
        return found

    assert_same(using(proxy.url, calls), detector.detect(RGB))


def test_an_endless_stream_is_read_only_as_far_as_there_is_room(proxy, detector):
    room, taken, proxy.holds = detector._pace.concurrency, [], True

    async def endless():
        while True:
            taken.append(RGB)
            yield RGB

    async def stream(client):
        async with aclosing(client.detect_many(endless())) as answers:
            first = asyncio.ensure_future(anext(answers))
            await until(lambda: len(proxy.seen) == room)
            await asyncio.sleep(0.1)
            first.cancel()
            await until(lambda: len(proxy.withdrawn) == room)
        return asyncio.all_tasks()

    assert (len(using(proxy.url, stream)), len(taken)) == (1, room + 1)
