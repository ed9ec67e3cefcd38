"""The way of files into the compiled engine: in a bundle, over the link, and through the lane for their kind."""

import json
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dalidet.admit import Refusal
from dalidet.admit.formats.jpeg import is_baseline_jpeg
from dalidet.admit.pulse import Pulse
from dalidet.builds.bundles import LENGTHS_PARAMETER, bundled, files_in
from dalidet.server.engines.lanes import Lane, WaitingImage
from dalidet.server.engines.waiting import Activity
from dalidet.server.link import Link
from tests.support.samples import encode, jpeg, picture


def rows_of(files):
    return np.frombuffer(bundled(files), np.uint8).reshape(len(files), -1)


@pytest.mark.parametrize("seed", range(20))
def test_a_bundle_gives_back_its_files(seed):
    random = np.random.default_rng(seed)
    files = [random.bytes(length) for length in random.integers(0, 9, random.integers(1, 9))]
    [found] = files_in([rows_of(files)], {LENGTHS_PARAMETER: json.dumps([list(map(len, files))])})
    assert [file.tobytes() for file in found] == files


@pytest.mark.parametrize(
    "lengths", ["[[2]]", "[[2, 9]]", "[[4, -1]]", "[[1.5, 2]]", '[["a", "b"]]', "[[2, 3], [2, 3]]", "[5]", "{", 5, True]
)
def test_lengths_that_do_not_fit_are_refused(lengths):
    with pytest.raises(Refusal, match="does not fit"):
        files_in([rows_of([b"ab", b"cde"])], {LENGTHS_PARAMETER: lengths})


@pytest.mark.parametrize(("count", "length"), [(3, 5_000_000), (3000, 7)], ids=["long", "more than one call takes"])
def test_the_link_carries_every_byte(count, length):
    files = [np.random.default_rng(seed).bytes(length) for seed in range(count)]
    near, far = socket.socketpair()
    with near, far, ThreadPoolExecutor(1) as sender:
        sender.submit(Link(near).send, "message", files)
        message, data = next(iter(Link(far)))
    assert (message, data.tobytes() == b"".join(files)) == ("message", True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "PPM"])
@pytest.mark.parametrize("progressive", [False, True])
def test_only_a_baseline_jpeg_is_one(kind, progressive):
    exif = Image.Exif()
    exif[270] = "\xff\xc0\xff\xc2"
    file = encode(picture(), kind, progressive=progressive, exif=exif, comment=jpeg(8, 8))
    assert is_baseline_jpeg(memoryview(file)) == (kind == "JPEG" and not progressive)


def test_a_lane_does_not_wait_for_another():
    answered, may_decode, activity = queue.Queue(), threading.Event(), Activity(Pulse("test"))
    engine = SimpleNamespace(batch_sizes={(8, 8): (1, 2)}, use_on_this_thread=lambda: None, launch=lambda *_: None)
    decoders = [SimpleNamespace(decode=lambda *_: ()), SimpleNamespace(decode=lambda *_: (may_decode.wait(20),))]
    quick, slow = (Lane(engine, [one], activity, lambda images, _: answered.put(images[0].number)) for one in decoders)
    for number, lane in enumerate([slow, quick]):
        lane.add([((8, 8), WaitingImage(b"", b"", (8, 8), None, number))], may_block=False)
    assert answered.get(timeout=10) == 1
    may_decode.set()
    assert answered.get(timeout=10) == 0
