"""Frames of video files and of a live camera, against PyAV's own and against what was drawn into them."""

import itertools
import subprocess
import sys

import av
import numpy as np
import pytest

from dalidet import InputError
from dalidet.data.video import VideoWriter, frames, is_live, is_video
from tests.support.data.videos import TIMES_MS, flat, number_in, numbered, write_video

INDEX_FIRST = {"movflags": "faststart"}
LAYOUTS = [
    ("a.mp4", INDEX_FIRST),
    pytest.param("a.mov", INDEX_FIRST, marks=pytest.mark.slow),
    ("a.mkv", {}),
    pytest.param("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}, marks=pytest.mark.slow),
    pytest.param("recording.mkv", {"live": "1"}, marks=pytest.mark.slow),
]


def until_failure(path, message):
    good = []
    with pytest.raises(InputError, match=message):
        for frame in frames(path):
            good.append(frame)
    return good


def packets_of(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size, packet.pts) for packet in container.demux() if packet.size]


@pytest.mark.parametrize("codec", ["h264", "h265"])
@pytest.mark.parametrize(("name", "options"), LAYOUTS)
def test_frames_equal_pyavs_and_a_cut_file_gives_the_good_ones_and_one_failure(tmp_path, codec, name, options):
    path = write_video(tmp_path / name, codec, **options)
    packets = packets_of(path)
    assert [pts for *_, pts in packets] != sorted(pts for *_, pts in packets)  # it has B-frames
    with av.open(str(path)) as container:
        expected = [(number, one.time, one.to_ndarray(format="rgb24")) for number, one in enumerate(container.decode())]
    whole = list(frames(path))
    np.testing.assert_equal([frame[:3] for frame in whole], expected)
    assert [number_in(frame.rgb) for frame in whole] == list(range(len(TIMES_MS)))
    assert [round(1000 * (frame.time_s - whole[0].time_s)) for frame in whole] == TIMES_MS

    content = path.read_bytes()
    for count, share in itertools.product(range(14, 19), (0, 0.5)):  # before and within each kind of frame
        start, size, _ = packets[count]
        path.write_bytes(content[: start + int(share * size)])
        good = until_failure(path, rf"{name} is cut short after frame \d+$")
        assert count - 4 <= len(good) <= count  # up to three B-frames and the frame after them wait for each other
        np.testing.assert_equal([frame[:3] for frame in good], expected[: len(good)])


