"""Cameras that the real server decodes: with NVDEC on a GPU, and on a CPU with FFmpeg's decoder in its place."""

import contextlib
import itertools
import os
import secrets
import threading
import time
from concurrent.futures import Future, wait
from unittest import mock

import av
import numpy as np
import pytest

from dalidet.client import watch_cameras
from dalidet.client.cameras.account import Dropped
from dalidet.client.cameras.handover import decode_anywhere
from dalidet.client.cameras.results import Position
from dalidet.client.cameras.routes import Errand
from dalidet.client.cameras.servers import Address, Refused, Servers, Tie
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling, Watch
from dalidet.data.video.frame import Orientation
from dalidet.data.video.live import Arrival, LivePacket
from dalidet.data.video.streams import Format, Order, Step, Verb
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository
from tests.support.data.scenes import LINE, SceneCamera
from tests.support.data.videos import write_video
from tests.support.models.onnx_models import BrightBox, save_onnx
from tests.support.servers import executions, started, wait_for

pytestmark = [] if gpu_count() else [pytest.mark.slow]

DECODERS, FRAMES, SIZE_HW = 6, 25, (180, 320)
STORED = Format("h264", *SIZE_HW, 2, False, Orientation(False, (1, 1)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On a CPU it has two engines, as a server with two GPUs has."""
    folder = tmp_path_factory.mktemp("streams")
    model, engines = str(save_onnx(folder / "a.onnx", "end_to_end", model=BrightBox())), 1 if gpu_count() else 2
    recipe = Recipe(model=model, engine="compiled", precision="fp32", max_batch_size=4, instances=engines)
    repository = build_repository(recipe, folder / "repository")
    with (
        mock.patch.dict(os.environ, DALIDET_DECODERS=str(DECODERS // engines), DALIDET_INDUCTOR="0"),
        started(repository, only=["detect", "detect_stream"]) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def servers(server):
    with Servers(Address([server.grpc_url], "", None, 60)) as opened:
        yield opened


@pytest.fixture
def sent(monkeypatch):
    """The id and order of each request to `detect_stream`. In the end, the client has closed its streams."""
    requests, send = [], Tie.send

    def noting(tie, stream, order):
        requests.append((stream, order))
        return send(tie, stream, order)

    monkeypatch.setattr(Tie, "send", noting)
    monkeypatch.setattr("dalidet.client.cameras.servers._BRIEF_S", 60)
    yield requests
    wait_for(lambda: not any(one.name == "dalidet-relay" for one in threading.enumerate()))


def box_of(number, size_hw=SIZE_HW):
    return np.array([10 * number, 40, 10 * number + 60, 120]) * size_hw[0] // SIZE_HW[0]


def recorded(path, codec="h264", size_hw=SIZE_HW, **options):
    """A white box that tells each frame's number, with B-frames and open GOPs."""
    pictures = np.zeros((FRAMES, *size_hw, 3), np.uint8)
    for number, picture in enumerate(pictures):
        left, top, right, bottom = box_of(number, size_hw)
        picture[top:bottom, left:right] = 255
    frames = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures]
    return write_video(path, codec, pictures=frames, times_ms=range(0, 40 * FRAMES, 40), **options)


class Patient:
    """In place of the pacer, which drops frames by the clock. It lets `room` frames be under way."""

    opening = contextlib.nullcontext

    def __init__(self, every, room):
        self.answers, self.stamps_s, self.pictured_s, self._every, self._room = {}, [], -1, every, room

    def admit(self, arrival):
        number, self.pictured_s = len(self.stamps_s), 1
        self.stamps_s.append(arrival.stamp_s)
        assert not wait(list(self.answers.values())[: max(0, len(self.answers) + 1 - self._room)], 60).not_done
        return None if number % self._every else self.answers.setdefault(number, Future())

    def damaged(self):
        self.stamps_s.append(None)


def played(servers, path, *, every=1, room=4, meddle=lambda number, packet: packet, tile=False):
    """The pacer, once every answer has come."""
    pacer = Patient(every, room)
    with av.open(str(path)) as container:
        own = (meddle(*one) for one in enumerate(one for one in container.demux() if one.size))
        packets = (LivePacket(one, Arrival(float(one.pts * one.time_base), 0, 0)) for one in own)
        decode_anywhere("gate", container.streams.video[0], packets, Errand(pacer, servers, tile, False))
    assert not wait(pacer.answers.values(), 60).not_done
    return pacer


def assert_found(answers, size_hw=SIZE_HW):
    for number, answer in answers.items():
        found, _, answered_hw, _ = answer.result()
        assert answered_hw == size_hw  # and the boxes are right to a pixel of the network's input
        assert np.abs(found.boxes_xyxy[0] - box_of(number % FRAMES, size_hw)).max() < size_hw[0] / 40, number


def verbs_in(sent):
    return [verb.name for verb, _ in itertools.groupby(order.verb for _, order in sent)]


@pytest.mark.parametrize(("codec", "every"), [("h264", 1), ("h265", 1), ("h264", 7)])
def test_the_frames_come_in_order_with_their_own_times_and_no_bitmap(server, servers, sent, tmp_path, codec, every):
    before = executions(server, "detect")
    pacer = played(servers, recorded(tmp_path / "a.ts", codec), every=every, room=1 if codec == "h265" else 4)
    assert list(pacer.answers) == list(range(0, FRAMES, every))
    assert np.allclose(np.diff(pacer.stamps_s), 0.04)
    assert_found(pacer.answers)
    assert executions(server, "detect", since=before)[0] == 0
    wait_for(lambda: verbs_in(sent) == ["ASK", "OPEN", "GO_ON", "CLOSE"])


def test_a_new_size_gets_a_new_decoder(servers, sent, tmp_path):
    sizes_hw = [SIZE_HW, (360, 640)]
    parts = [recorded(tmp_path / f"{one[0]}.ts", size_hw=one).read_bytes() for one in sizes_hw]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    answers = played(servers, tmp_path / "both.ts").answers
    assert len(answers) == 2 * FRAMES
    for part, size_hw in enumerate(sizes_hw):
        assert_found({number: one for number, one in answers.items() if number // FRAMES == part}, size_hw)
    assert [order.format[1:3] for _, order in sent if order.verb is Verb.OPEN] == sizes_hw


@pytest.mark.parametrize("told_after_s", [0, 2.5])
def test_a_decoder_that_is_lost_within_a_gop_costs_no_frame(servers, sent, tmp_path, monkeypatch, told_after_s):
    """The request that learns of the loss may wait behind the openings of other cameras."""
    send, losses = Tie.send, [6, 18]

    def losing(tie, stream, order):
        if order.verb is Verb.GO_ON and losses and order.first >= losses[0]:
            del losses[0]
            send(tie, stream, Order(Verb.CLOSE))
            time.sleep(told_after_s)
        return send(tie, stream, order)

    monkeypatch.setattr(Tie, "send", losing)
    answers = played(servers, recorded(tmp_path / "a.ts"), room=1).answers
    assert len(answers) == FRAMES
    assert_found(answers)
    assert len({name for name, order in sent if order.verb is Verb.OPEN}) == 3


def test_the_frame_of_a_request_that_times_out_is_not_sent_again(servers, sent, tmp_path, monkeypatch):
    send, hurried = Tie.send, []

    def hurrying(tie, stream, order):
        if order.first < 12 or hurried or not any(step.is_wanted for step in order.steps):
            return send(tie, stream, order)
        hurried.append(order)
        send(tie, stream, Order(Verb.CLOSE))
        with mock.patch.object(tie, "_timeout_s", 0):
            return send(tie, stream, order)

    monkeypatch.setattr(Tie, "send", hurrying)
    answers = played(servers, recorded(tmp_path / "a.ts"), room=1).answers
    [lost] = [answers.pop(number).exception() for number in range(FRAMES) if answers[number].exception()]
    assert (lost.cause, "deadline" in str(lost).lower()) == ("server", True)
    assert_found(answers)


def test_decoders_that_open_slowly_and_in_turn_cost_no_frame_at_a_start_or_when_all_are_lost(
    servers, sent, monkeypatch
):
    monkeypatch.setattr("dalidet.client.cameras.pacing._SETTLING_S", 60)  # for a busy machine
    send, driver, opened, doomed = Tie.send, threading.Lock(), [], set()

    def slowly(tie, stream, order):
        with driver:  # an opening also stalls the decoders that are open
            if order.verb is Verb.OPEN:
                time.sleep(1.1)
                opened.append(stream)
        if stream in doomed:
            doomed.remove(stream)
            send(tie, stream, Order(Verb.CLOSE))
        return send(tie, stream, order)

    def wait_for_lines(decoders):
        wait_for(lambda: len(opened) == decoders)
        now_s = time.monotonic()
        wait_for(lambda: all(own and own[-1].frame.arrived_s > now_s for own in results))

    monkeypatch.setattr(Tie, "send", slowly)
    results = [[], [], []]
    with SceneCamera(rate=15) as camera, contextlib.ExitStack() as stack:
        watches = [
            stack.enter_context(Watch("gate", Camera(url=camera.url), Position(), Handling(), servers, own.append))
            for own in results
        ]
        wait_for_lines(3)
        doomed.update(opened)
        wait_for_lines(6)
        reports, numbers = (
            [one.account.report() for one in watches],
            [[one.frame.number for one in own] for own in results],
        )
    assert [report.load.late for report in reports] == [0, 0, 0]
    assert [[gap["gap"] for gap in report.gaps] for report in reports] == [["down", "up"]] * 3
    assert all(own == list(range(len(own))) for own in numbers)


def test_a_camera_whose_server_is_slow_chooses_again(servers, sent, tmp_path, monkeypatch):
    monkeypatch.setattr("dalidet.client.cameras.relay._SLOW_S", 0)
    monkeypatch.setattr("dalidet.client.cameras.relay._STAY_S", 0)
    answers = played(servers, recorded(tmp_path / "a.ts"), every=8, room=1).answers
    assert_found(answers)
    assert verbs_in(sent).count("OPEN") > 2


def test_damaged_packets_cost_only_their_own_cameras_frames(servers, sent, tmp_path):
    def damage(number, packet):
        if number in (2, 3, 6):
            packet.update(
                b"\0\0\1" * (number == 3) + np.random.default_rng(number).bytes(packet.size - 3 * (number == 3))
            )
        return packet

    closed = {"x264-params": "bframes=0:keyint=10:scenecut=0:threads=1"}
    path, others = recorded(tmp_path / "a.ts", encoding=closed), []
    (neighbour := threading.Thread(target=lambda: others.append(played(servers, path)))).start()
    answers = played(servers, path, meddle=damage).answers
    neighbour.join()
    assert_found(others[0].answers)
    assert (len(answers), str(answers[2].exception())) == (FRAMES, "the frame is damaged")
    assert_found({number: one for number, one in answers.items() if number < 2 or number >= 10})


@pytest.mark.gpu
def test_a_camera_whose_first_keyframe_would_show_another_video_is_left_to_the_client(servers, sent, tmp_path, caplog):
    def shorten(number, packet):
        if number:
            return packet
        short = av.Packet(bytes(packet)[:-30])
        short.pts, short.dts, short.time_base, short.is_keyframe = packet.pts, packet.dts, packet.time_base, True
        short.stream = packet.stream
        return short

    closed = {"x265-params": "bframes=0:keyint=10:scenecut=0:open-gop=0:pools=none:log-level=none"}
    with caplog.at_level("INFO", "dalidet"):
        answers = played(servers, recorded(tmp_path / "a.ts", "h265", encoding=closed), meddle=shorten).answers
    assert "one of its first pictures is damaged" in caplog.text
    assert len(answers) == FRAMES
    assert_found({number: one for number, one in answers.items() if number >= 10})


def test_the_client_decodes_what_the_server_has_no_room_or_decoder_for(server, servers, sent, tmp_path):
    path = recorded(tmp_path / "a.ts")
    with av.open(str(path)) as container:
        opening = Order(Verb.OPEN, STORED, 0, [Step(bytes(next(container.demux())), -1, False)])
    names, before = (
        [secrets.token_bytes(15) + bytes([number]) for number in range(DECODERS)],
        executions(server, "detect"),
    )
    with servers.tie() as tie:
        for name in names:
            tie.send(name, opening)
        with pytest.raises(Dropped, match="decoders is free"):
            tie.send(secrets.token_bytes(16), opening)
        with pytest.raises(Refused, match="its id is in use"):
            tie.send(names[0], opening)
        with pytest.raises(Refused, match="its sides must be even and at most 4,096"):
            tie.send(names[0], opening._replace(format=STORED._replace(width=8192)))
        assert not tie.has_a_decoder()
        assert_found(played(servers, path, every=5).answers)
        with pytest.raises(Dropped, match="no decoder at this point"):
            tie.send(names[0], opening._replace(verb=Verb.GO_ON, first=2))
        for name in names[1:]:
            with contextlib.suppress(Dropped):  # closed already, on a slow machine
                tie.send(name, Order(Verb.CLOSE))
        assert_found(played(servers, recorded(tmp_path / "a.mkv"), every=5).answers)
        assert_found(played(servers, recorded(tmp_path / "a.webm", "vp9"), every=5).answers)
        assert executions(server, "detect", since=before)[0] == 15


def test_the_service_counts_the_crossings_of_a_camera_that_the_server_decodes(server, tmp_path):
    before = executions(server, "detect_stream")
    with SceneCamera(period_s=2.0) as camera:
        (file := tmp_path / "cameras.toml").write_text(f'[cameras.gate]\nurl = "{camera.url}"\nlines.middle = {LINE}')
        with contextlib.closing(watch_cameras(file, url=server.grpc_url, processes=1)) as lines:
            events = (line for line in itertools.islice(lines, 2000) if line["type"] == "event")
            assert [line["direction"] for line in itertools.islice(events, 2)] == ["right"] * 2
    assert executions(server, "detect_stream", since=before)[0] > 5
