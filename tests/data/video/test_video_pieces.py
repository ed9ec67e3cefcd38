"""The client's cutting of a video into pieces, against PyAV's frames."""

import logging

import av
import numpy as np
import pytest

from dalidet.data.video import frames
from dalidet.data.video.pieces import Piece, pieces
from dalidet.data.video.units import Irregular, Units
from tests.support.data.large_videos import (
    ALL,
    SIZE_HW,
    TIMES_MS,
    X264,
    by_pyav,
    collected,
    damaged,
    joined,
    remuxed,
    with_x264,
    write_large_video,
)
from tests.support.data.videos import number_in, write_video


@pytest.mark.parametrize(("codec", "ending"), [("h264", "mp4"), ("h264", "mkv"), ("h265", "mov"), ("h265", "mkv")])
def test_pieces_hold_pyavs_frames_and_a_broken_file_ends_as_on_the_client(large_video, tmp_path, codec, ending):
    path = large_video(codec, ending)
    expected, cuts = by_pyav(path), list(pieces(path, ALL, 2**27))
    assert [(type(one), one.size_hw) for one in cuts] == [(Piece, SIZE_HW)] * 3
    assert sum(len(one.file) for one in cuts) < path.stat().st_size + 3 * 5000  # each has its own header
    np.testing.assert_equal(collected(cuts), (expected, len(TIMES_MS), None))
    np.testing.assert_equal(collected(pieces(path, ALL, 2**27, every=7, start=120))[0], expected[126::7])
    for cut in (True, False):
        broken = damaged(path, 170, tmp_path / f"broken.{ending}", cut=cut)
        found, in_pieces, failure = collected(pieces(broken, ALL, 2**27))
        assert (100 <= in_pieces < len(found) < len(expected), "after frame" in failure) == (True, True)
        assert (found[-1][0] < 170) if cut else (found[-1][1] == expected[-1][1])
        own = [expected[number_in(rgb)] for *_, rgb in found]
        np.testing.assert_equal([one[1:] for one in found], [one[1:] for one in own])
        if cut or ending != "mkv":  # at a variable rate, nothing tells how many frames a broken cluster held
            assert [one[0] for one in found] == [one[0] for one in own]
        np.testing.assert_equal((found, 0, failure), collected(frames(broken)))


def test_frames_that_an_edit_list_hides_get_no_numbers(tmp_path):
    path = write_large_video(tmp_path / "a.mp4", "h264", 40, times_ms=range(-200, 9000, 40))
    expected = by_pyav(path)
    assert number_in(expected[0][2]) == 5
    np.testing.assert_equal(collected(pieces(path, ALL, 2**27)), (expected, 35, None))


def test_a_unit_that_hides_within_another_is_checked_too(tmp_path):
    with av.open(str(write_large_video(tmp_path / "a.mp4", "h264", 5))) as container:
        units, picture = Units(container.streams.video[0]), b"\x65\x88\x84"

    def with_hidden(unit):
        both = picture + b"\0\0\0\1" + unit
        return units.is_entry(av.Packet(len(both).to_bytes(4) + both))

    assert with_hidden(b"\x0a") is False  # the end of the sequence, as some editors write it
    for unit, cause in [(picture, "exactly one picture"), (b"\x67\x42\x11", "its format changes")]:
        with pytest.raises(Irregular, match=cause):
            with_hidden(unit)


@pytest.mark.parametrize(
    ("make", "in_pieces", "cause"),
    [
        (joined, 100, "its format changes"),
        (with_x264(f"{X264}:interlaced=1"), 0, "it is interlaced"),
        (with_x264("keyint=1"), 0, "it has only keyframes"),
        (with_x264(X264, prepare=lambda stream: setattr(stream, "pix_fmt", "yuv444p")), 0, "its pixels are yuv444p"),
        (with_x264("intra-refresh=1:keyint=10:bframes=0:scenecut=0:qp=4", 150), 0, "its keyframes are too far apart"),
        (
            lambda folder: write_large_video(
                folder / "a.mp4", "h265", 10, (152, 192), encoding={"x265-params": "log-level=none"}
            ),
            0,
            "it is coded as 192 x 152, not in multiples of 16",
        ),
        (lambda folder: write_large_video(folder / "a.ts", "h264", 30), 0, "its container is not MP4, MOV or MKV"),
        (lambda folder: write_large_video(folder / "a.mkv", "vp9", 30), 0, "its codec is vp9, not h264 or hevc"),
        (
            lambda folder: remuxed([write_video(folder / "1.mp4")], folder / "a.mkv", skip=9),
            0,
            "it begins in the middle of a GOP",
        ),
    ],
)
def test_an_irregular_video_is_decoded_by_the_client(tmp_path, caplog, make, in_pieces, cause):
    path = make(tmp_path)
    with caplog.at_level(logging.INFO, "dalidet"):
        found = collected(pieces(path, ALL[:2], 260_000))
    np.testing.assert_equal(found, (by_pyav(path), in_pieces, None))
    assert f"from frame {in_pieces} on: {cause}" in caplog.text


def test_timestamps_in_the_order_of_decoding_go_to_the_client_and_rise(tmp_path, caplog):
    path = remuxed([write_video(tmp_path / "1.mp4")], tmp_path / "a.mp4", in_order=True)
    with caplog.at_level(logging.INFO, "dalidet"):
        found, in_pieces, failure = collected(pieces(path, ALL, 2**27))
    assert (in_pieces, failure) == (0, None)
    assert "its timestamps may not follow the order of display" in caplog.text
    np.testing.assert_equal([rgb for *_, rgb in found], [rgb for *_, rgb in by_pyav(path)])
    assert np.diff([time_s for _, time_s, _ in found]).min() > 0
