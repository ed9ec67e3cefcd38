"""A camera's packets on their way to the network: NVDEC where there is a GPU, and FFmpeg's decoder elsewhere."""

import contextlib
import multiprocessing
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from nvidia.dali import fn, pipeline_def, types
from PIL import Image

from dalidet.builds.card import Preprocessing
from dalidet.data.video.frame import Converter, Orientation
from dalidet.data.video.streams import Format, Order, Step, Verb, contents_of
from dalidet.data.video.units import Irregular
from dalidet.machine import gpu_count
from dalidet.server.engines.streams import pool
from dalidet.server.engines.streams.canvas import Painter
from dalidet.server.engines.streams.cuvid import DriverError
from dalidet.server.engines.streams.nvdec import Nvdec
from dalidet.server.engines.streams.software import SoftwareDecoder
from dalidet.server.link import HAS_ROW, EngineTask, StreamOrder
from tests.support.data.videos import write_video
from tests.support.servers import wait_for

DEVICE = torch.device("cuda:0" if gpu_count() else "cpu")
SIZE_HW = (180, 322)  # which neither codec codes without a margin
UPRIGHT = Orientation(False, (1, 1))


def photo(number):
    """Smooth colours, with fine detail in brightness."""
    random = np.random.default_rng(0)
    colours = Image.fromarray(random.integers(50, 206, (5, 8, 3), np.uint8)).resize(SIZE_HW[::-1], Image.BILINEAR)
    return np.roll(np.array(colours) + random.integers(-30, 30, (*SIZE_HW, 1)), 3 * number, 1).astype(np.uint8)


def packets_in(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux() if packet.size]


def by_pyav(codec, packets):
    """Each packet's picture."""
    decoder, numbered = av.CodecContext.create(codec, "r"), list(map(av.Packet, packets))
    for number, packet in enumerate(numbered):
        packet.pts = number
    return {picture.pts: picture for packet in [*numbered, None] for picture in decoder.decode(packet)}


def opened(codec, size_hw=SIZE_HW):
    return Nvdec(codec, size_hw, 0) if DEVICE.type == "cuda" else SoftwareDecoder(codec, size_hw)


@pytest.fixture(scope="module", params=["h264", "hevc"])
def clip(request, tmp_path_factory):
    """With B-frames and open GOPs."""
    pictures = [av.VideoFrame.from_ndarray(photo(number), "rgb24") for number in range(14)]
    path = tmp_path_factory.mktemp("clip") / "a.ts"
    return request.param, packets_in(write_video(path, request.param.replace("hevc", "h265"), pictures=pictures))


def test_each_packet_gives_its_own_picture_though_others_are_not_needed(clip):
    codec, packets = clip
    sent = Order(Verb.OPEN, Format(codec, *SIZE_HW, 2, False, UPRIGHT), 0, [Step(one, 0, False) for one in packets])
    decoder, found, expected = opened(codec), {}, by_pyav(codec, packets)
    for number, step in enumerate(Order.unpacked(sent.packed(), 10**6).steps):
        found |= decoder.decode(number, step.packet, is_needed=number % 3 != 1)
        assert number in found or number % 3 == 1 or DEVICE.type == "cpu"  # NVDEC waits for no later packet
    found |= decoder.rest()
    decoder.wait()
    decoder.close()
    assert list(expected) != sorted(expected)
    for number in (one for one in expected if one % 3 != 1):
        assert np.array_equal(found[number].cpu(), expected[number].reformat(format="nv12").to_ndarray())


def test_a_process_can_be_forked_beside_a_thread_that_has_decoded(clip):
    (codec, packets), child = clip, multiprocessing.get_context("fork").Process()
    decoder = SoftwareDecoder(codec, SIZE_HW)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: decoder.decode(0, packets[0], is_needed=True) | decoder.rest()).result()
        child.start()
        child.join(10)
    child.kill()
    assert child.exitcode == 0


def test_a_decoder_refuses_another_size_than_it_was_opened_for(clip):
    codec, packets = clip
    decoder = opened(codec, (SIZE_HW[0] - 20, SIZE_HW[1]))
    with pytest.raises(Exception, match="not the one that it was opened with"):
        for number, packet in enumerate(packets):
            decoder.decode(number, packet, is_needed=True)
    decoder.close()


def test_the_headers_tell_key_frames_and_early_pictures(clip):
    codec, packets = clip
    kinds = {number: av.video.frame.PictureType(one.pict_type).name for number, one in by_pyav(codec, packets).items()}
    for number, packet in enumerate(packets):
        contents = contents_of(codec, packet)
        assert contents.is_entry == (kinds[number] == "I")
        assert contents.may_be_early == (kinds[number] == "B" and codec == "h264")


