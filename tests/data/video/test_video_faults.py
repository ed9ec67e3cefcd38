"""Cut, damaged, joined and padded files. Each frame shows its number, and is compared with PyAV's of a whole file."""

import contextlib

import av
import numpy as np
import pytest

from dalidet.data.video import decoding
from tests.support.data.large_videos import by_pyav
from tests.support.data.videos import number_in, read_all, write_steady, write_video

TS_BYTES = 188


@pytest.fixture(autouse=True, params=[1, 16])
def threads(request, monkeypatch):
    """FFmpeg takes one for each core, and with more it reports damage later."""
    demuxed = decoding.demuxed

    @contextlib.contextmanager
    def with_threads(*arguments):
        with demuxed(*arguments) as (container, stream):
            stream.codec_context.thread_count = request.param
            yield container, stream

    monkeypatch.setattr(decoding, "demuxed", with_threads)


def spans_of(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def assert_among(found, expected):
    np.testing.assert_equal([frame[:3] for frame in found], [expected[frame.number] for frame in found])


def assert_one_gap(path, expected, keyframe):
    found, failure = read_all(path)
    assert_among(found, expected)
    missing = sorted(set(range(len(expected))) - {frame.number for frame in found})
    assert missing == list(range(missing[0], keyframe))
    assert missing[0] >= keyframe - 13
    assert failure == f"is damaged after frame {missing[0] - 1}; frames {missing[0]} to {keyframe - 1} are left out"


@pytest.mark.parametrize(("encoder", "keyframe"), [("libx264", 20), ("libx265", 20), ("mpeg2video", 24)])
def test_a_lost_packet_costs_the_frames_up_to_the_next_keyframe(tmp_path, encoder, keyframe):
    path = write_steady(tmp_path / "a.ts", encoder)
    content, expected, spans = path.read_bytes(), by_pyav(path), spans_of(path)
    (start, _), (later, _) = spans[13], spans[16]
    for first, end in [(start, start + TS_BYTES), (start + TS_BYTES, start + 2 * TS_BYTES), (start, later + TS_BYTES)]:
        path.write_bytes(content[:first] + content[end:])
        assert_one_gap(path, expected, keyframe)


@pytest.mark.parametrize("codec", ["h264", "h265"])
@pytest.mark.parametrize(("index", "keyframe"), [(13, 20), (23, 30)])
def test_a_bad_frame_keeps_the_later_numbers_at_a_variable_rate(tmp_path, codec, index, keyframe):
    path = write_video(tmp_path / "a.mp4", codec)
    content, expected, (start, size) = path.read_bytes(), by_pyav(path), spans_of(path)[index]
    path.write_bytes(content[:start] + b"\xff" * size + content[start + size :])
    assert_one_gap(path, expected, keyframe)


def test_the_frames_of_a_broken_cluster_are_counted_by_their_time(tmp_path):
    path = write_steady(tmp_path / "a.mkv")
    content, expected, (start, size) = path.read_bytes(), by_pyav(path), spans_of(path)[14]
    path.write_bytes(content[: start - 3] + bytes(size) + content[start - 3 + size :])
    assert_one_gap(path, expected, 20)


def test_many_faults_are_one_failure(tmp_path):
    path = write_steady(tmp_path / "a.ts", counts=[50])
    content, expected, spans = bytearray(path.read_bytes()), by_pyav(path), spans_of(path)
    del content[spans[45][0] + 300 :]
    for index in (20, 0):
        del content[spans[index][0] + 8 * TS_BYTES : spans[index][0] + 9 * TS_BYTES]
    path.write_bytes(content)
    found, failure = read_all(path)
    assert_among(found, expected)
    assert failure.startswith("is damaged in 2 places, first before its first frame; frames 0 to 9, ")
    assert failure.endswith(f" to 29 are left out, and it is cut short after frame {found[-1].number}")


@pytest.mark.parametrize("encoder", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("first", [0, 21])
def test_joined_transport_streams_are_whole_and_their_times_go_on(tmp_path, encoder, first):
    parts = [write_steady(tmp_path / "1.ts", encoder, counts=[21], avoid_negative_ts="disabled", max_delay="700000")]
    parts += [write_steady(tmp_path / "2.ts", encoder, first=first, max_delay="700000")]
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    found, failure = read_all(path)
    assert failure is None
    np.testing.assert_equal([frame.rgb for frame in found], [rgb for part in parts for *_, rgb in by_pyav(part)])
    assert [frame.number for frame in found] == list(range(61))
    np.testing.assert_allclose(np.diff([frame.time_s for frame in found]), 0.04)


def test_a_joined_stream_with_another_number_is_read_and_the_loss_at_the_seam_is_named(tmp_path):
    parts = [write_steady(tmp_path / f"{pid}.ts", counts=[20], mpegts_start_pid=pid) for pid in ("256", "768")]
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    found, failure = read_all(path)
    assert [number_in(frame.rgb) for frame in found][-20:] == list(range(20))
    assert [frame.number for frame in found][-20:] == list(range(20, 40))
    assert failure.startswith("is damaged after frame 1") and failure.endswith("19 are left out")


def test_a_recording_that_begins_between_keyframes_or_is_padded_is_whole(tmp_path):
    path = write_steady(tmp_path / "a.ts")
    content = path.read_bytes()
    for changed, first in [(content[spans_of(path)[4][0] :], 10), (content + bytes(1000), 0), (content + bytes(7), 0)]:
        path.write_bytes(changed)
        found, failure = read_all(path)
        assert (failure, [(one.number, number_in(one.rgb)) for one in found]) == (None, [*enumerate(range(first, 40))])


def test_a_browsers_recording_may_end_with_the_first_byte_of_a_block(tmp_path):
    """Chromium hands over its recording in parts that end so, in clusters of unknown length."""
    content = write_steady(tmp_path / "a.mkv", live="1").read_bytes()
    head, mark, rest = content.rpartition(b"\x1f\x43\xb6\x75")
    length_bytes = 9 - rest[0].bit_length()
    for ending in (b"", b"\xa3", b"\xa0", mark, bytes(500)):
        (tmp_path / "a.mkv").write_bytes(head + mark + b"\xff" + rest[length_bytes:] + ending)
        found, failure = read_all(tmp_path / "a.mkv")
        assert (failure, len(found)) == (None, 40)


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        *(("a.ts", "libx265"), ("a.m2ts", "libx265"), ("a.vob", "libx265"), ("a.mpg", "mpeg2video")),
        *(("a.avi", "mpeg4"), ("a.flv", "libx264"), ("a.wmv", "wmv2"), ("a.mxf", "mpeg2video")),
        *(("a.webm", "libvpx"), ("a.ogv", "libvpx"), ("a.y4m", "rawvideo"), ("a.mjpeg", "mjpeg")),
        *(("a.hevc", "libx265"), ("a.h264", "libx264")),
    ],
)
def test_a_cut_is_noticed(tmp_path, name, encoder):
    path = write_steady(tmp_path / name, encoder, **({"page_duration": "100000"} if name == "a.ogv" else {}))
    content, (whole, failure) = path.read_bytes(), read_all(path)
    assert ([number_in(frame.rgb) for frame in whole], failure) == (list(range(40)), None)
    for share in (0.61, 0.72, 0.83):
        path.write_bytes(content[: int(share * len(content)) | 1])
        found, failure = read_all(path)
        assert failure.startswith("is cut short") and failure.endswith(f" after frame {len(found) - 1}")
        np.testing.assert_equal([one.rgb for one in found], [one.rgb for one in whole[: len(found)]])
        assert len(found) >= 10


