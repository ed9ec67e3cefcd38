"""The server's admission of a piece, and its pixels against PyAV's. On a GPU, NVDEC decodes them."""

import contextlib
import functools
import itertools
import queue
from types import SimpleNamespace

import av
import numpy as np
import pytest

from dalidet.admit import Refusal
from dalidet.builds.card import Preprocessing
from dalidet.data.video.pieces import pieces
from dalidet.machine import gpu_count
from dalidet.server.backends.pieces import admit_piece
from dalidet.server.engines.streams import pieces as decoding
from dalidet.server.engines.streams.batches import Batcher
from dalidet.server.engines.streams.placings import Placings
from dalidet.server.link import EngineTask
from tests.support.data.large_videos import (
    ALL,
    DEVICE,
    SERVED,
    SIZE_HW,
    by_pyav,
    damaged,
    joined,
    remuxed,
    write_large_video,
)
from tests.support.data.videos import flat, number_in, write_video
from tests.support.samples import jpeg

CROPPED_HW = (150, 182)  # which H.264 and H.265 code with a margin
RULES = {"max_file_bytes": 2**27, "max_pixels": 2**28}


def engine_for(size_hw, channels="rgb"):
    """Gives a function from a piece to its answer, in which the network's input takes the place of detections."""

    def launch(canvases, *_):
        return SimpleNamespace(result=lambda: {"LEVELS": 255 * canvases.cpu().numpy()})

    def answer(piece):
        own.take(piece, (answers := queue.SimpleQueue()).put)
        return answers.get(timeout=60)

    settings = Preprocessing(resize="stretch", canvas_hw=size_hw, channels=channels)
    task = EngineTask("", 0 if gpu_count() else None, 8, 1, [], settings.model_dump())
    engine = SimpleNamespace(batch_sizes={size_hw: (1, 8)}, launch=launch, use_on_this_thread=lambda: None)
    placings = Placings(task, (size_hw,), lambda _: (np.float32([[*size_hw, 1, 1, 0, 0]]), np.int32([size_hw])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_MOST_PIECES", 1)  # so that each piece meets the decoder of the last
        own = decoding.Pieces(task.device_id, placings, Batcher(engine, contextlib.nullcontext), contextlib.nullcontext)
    return answer


shared_engine_for = functools.cache(engine_for)


def admitted(cut):
    return admit_piece(cut.file, [one.place for one in cut.wanted], RULES, DEVICE)


def served_pixels(path, channels="rgb", **thinning):
    """Every frame as the server makes it, at its own size."""
    found = []
    for cut in pieces(path, ALL, 2**27, **thinning):
        _, outputs, error = shared_engine_for(cut.size_hw, channels)(admitted(cut))
        assert error is None
        found += list(outputs["LEVELS"])
    return found


def assert_nearly_equal(found, expected):
    """FFmpeg's conversion of colours rounds differently."""
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.subtract(found, expected)).mean(axis=(1, 2, 3)).max() < 1.5  # a neighbouring frame is over 8


@pytest.mark.parametrize("codec", SERVED)
def test_the_servers_frames_are_pyavs(large_video, codec):
    expected = [rgb for *_, rgb in by_pyav(large_video(codec))]
    assert_nearly_equal(served_pixels(large_video(codec)), expected)
    thinned = served_pixels(large_video(codec), "bgr", every=3, start=190)
    assert_nearly_equal(thinned, [rgb[..., ::-1] for rgb in expected[192::3]])


@pytest.mark.parametrize(
    "parameters",
    [
        "keyint=50",
        "keyint=24:bframes=16:b-adapt=0:ref=8:open-gop=1:scenecut=0",
        "keyint=12:bframes=2:b-adapt=0:b-pyramid=none:open-gop=1:scenecut=0:slices=4",
        "keyint=2:bframes=0:ref=1",
        "keyint=1",
    ],
)
def test_the_server_follows_other_orders_of_frames(tmp_path, parameters):
    path = write_large_video(tmp_path / "a.mkv", "h264", encoding={"x264-params": parameters})
    assert_nearly_equal(served_pixels(path), [rgb for *_, rgb in by_pyav(path)])


@pytest.mark.parametrize(("turns", "mirrored"), [*itertools.product(range(4), [False, True])])
def test_the_server_undoes_a_phones_turn(tmp_path, turns, mirrored):
    turn = lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)  # noqa: E731
    path = write_large_video(tmp_path / "a.mp4", SERVED[mirrored], 6, CROPPED_HW, prepare=turn)
    turned = [np.rot90(rgb, turns) for *_, rgb in by_pyav(path)]
    assert_nearly_equal(served_pixels(path), [one[:, ::-1] if mirrored else one for one in turned])