def test_every_and_start_keep_the_numbers(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    taken = [(frame.number, number_in(frame.rgb)) for frame in frames(path, every=7, start=8)]
    assert taken == [(14, 14), (21, 21), (28, 28), (35, 35)]
    assert list(frames(path, start=99)) == []
    with pytest.raises(InputError, match="every must be at least 1, not 0"):
        next(frames(path, every=0))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    content = write_video(tmp_path / "whole.mp4").read_bytes()
    write_video(tmp_path / "whole.ts")
    for name, file, message in [
        ("cut.mp4", content[: len(content) // 2], "is cut short and lacks its index"),
        ("empty.mkv", b"", "is damaged, unfinished or no video"),
        ("text.mov", b"not a video" * 99, "is damaged, unfinished or no video"),
        ("list.mp4", b"ffconcat version 1.0\nfile whole.ts\n", "is damaged, unfinished or no video"),
    ]:
        (tmp_path / name).write_bytes(file)
        assert until_failure(tmp_path / name, f"{name} {message}") == []
    (tmp_path / "cut.ts").write_bytes((tmp_path / "whole.ts").read_bytes()[:-100])
    until_failure(tmp_path / "cut.ts", "cut.ts is cut short after frame")
    until_failure(tmp_path / "absent.mp4", "absent.mp4: No such file")
    (tmp_path / "trailer.mp4").write_bytes(content + b"a camera's own notes")
    assert len(list(frames(tmp_path / "trailer.mp4"))) == len(TIMES_MS)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_turn_is_undone(tmp_path, turns, mirrored):
    pictures = [av.VideoFrame.from_ndarray(numbered(number), "rgb24") for number in (1, 2)]
    turn = lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)  # noqa: E731
    path = write_video(tmp_path / "a.mov", pictures=pictures, prepare=turn)
    with av.open(str(path)) as container:
        turned = [np.rot90(one.to_ndarray(format="rgb24"), turns) for one in container.decode()]
    np.testing.assert_equal(
        [frame.rgb for frame in frames(path)], [one[:, ::-1] if mirrored else one for one in turned]
    )


@pytest.mark.parametrize(
    ("codec", "bits", "matrix", "red", "blue", "is_full"),
    [
        ("h264", 8, 1, 0.2126, 0.0722, False),
        ("h264", 8, 1, 0.2126, 0.0722, True),
        ("h264", 8, 6, 0.299, 0.114, False),
        ("h264", 8, 2, 0.299, 0.114, False),  # no tag
        ("h265", 8, 6, 0.299, 0.114, True),
        ("h265", 10, 9, 0.2627, 0.0593, False),
    ],
)
def test_colours_follow_the_files_matrix_and_range(tmp_path, codec, bits, matrix, red, blue, is_full):
    colour = np.array([40, 220, 70])
    picture, tag = flat(colour, matrix, red, blue, bits=bits, is_full=is_full)
    pictures = [picture] * 5  # with fewer than its B-frames need, x265 leaves the decoding time unset
    frame, *_ = frames(write_video(tmp_path / "a.mkv", codec, pictures=pictures, prepare=tag))
    np.testing.assert_allclose(frame.rgb[32, 32], colour, atol=3)  # rounding; a wrong matrix or range is off by over 8


@pytest.mark.parametrize(("name", "size_hw"), [("a.mp4", (64, 96)), ("b: c.mp4", (51, 97)), ("a.mkv", (65, 96))])
def test_the_writer_keeps_times_sizes_and_colours(tmp_path, name, size_hw):
    colours = [(7 * number, 220, 70) for number in range(len(TIMES_MS))]
    with VideoWriter(tmp_path / name) as writer:
        for colour, time_ms in zip(colours, TIMES_MS, strict=True):
            writer.write(np.full((*size_hw, 3), colour, np.uint8), 2 + time_ms / 1000)
        writer.write(np.full((20, 20, 3), colours[-1], np.uint8), 0)
    with av.open(str(tmp_path / name)) as container:
        written = [(one.time, one.to_ndarray(format="rgb24")) for one in container.decode()]
    assert [round(1000 * time_s) for time_s, _ in written] == [*TIMES_MS, TIMES_MS[-1] + 1]
    assert {rgb.shape for _, rgb in written} == {(*size_hw, 3)}
    np.testing.assert_allclose([rgb[9, 9] for _, rgb in written], [*colours, colours[-1]], atol=6)  # it is lossy


def test_the_writer_names_what_it_cannot_write(tmp_path):
    with VideoWriter(tmp_path / "absent/a.mp4") as writer:
        with pytest.raises(InputError, match=r"not float64 of shape \(4, 4\)"):
            writer.write(np.zeros((4, 4)), 0)
        with pytest.raises(InputError, match=r"cannot write .*a\.mp4: No such file"):
            writer.write(numbered(0), 0)


def test_names_tell_files_from_live_sources():
    assert all(map(is_video, ["a.MP4", "s3://b/a.mkv", "https://host/a.mov?signature=x"]))
    assert not any(map(is_video, ["a.jpg", "mp4", "https://host/a.jpg?from=a.mp4"]))
    assert all(map(is_live, ["rtsp://host/a", "RTMP://host/a", "/dev/video12"]))
    assert not any(map(is_live, ["a.mp4", "https://host/a.mp4", "/dev/video1.mp4"]))


def test_without_the_extras_the_modules_load_and_name_them():
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["av", "fsspec", "s3fs", "gcsfs", "botocore"]))
        from dalidet import InputError
        from dalidet.data.remote import files
        from dalidet.data import video
        for use, name in [(video.frames, "a.mp4"), (files.version_of, "s3://b/k"), (files.version_of, "gs://b/k")]:
            try:
                list(use(name))
            except InputError as error:
                print(str(error).split()[-2])
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["[video]", "[s3]", "[gcs]"], done.stderr