def test_a_cut_is_noticed_anywhere_in_the_data_of_a_bare_streams_picture(tmp_path):
    """At about one place in twenty, the only sign is that the decoder gives up."""
    path = write_steady(tmp_path / "a.h264", counts=(9,))
    content, expected = path.read_bytes(), [rgb for _, _, rgb in by_pyav(path)]
    for start, size in spans_of(path)[2:]:
        for end in range(start + 30, start + size - 30, 53):
            path.write_bytes(content[:end])
            found, failure = read_all(path)
            assert failure and failure.startswith("is cut short"), end
            np.testing.assert_equal([frame.rgb for frame in found], expected[: len(found)])


@pytest.mark.parametrize("encoder", ["libx264", "mpeg4"])
def test_no_frame_is_given_that_a_lone_decoder_flags_as_corrupt(tmp_path, encoder):
    path, random, flagged = write_steady(tmp_path / "a.mp4", encoder, counts=(20,)), np.random.default_rng(0), 0
    content = path.read_bytes()
    for start, size in spans_of(path)[1:] * 6:
        place = start + random.integers(30, size - 30)
        path.write_bytes(content[:place] + random.bytes(20) + content[place + 20 :])
        with av.open(str(path)) as container:
            container.streams.video[0].thread_type = "NONE"
            corrupt = {number for number, picture in enumerate(container.decode(video=0)) if picture.is_corrupt}
        found, failure = read_all(path)
        assert not corrupt or (failure and corrupt.isdisjoint(frame.number for frame in found))
        flagged += bool(corrupt)
    assert flagged > 20


@pytest.mark.parametrize(("name", "encoder"), [("a.hevc", "libx265"), ("a.h264", "libx264")])
def test_a_bare_stream_that_ends_after_any_whole_packet_is_not_taken_for_cut(tmp_path, name, encoder):
    path = write_steady(tmp_path / name, encoder, counts=(14,))
    content = path.read_bytes()
    for count, (start, size) in enumerate(spans_of(path), 1):
        path.write_bytes(content[: start + size] + bytes(count % 2 * 100))
        found, failure = read_all(path)
        assert (len(found), failure) == (count, None)


@pytest.mark.parametrize("encoder", ["libx265", "ffv1"])
def test_a_nut_file_that_is_cut_within_a_frame_gives_no_wrong_one(tmp_path, encoder):
    path = write_steady(tmp_path / "a.nut", encoder, counts=(14,))
    content, expected, counts = path.read_bytes(), by_pyav(path), []
    assert read_all(path)[1] is None
    for start, size in spans_of(path)[4:]:
        path.write_bytes(content[: start + size // 2])
        found, failure = read_all(path)
        assert failure.startswith(("is cut short", "is damaged, unfinished"))
        assert_among(found, expected)
        counts.append(len(found))
    assert max(counts) > 4