def test_an_idle_decoder_makes_room_for_another(monkeypatch):
    def ask(order):
        streams.take(StreamOrder(0, bytes(16), order), answers.put)
        return answers.get(timeout=60)

    def place(_):
        return np.float32([[*SIZE_HW, 0.1, 0.1, 0, 0]]), np.int32([[18, 32]])

    monkeypatch.setenv(pool.LIMIT_VARIABLE, "1")
    monkeypatch.setattr(pool, "_IDLE_S", 1.0)
    task = EngineTask("", DEVICE.index, 1, 1, [], Preprocessing(resize="letterbox", canvas_hw=(32, 32)).model_dump())
    engine = SimpleNamespace(layout=SimpleNamespace(shapes_hw=[(32, 32)]), use_on_this_thread=lambda: None)
    streams, answers = pool.Streams(task, engine, place, contextlib.nullcontext), queue.SimpleQueue()
    opening = Order(Verb.OPEN, Format("h264", *SIZE_HW, 2, False, UPRIGHT))
    assert ask(opening).error is None
    wait_for(lambda: ask(Order(Verb.ASK)).outputs[HAS_ROW][0])
    assert "no decoder at this point" in ask(opening._replace(verb=Verb.GO_ON)).error


def by_dali(rgb, resized_hw, settings):
    """The resize that a bitmap gets."""

    @pipeline_def(batch_size=1, num_threads=1, device_id=None)
    def resize():
        kind = types.INTERP_CUBIC if settings.interpolation == "bicubic" else types.INTERP_LINEAR
        image = types.Constant(np.ascontiguousarray(rgb), device="cpu", layout="HWC")
        return fn.resize(image, size=resized_hw, interp_type=kind, antialias=settings.antialias)

    return np.array(resize().run()[0][0], float)


@pytest.mark.parametrize(
    ("matrix", "is_full", "degrees", "resized_hw", "changes"),
    [
        (2, False, 0, (54, 96), {"antialias": False, "pad_level": 114}),
        (1, False, 90, (96, 54), {"channels": "bgr", "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}),
        (1, True, 180, (101, 127), {"interpolation": "bicubic"}),
        (9, False, 270, (400, 223), {"interpolation": "bicubic", "antialias": False}),
    ],
)
def test_the_pixels_are_those_of_a_bitmap_from_the_client(tmp_path, matrix, is_full, degrees, resized_hw, changes):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + is_full
        stream.set_display_rotation(degrees)

    pictures = [av.VideoFrame.from_ndarray(photo(0), "rgb24")]
    with av.open(str(write_video(tmp_path / "a.mp4", pictures=pictures, prepare=tag))) as container:
        [picture] = container.decode()
    decoder = opened("h264")
    [packet] = packets_in(write_video(tmp_path / "a.ts", pictures=pictures, prepare=tag))
    planes = (decoder.decode(0, packet, is_needed=True) | decoder.rest())[0]
    decoder.wait()
    decoder.close()
    settings, (height, width) = Preprocessing(resize="letterbox", **changes), resized_hw
    stored = Format("h264", *SIZE_HW, matrix, is_full, Orientation.of(picture))
    canvases = torch.full((2, height + 5, width + 3, 3), torch.nan, device=DEVICE)
    Painter(stored, resized_hw, (1, 2), settings.model_dump(), DEVICE).paint([planes, planes], canvases)

    levels = 255 * (canvases[1].cpu().numpy() * settings.std + settings.mean)
    expected = by_dali(Converter(picture, "it").rgb(picture), resized_hw, settings)
    apart = levels[2:-3, 1:-2] - (expected[..., ::-1] if settings.channels == "bgr" else expected)
    # FFmpeg's fast conversion rounds down several times. A wrong matrix or filter is several levels off on average.
    assert np.abs(apart).mean() < 1.5 and np.abs(apart).max() < 4.5
    padding = settings.pad_level or 255 * np.array(settings.mean)
    assert np.allclose(levels[[0, -1]], padding, atol=0.01) and np.allclose(levels[:, [0, -1]], padding, atol=0.01)


@pytest.mark.gpu
def test_nvdec_refuses_a_beginning_that_would_leave_another_stream_in_the_picture(clip):
    codec, (key, *rest) = clip
    faults = {"does not begin with a keyframe": b"".join(contents_of(codec, key).parameter_sets) + rest[0]}
    if codec == "hevc":  # NVDEC conceals damage in H.264
        faults["first pictures is damaged"] = key[:-500]
    for cause, packet in faults.items():
        with contextlib.closing(opened(codec)) as decoder, pytest.raises(DriverError, match=cause):
            decoder.decode(0, packet, is_needed=False)


def test_a_damaged_request_is_refused_or_holds_only_sound_units(clip):
    codec, packets = clip
    stored, chance = Format(codec, *SIZE_HW, 1, False, UPRIGHT), random.Random(0)
    steps = [Step(packets[0][:900], 0, True), Step(packets[1][:200] + packets[2][:200], 1, False)]
    whole = Order(Verb.GO_ON, stored, 7, steps).packed()
    order = Order.unpacked(whole, 10**6)
    assert (order[:3], order.steps[1].packet) == ((Verb.GO_ON, stored, 7), b"")  # which held two pictures
    assert b"x26" in packets[0] and not any(b"x26" in one.packet for one in order.steps)  # the encoder's notes
    refusals = set()
    for _ in range(2000):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, 60)])])
        data[chance.randrange(min(len(data), 80))] = chance.randrange(256)
        try:
            Order.unpacked(bytes(data), 10**6).format.check(10**6)
        except Irregular as refusal:
            refusals.add(str(refusal))
    assert len(refusals) == 4
