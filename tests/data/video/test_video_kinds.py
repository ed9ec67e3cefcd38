"""Times, shapes, colours and streams of the kinds of file that people have, and images that are videos."""

import io
import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from dalidet.client import predict
from dalidet.data.documents.single import several_in
from dalidet.data.media import Kind, identify
from dalidet.data.video import VideoWriter, frames
from dalidet.data.video.pieces import Piece, pieces
from tests.client.runs.test_predict import lines, stop_at
from tests.data.shards.test_shards import web_server
from tests.support.data.large_videos import ALL, by_pyav, collected
from tests.support.data.videos import flat, number_in, numbered, read_all, with_aspect, write_steady, write_video


def saved(kind, numbers, **options):
    first, *others = (Image.fromarray(numbered(number)) for number in numbers)
    first.save(file := io.BytesIO(), kind, **({"save_all": True, "append_images": others} if others else {}), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        *itertools.product(["a.avi", "a.vob", "a.ts"], ["libx264", "mpeg2video", "mpeg4"]),
        *(("a.asf", "libx264"), ("a.vob", "libx265"), ("a.h264", "libx264"), ("a.mjpeg", "mjpeg")),
    ],
)
def test_times_rise_steadily_with_b_frames(tmp_path, name, encoder):
    path = write_steady(tmp_path / name, encoder)
    found = list(frames(path))
    assert [number_in(frame.rgb) for frame in found] == list(range(40))
    np.testing.assert_allclose(np.diff([frame.time_s for frame in found]), 0.04)
    with av.open(str(path)) as container:
        container.flags &= ~av.container.Flags.gen_pts.value  # as in ffprobe
        guesses = [(one.best_effort_timestamp, container.streams[0].time_base) for one in container.decode()]
    for frame, (ticks, tick_s) in zip(found, guesses, strict=True):
        assert ticks is None or frame.time_s == pytest.approx(ticks * tick_s)


@pytest.mark.parametrize("first_s", [-0.82, 50_001, 1.7e9])
def test_a_drawn_video_starts_at_0_and_keeps_its_length(tmp_path, first_s):
    with VideoWriter(tmp_path / "a.mp4") as writer:
        for number in range(20):
            writer.write(numbered(number), first_s + number / 10 + (40_000 if number >= 10 else 0))
    expected = [number / 10 + (0.9 if number >= 10 else 0) for number in range(20)]  # the long pause lasts a second
    np.testing.assert_allclose([time_s for _, time_s, _ in by_pyav(tmp_path / "a.mp4")], expected, atol=1e-4)
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.duration / 1e6 == pytest.approx(3 - 0.1, abs=1e-3)


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(2), 192), (Fraction(2, 3), 64)])
@pytest.mark.parametrize(("name", "encoder"), [("a.mp4", "libx264"), ("a.mkv", "libx265"), ("a.ts", "libx264")])
def test_pixels_are_made_square_and_never_by_the_server(tmp_path, name, encoder, aspect, width):
    path = write_steady(tmp_path / name, encoder, counts=[12], prepare=with_aspect(aspect))
    found, in_pieces, _ = collected(pieces(path, ALL, 2**27))
    with av.open(str(path)) as container:
        expected = [one.to_ndarray(width=width, format="rgb24") for one in container.decode()]
    np.testing.assert_equal(([rgb for *_, rgb in found], in_pieces), (expected, 0))


def test_the_aspect_is_applied_before_a_turn_and_may_change(tmp_path):
    def turned(stream):
        with_aspect(Fraction(2))(stream)
        stream.set_display_rotation(90)

    assert next(frames(write_steady(tmp_path / "a.mp4", counts=[5], prepare=turned))).rgb.shape == (192, 64, 3)
    parts = [write_steady(tmp_path / f"{wide}.ts", counts=[15], prepare=with_aspect(Fraction(wide))) for wide in (2, 1)]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in [*parts, parts[0]]))
    assert [frame.rgb.shape[1] for frame in frames(tmp_path / "a.ts")] == [192] * 15 + [96] * 15 + [192] * 15


@pytest.mark.parametrize("matrix", range(18))
def test_a_colour_matrix_is_read_or_named(tmp_path, matrix):
    path = write_steady(tmp_path / "a.mp4", counts=[5])
    with av.open(str(path)) as source, av.open(str(tmp_path / "b.mp4"), "w") as target:
        track = target.add_stream_from_template(source.streams[0])
        tagger = av.bitstream.BitStreamFilterContext(
            f"h264_metadata=matrix_coefficients={matrix}", source.streams[0], track
        )
        for packet in itertools.chain.from_iterable(map(tagger.filter, source.demux())):
            packet.stream = track
            target.mux(packet)
    found, failure = read_all(tmp_path / "b.mp4")
    if matrix == 8 or matrix >= 10:
        assert failure.startswith(
            "has the colour matrix " + {8: "YCgCo,", 10: "BT.2020 with", 14: "ICtCp"}.get(matrix, "")
        )
    else:
        assert ([number_in(frame.rgb) for frame in found], failure) == (list(range(5)), None)