@pytest.mark.parametrize(
    ("bits", "matrix", "red", "blue", "is_full"),
    [
        (8, 1, 0.2126, 0.0722, False),
        (8, 1, 0.2126, 0.0722, True),
        (8, 2, 0.299, 0.114, False),
        (8, 6, 0.299, 0.114, True),
        (8, 9, 0.2627, 0.0593, False),
        (10, 9, 0.2627, 0.0593, False),
    ],
)
def test_the_servers_colours_follow_the_files_matrix_and_range(tmp_path, bits, matrix, red, blue, is_full):
    colour = np.array([40, 220, 70])
    picture, tag = flat(colour, matrix, red, blue, bits=bits, is_full=is_full, side=160)
    path = write_video(tmp_path / "a.mkv", SERVED[bits > 8], pictures=[picture] * 5, prepare=tag)
    np.testing.assert_allclose(served_pixels(path)[0][32, 32], colour, atol=3)  # a wrong matrix is off by over 8


def test_h265_need_not_be_coded_in_multiples_of_16(tmp_path):
    """As 1080p is not by x265's default preset."""
    path = write_large_video(tmp_path / "a.mp4", "h265", 10, (152, 192), encoding={"x265-params": "log-level=none"})
    with av.open(str(path)) as container:
        next(container.decode())
        assert container.streams.video[0].codec_context.coded_height == 152
    assert_nearly_equal(served_pixels(path), [rgb for *_, rgb in by_pyav(path)])


@pytest.mark.parametrize("codec", SERVED)
def test_pieces_in_any_order_share_one_decoder(large_video, monkeypatch, codec):
    opened, open_decoder = [], decoding.open_decoder
    monkeypatch.setattr(decoding, "open_decoder", lambda *given: opened.append(given) or open_decoder(*given))
    answer, cuts = engine_for(SIZE_HW), list(pieces(large_video(codec), ALL, 2**27))
    for cut in [*cuts[::-1], cuts[1], cuts[1]]:
        found = answer(admitted(cut)).outputs["LEVELS"]
        assert list(map(number_in, found)) == [one.number for one in cut.wanted]
    assert len(opened) == 1


@pytest.mark.parametrize("codec", SERVED)
def test_a_picture_that_the_decoder_does_not_give_is_an_error_and_not_an_earlier_piece(large_video, codec):
    answer, piece = shared_engine_for(SIZE_HW, "rgb"), admitted(next(pieces(large_video(codec), ALL, 2**27)))
    spoiled = [*piece.packets[:5], b"\0\0\1\xff\xff", *piece.packets[6:]]
    for packets, wanted in [(piece.packets[:20], piece.wanted), (spoiled, piece.wanted), (spoiled, [8])]:
        assert answer(piece).error is None
        _, outputs, error = answer(piece._replace(packets=packets, wanted=wanted))
        assert (outputs, error.partition(":")[0]) == ({}, "the server could not decode the video")


def test_admission_takes_the_size_from_the_stream_and_refuses_by_cause(large_video, tmp_path):
    file = write_large_video(tmp_path / "a.mp4", "h264", 10).read_bytes()
    size = b"\0\xc0\0\xa0\0\x48"  # in the sample description, before its resolution
    assert file.count(size) == 1
    piece = admit_piece(file.replace(size, b"\x0c\0\x0a\0\0\x48"), [0, 9], RULES, "gpu")
    assert (piece.format.upright_hw, len(piece.wanted)) == (SIZE_HW, 2)
    for data, places, rules, cause in [
        (file, [0, 10], {}, "below the file's 10 frames"),
        (file, [2, 1], {}, "FRAMES must be rising"),
        (file, [0], {"max_pixels": 1000}, "more than 1,000 pixels"),
        (file, [0], {"max_file_bytes": 1000}, "max_file_bytes"),
        (b"not a video" * 99, [0], {}, "no video"),
        (jpeg(), [0], {}, "its codec is mjpeg"),
        (large_video("vp9").read_bytes(), [0], {}, "its codec is vp9"),
        (joined(tmp_path).read_bytes(), [0], {}, "its format changes"),
        (remuxed([write_video(tmp_path / "1.mp4")], tmp_path / "c.mkv", skip=9).read_bytes(), [0], {}, "of a GOP"),
        (damaged(large_video("h264"), 20, tmp_path / "b.mp4", cut=False).read_bytes(), [0], {}, "a packet is damaged"),
    ]:
        with pytest.raises(Refusal, match=cause):
            admit_piece(data, places, RULES | rules, "gpu")