@pytest.mark.parametrize(
    ("curve", "signal", "expected"),
    [
        (18, (0.38, 0.38, 0.38), (109, 109, 109)),  # ITU-R BT.2408's grey card of 26 cd/m2, in HLG
        (16, (0.38, 0.38, 0.38), (109, 109, 109)),  # and in PQ
        (18, (0.75, 0.75, 0.75), (232, 232, 232)),  # white paper leaves room above it
        (16, (0.58, 0.58, 0.58), (232, 232, 232)),
        (18, (1, 1, 1), (251, 251, 251)),
        (16, (0.43, 0.335, 0.2932), (153, 77, 64)),  # BT.709's (60%, 30%, 25%) by BT.2087 and BT.2100
    ],
)
def test_hdr_is_tone_mapped_by_the_client(tmp_path, curve, signal, expected):
    picture, tag = flat(255 * np.array(signal), 9, 0.2627, 0.0593, bits=10)

    def as_hdr(stream):
        tag(stream)
        stream.codec_context.color_trc, stream.codec_context.color_primaries = curve, 9

    path = write_video(tmp_path / "a.mp4", "h265", pictures=[picture] * 5, prepare=as_hdr)
    found, in_pieces, _ = collected(pieces(path, ALL, 2**27))
    assert in_pieces == 0
    np.testing.assert_allclose(found[0][2][32, 32], expected, atol=5)  # the curves are steep, and 8 bits are rounded


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_every_stream_is_read_but_a_cover(tmp_path, name):
    path = write_steady(tmp_path / name, counts=[12, 1, 15])
    expected = [(0, number, number) for number in range(12)] + [(1, number, 200 + number) for number in range(15)]
    decoded = [read.decoded() if isinstance(read, Piece) else [read] for read in pieces(path, ALL, 2**27)]
    for found in (frames(path), itertools.chain(*decoded)):
        assert [(frame.stream, frame.number, number_in(frame.rgb)) for frame in found] == expected


def test_a_dash_cams_streams_are_predicted_resumed_drawn_and_labelled(server, tmp_path):
    path, out = write_steady(tmp_path / "a.mp4", counts=[6, 8], prepare=with_aspect(Fraction(2))), tmp_path / "out"
    options = {"url": server.grpc_url, "every": 2, "draw": True, "labels": "yolo"}
    with pytest.raises(KeyboardInterrupt):
        predict(path, out, on_progress=stop_at(5), **options)
    assert predict(path, out, **options)["failed"] == 0
    expected = [(str(path), number, 192) for number in (0, 2, 4)] + [(f"{path}#stream2", n, 192) for n in (0, 2, 4, 6)]
    assert [(line["source"], line["frame"], line["width"]) for line in lines(out)] == expected
    drawn = {video.name: [rgb.shape for *_, rgb in by_pyav(video)] for video in (out / "drawn").glob("*.mp4")}
    assert drawn == {"a.boxes.mp4": [(64, 192, 3)] * 3, "a@stream2.boxes.mp4": [(64, 192, 3)] * 4}
    assert number_in(np.asarray(Image.open(out / "labels/images/a@stream2@000006.jpg"))) == 106


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_video_and_a_still_is_not(tmp_path, kind):
    content, still = saved(kind, range(5), duration=[40, 100, 30, 200, 40]), saved(kind, [1])
    files = {f"a.{kind}": content, "a": content, f"b.{kind}": still, "b": still}
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    with web_server(tmp_path) as site:
        for folder in (tmp_path, site):
            assert [identify(f"{folder}/{name}") for name in files] == [Kind.VIDEO] * 2 + [Kind.IMAGE] * 2
    found = [(frame.number, frame.time_s, number_in(frame.rgb)) for frame in frames(tmp_path / "a")]
    assert found == [(0, 0, 0), (1, 0.04, 1), (2, 0.14, 2), (3, 0.17, 3), (4, 0.37, 4)]
    assert [frame.number for frame in pieces(tmp_path / "a", ALL, 2**27, every=2, start=1)] == [2, 4]
    if kind in ("GIF", "PNG"):  # which FFmpeg reads too
        np.testing.assert_equal([frame[:3] for frame in frames(tmp_path / "a")], by_pyav(tmp_path / "a"))
        (tmp_path / "a").write_bytes(content[: len(content) * 7 // 10])
        assert read_all(tmp_path / "a")[1] == "is cut short or damaged after frame 2"


def test_jpegs_in_a_row_are_a_video_unless_they_are_one_photo(tmp_path):
    jpegs = [saved("JPEG", [number]) for number in range(3)]
    Image.new("L", (48, 32)).save(depth := io.BytesIO(), "JPEG")
    videos = {"a.mjpeg": b"".join(jpegs), "b": b"\0\0".join(jpegs)}
    videos["c"] = b"".join(b"--a\r\nContent-Type: image/jpeg\r\n\r\n" + one + b"\r\n" for one in jpegs)
    for name, file in (videos | {"stereo": saved("MPO", [1, 2]), "depth": jpegs[0] + depth.getvalue()}).items():
        (tmp_path / name).write_bytes(file)
        assert several_in(file) == ("an MJPEG video" if name in ("a.mjpeg", "b") else None)
        assert identify(str(tmp_path / name)) == (Kind.VIDEO if name in videos else Kind.IMAGE)
    for name in videos:
        assert [number_in(frame.rgb) for frame in frames(tmp_path / name)] == [0, 1, 2]
