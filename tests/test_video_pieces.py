"""Video that the server decodes, against PyAV's frames: the cutting, DALI's pixels, and `predict` on both ways.

On a GPU the server's tests run H.264 and H.265 through NVDEC. On a CPU they run VP9, which DALI can decode there.
"""

import functools
import io
import itertools
import json
import logging

import av
import numpy as np
import pytest
from onnx_models import save_onnx
from PIL import Image
from samples import encode, jpeg
from servers import ROOT, executions, plain_call, started
from tritonclient.utils import InferenceServerException
from videos import flat, number_in, numbered, write_video

from dalidet import InputError
from dalidet.admit import Refusal
from dalidet.card import Preprocessing
from dalidet.client import predictions
from dalidet.data.video import Frame, frames
from dalidet.data.video_packets import as_mp4, first_picture
from dalidet.data.video_pieces import Piece, pieces
from dalidet.data.video_units import Irregular, Units
from dalidet.inventory import cards_in
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.dali.graphs import serialize
from dalidet.pipelines.dali.video import video_graph
from dalidet.server.backends import pieces as admission
from dalidet.server.backends.pieces import admit_piece
from dalidet.server.engines.video import wanted_pixels

DEVICE, SERVED = ("gpu", ["h264", "h265"]) if gpu_count() else ("cpu", ["vp9"])
ALL = ("h264", "hevc", "vp9")
SIZE_HW = (160, 192)  # NVDEC takes no H.265 under 144 pixels
CROPPED_HW = (150, 182)  # which H.264 and H.265 code as SIZE_HW
TIMES_MS = list(itertools.accumulate([40, 20, 100, 33, 67] * 50, initial=0))
RULES = {"max_file_bytes": 2**27, "max_pixels": 2**28}
X264 = "bframes=3:b-adapt=0:keyint=10:scenecut=0:threads=1"


def filmed(path, codec, count=None, size_hw=SIZE_HW, **options):
    """`numbered` frames, with a photo that moves in place of their noise."""
    photo = np.asarray(Image.open(ROOT / "pipelines/models/onnx/photos/coffee.jpg").resize((448, 80)))
    pictures = [numbered(number, *SIZE_HW) for number in range(count or len(TIMES_MS))]
    for number, picture in enumerate(pictures):
        picture[80:] = photo[:, number : number + 192]
    pictures = [av.VideoFrame.from_ndarray(picture[: size_hw[0], : size_hw[1]].copy(), "rgb24") for picture in pictures]
    return write_video(path, codec, pictures=pictures, **{"times_ms": TIMES_MS} | options)


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    return functools.cache(
        lambda codec, ending="mp4": filmed(folder / f"{codec}.{ending}", codec, movflags="faststart")
    )


def by_pyav(path):
    with av.open(str(path)) as container:
        return [(number, one.time, one.to_ndarray(format="rgb24")) for number, one in enumerate(container.decode())]


def collected(parts):
    """The frames, with each piece decoded on its own; how many of them lay in pieces; and the failure."""
    found, in_pieces = [], 0
    try:
        for part in parts:
            found += map(tuple, [part] if isinstance(part, Frame) else part.decoded())
            in_pieces += len(part.wanted) if isinstance(part, Piece) else 0
    except InputError as error:
        return found, in_pieces, str(error)
    return found, in_pieces, None


def damaged(path, index, target, *, cut):
    with av.open(str(path)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][index]
    content = bytearray(path.read_bytes())
    content[start + size // 2 if cut else start : None if cut else start + size] = b"" if cut else bytes(size)
    target.write_bytes(content)
    return target


@pytest.mark.parametrize(("codec", "ending"), [("h264", "mp4"), ("h264", "mkv"), ("h265", "mov"), ("h265", "mkv")])
def test_pieces_hold_pyavs_frames_and_a_broken_file_ends_as_on_the_client(film, tmp_path, codec, ending):
    path = film(codec, ending)
    expected, parts = by_pyav(path), list(pieces(path, ALL, 2**27))
    assert [(type(one), one.size_hw) for one in parts] == [(Piece, SIZE_HW)] * 3
    assert sum(len(one.file) for one in parts) < path.stat().st_size + 3 * 5000  # each has its own header
    np.testing.assert_equal(collected(parts), (expected, len(TIMES_MS), None))
    np.testing.assert_equal(collected(pieces(path, ALL, 2**27, every=7, start=120))[0], expected[126::7])
    for cut in (True, False):
        broken = damaged(path, 170, tmp_path / f"broken.{ending}", cut=cut)
        found, in_pieces, failure = collected(pieces(broken, ALL, 2**27))
        assert (100 <= in_pieces < len(found) <= 170, "after frame" in failure) == (True, True)
        np.testing.assert_equal((found, 0, failure), collected(frames(broken)))


def test_frames_that_an_edit_list_hides_get_no_numbers(tmp_path):
    path = filmed(tmp_path / "a.mp4", "h264", 40, times_ms=range(-200, 9000, 40))
    expected = by_pyav(path)
    assert number_in(expected[0][2]) == 5
    np.testing.assert_equal(collected(pieces(path, ALL, 2**27)), (expected, 35, None))


def test_a_unit_that_hides_within_another_is_checked_too(tmp_path):
    with av.open(str(filmed(tmp_path / "a.mp4", "h264", 5))) as container:
        units, picture = Units(container.streams.video[0]), b"\x65\x88\x84"

    def with_hidden(unit):
        both = picture + b"\0\0\0\1" + unit
        return units.is_entry(av.Packet(len(both).to_bytes(4) + both))

    assert with_hidden(b"\x0a") is False  # the end of the sequence, as some editors write it
    for unit, cause in [(picture, "exactly one picture"), (b"\x67\x42\x11", "its format changes")]:
        with pytest.raises(Irregular, match=cause):
            with_hidden(unit)


def remuxed(sources, target, *, skip=0, in_order=False):
    with av.open(str(target), "w") as out:
        track, offset = None, 0
        for source in sources:
            with av.open(str(source)) as container:
                track = track or out.add_stream_from_template(container.streams.video[0])
                for packet in [one for one in container.demux() if one.size][skip:]:
                    packet.pts, packet.dts = offset + (packet.dts if in_order else packet.pts), offset + packet.dts
                    packet.stream, end = track, packet.pts
                    out.mux(packet)
            offset = end + 10_000
    return target


def joined(folder):
    """Two sizes in one file, the second with its parameter sets among the packets."""
    encoding = {"x264-params": f"{X264}:repeat-headers=1"}
    second = write_video(folder / "2.mp4", encoding=encoding)
    return remuxed([filmed(folder / "1.mp4", "h264", 150, encoding=encoding), second], folder / "a.mp4")


def with_x264(parameters, count=30, **options):
    return lambda folder: filmed(folder / "a.mp4", "h264", count, encoding={"x264-params": parameters}, **options)


@pytest.mark.parametrize(
    ("make", "in_pieces", "cause"),
    [
        (joined, 100, "its format changes"),
        (with_x264(f"{X264}:interlaced=1"), 0, "it is interlaced"),
        (with_x264("keyint=1"), 0, "it has only keyframes"),
        (with_x264(X264, prepare=lambda stream: setattr(stream, "pix_fmt", "yuv444p")), 0, "its pixels are yuv444p"),
        (with_x264("intra-refresh=1:keyint=10:bframes=0:scenecut=0:qp=4", 150), 0, "its keyframes are too far apart"),
        (
            lambda folder: filmed(folder / "a.mp4", "h265", 10, (152, 192), encoding={"x265-params": "log-level=none"}),
            0,
            "it is coded as 192 x 152, not in multiples of 16",
        ),
        (lambda folder: filmed(folder / "a.ts", "h264", 30), 0, "its container is not MP4, MOV or MKV"),
        (lambda folder: filmed(folder / "a.mkv", "vp9", 30), 0, "its codec is vp9, not h264 or hevc"),
        (
            lambda folder: remuxed([write_video(folder / "1.mp4")], folder / "a.mp4", in_order=True),
            0,
            "its timestamps may not follow the order of display",
        ),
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


def served_pixels(path, channels="rgb", **thinning):
    """Every frame as the server's pipeline makes it, at its own size."""
    [card], found = cards_in(ROOT / "model_repository").values(), []
    for part in pieces(path, ALL, 2**27, **thinning):
        settings = Preprocessing(resize="stretch", canvas_hw=part.size_hw, channels=channels)
        own = card.model_copy(update={"device": DEVICE, "preprocessing": settings})
        piece, file = admit_piece(part.file, [one.place for one in part.wanted], RULES, DEVICE)
        arguments = piece, np.frombuffer(file, np.uint8), np.int32([piece.size_hw])
        for pixels in wanted_pixels(serialize(video_graph(own), own), 0 if gpu_count() else None, *arguments):
            found += list(255 * pixels.cpu().numpy())
    return found


def assert_nearly_equal(found, expected):
    """The two decoders spread the colour of four pixels differently."""
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.subtract(found, expected)).mean(axis=(1, 2, 3)).max() < 1.5  # a neighbouring frame is over 8


@pytest.mark.parametrize("codec", SERVED)
def test_the_servers_frames_are_pyavs(film, codec):
    expected = [rgb for *_, rgb in by_pyav(film(codec))]
    assert_nearly_equal(served_pixels(film(codec)), expected)
    thinned = served_pixels(film(codec), "bgr", every=3, start=190)
    assert_nearly_equal(thinned, [rgb[..., ::-1] for rgb in expected[192::3]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "parameters",
    [
        "keyint=50",
        "keyint=24:bframes=16:b-adapt=0:ref=8:open-gop=1:scenecut=0",
        "keyint=12:bframes=2:b-adapt=0:b-pyramid=none:open-gop=1:scenecut=0:slices=4",
        "keyint=2:bframes=0:ref=1",
    ],
)
def test_nvdec_follows_other_orders_of_frames(tmp_path, parameters):
    path = filmed(tmp_path / "a.mkv", "h264", encoding={"x264-params": parameters})
    assert_nearly_equal(served_pixels(path), [rgb for *_, rgb in by_pyav(path)])


@pytest.mark.parametrize(("turns", "mirrored"), [*itertools.product(range(4), [False, True])])
def test_the_server_undoes_a_phones_turn(tmp_path, turns, mirrored):
    turn = lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)  # noqa: E731
    path = filmed(tmp_path / "a.mp4", SERVED[-1 if mirrored else 0], 6, CROPPED_HW, prepare=turn)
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
        pytest.param(10, 9, 0.2627, 0.0593, False, marks=pytest.mark.gpu),
    ],
)
def test_the_servers_colours_follow_the_files_matrix_and_range(tmp_path, bits, matrix, red, blue, is_full):
    colour = np.array([40, 220, 70])
    picture, tag = flat(colour, matrix, red, blue, bits=bits, is_full=is_full, side=160)
    path = write_video(tmp_path / "a.mkv", SERVED[-1 if bits > 8 else 0], pictures=[picture] * 5, prepare=tag)
    np.testing.assert_allclose(served_pixels(path)[0][32, 32], colour, atol=3)  # a wrong matrix is off by over 8


@pytest.mark.parametrize("codec", SERVED)
def test_a_picture_that_the_decoder_does_not_give_is_an_error(tmp_path, codec):
    [card] = cards_in(ROOT / "model_repository").values()
    card = card.model_copy(update={"device": DEVICE})
    piece, file = admit_piece(filmed(tmp_path / "a.mp4", codec, 10).read_bytes(), [0], RULES, DEVICE)
    for length in (11, 20):
        arguments = piece._replace(length=length), np.frombuffer(file, np.uint8), np.int32([SIZE_HW])
        with pytest.raises(RuntimeError, match=r"DALI could not decode the video: .+"):
            list(wanted_pixels(serialize(video_graph(card), card), 0 if gpu_count() else None, *arguments))


@pytest.mark.gpu
def test_a_piece_of_which_nvdec_gives_nothing_is_an_error_and_not_an_earlier_ones_frames(film, monkeypatch):
    monkeypatch.setitem(admission._FILTERS, "h264", "null")  # the second piece then lacks its header
    with pytest.raises(RuntimeError, match="DALI could not decode the video: the decoder gave"):
        served_pixels(film("h264"))


def test_an_admitted_piece_of_an_open_gop_decodes_from_its_packets_alone(film):
    """As NVDEC gets it, through the filter that DALI uses."""
    part = list(pieces(film("h264"), ALL, 2**27))[1]
    piece, file = admit_piece(part.file, [0], RULES, "gpu")
    with av.open(io.BytesIO(file)) as container:
        [stream], decoder = container.streams, av.CodecContext.create("h264", "r")
        rewriter = av.BitStreamFilterContext("h264_mp4toannexb", stream)
        packets = [copy for packet in container.demux() if packet.size for copy in rewriter.filter(packet)]
        assert stream.frames == len(packets) + 8 == piece.length + 8
    pictures = [one for packet in [*packets, None] for one in decoder.decode(packet)]
    numbers = [number_in(one.to_ndarray(format="rgb24")) for one in pictures]
    assert [numbers[one.place] for one in part.wanted] == [one.number for one in part.wanted]


@pytest.mark.parametrize(("codec", "rewriter"), [("h264", "h264_metadata"), ("h265", "hevc_metadata")])
def test_dali_gets_the_uncropped_picture_so_that_it_reuses_its_decoders(tmp_path, codec, rewriter):
    path = filmed(tmp_path / "a.mp4", codec, 10, CROPPED_HW)
    piece, admitted = admit_piece(path.read_bytes(), [0], RULES, "gpu")
    assert (piece.size_hw, admitted.count(b"\0\xc0\0\xa0\0\x48")) == (CROPPED_HW, 1)
    with av.open(io.BytesIO(admitted)) as whole, av.open(str(path)) as cropped:
        found, expected = (next(container.decode()).to_ndarray() for container in (whole, cropped))
    assert found.shape == (240, 192)  # luma, and then chroma
    np.testing.assert_equal(found[:150, :182], expected[:150])
    with av.open(str(path)) as container:
        [stream], packets = container.streams, [packet for packet in container.demux() if packet.size]
        shifted = as_mp4(stream, packets, first_picture(stream, packets[0]), f"{rewriter}=crop_top=4:crop_bottom=6")
    with pytest.raises(Refusal, match="it is cropped at the top"):
        admit_piece(shifted, [0], RULES, "gpu")


def test_admission_takes_the_size_from_the_stream_and_refuses_by_cause(film, tmp_path):
    file = filmed(tmp_path / "a.mp4", "h264", 10).read_bytes()
    size = b"\0\xc0\0\xa0\0\x48"  # in the sample description, before its resolution
    assert file.count(size) == 1
    piece, admitted = admit_piece(file.replace(size, b"\x10\0\x10\0\0\x48"), [0, 9], RULES, "gpu")
    assert (piece.size_hw, piece.length, admitted.count(size)) == (SIZE_HW, 10, 1)
    for data, places, rules, cause in [
        (file, [0, 10], {}, "below the file's 10 frames"),
        (file, [2, 1], {}, "FRAMES must be rising"),
        (file, [0], {"max_pixels": 1000}, "more than 1,000 pixels"),
        (file, [0], {"max_file_bytes": 1000}, "max_file_bytes"),
        (jpeg(), [0], {}, "no video"),
        (film("vp9").read_bytes(), [0], {}, "its codec is vp9"),
        (joined(tmp_path).read_bytes(), [0], {}, "its format changes"),
        (with_x264("keyint=1")(tmp_path).read_bytes(), [0], {}, "it has only keyframes"),
        (remuxed([write_video(tmp_path / "1.mp4")], tmp_path / "c.mkv", skip=9).read_bytes(), [0], {}, "of a GOP"),
        (damaged(film("h264"), 20, tmp_path / "b.mp4", cut=False).read_bytes(), [0], {}, "a packet is damaged"),
    ]:
        with pytest.raises(Refusal, match=cause):
            admit_piece(data, places, RULES | rules, "gpu")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    model = str(save_onnx(folder / "yolo.onnx", "raw"))
    recipe = Recipe(model=model, engine="compiled", precision="fp32", max_batch_size=4, onnx={"antialias": True})
    with started(build_repository(recipe, folder / "repository"), only=["detect", "detect_video"]) as server:
        yield server


@pytest.fixture
def predict(compiled, monkeypatch, tmp_path):
    """Returns the lines, the failures, and how many stills and pieces the server has got."""
    monkeypatch.setitem(predictions._SENT_UNDECODED, "cpu", ALL)

    def run(*sources, **options):
        before = [executions(compiled, name) for name in ("detect", "detect_video")]
        predictions.predict(sources, tmp_path / "out", url=compiled.grpc_url, min_score=0, **options)
        after = [executions(compiled, name) for name in ("detect", "detect_video")]
        lines, failures = (
            [json.loads(line) for line in (tmp_path / "out" / name).read_text().splitlines()]
            for name in ("predictions.jsonl", "failures.jsonl")
        )
        return lines, failures, np.subtract(after, before)[:, 0].tolist()

    return run


def assert_as_on_the_client(server, lines, expected):
    assert [(one["frame"], one["time_s"], one["height"], one["width"]) for one in lines] == [
        (number, round(time_s, 6), *rgb.shape[:2]) for number, time_s, rgb in expected
    ]
    for line, (*_, rgb) in zip(lines[::5], expected[::5], strict=True):
        answer = plain_call(server, "detect", IMAGE=encode(Image.fromarray(rgb)))
        served = np.column_stack([answer["BOXES"][0], 50 * answer["SCORES"][0]])
        found = np.array([[*one["box_xyxy"], 50 * one["score"]] for one in line["detections"][:10]])
        assert np.median(np.abs(found[:, None] - served).max(axis=2).min(axis=1)) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("codec", SERVED)
def test_predict_sends_pieces_and_no_frame(compiled, predict, film, tmp_path, codec):
    turned = filmed(tmp_path / "turned.mp4", codec, 20, prepare=lambda stream: stream.set_display_rotation(90))
    lines, failures, sent = predict(film(codec), turned)
    assert (failures, sent) == ([], [0, 4])
    upright = [(number, time_s, np.rot90(rgb)) for number, time_s, rgb in by_pyav(turned)]
    assert_as_on_the_client(compiled, lines, by_pyav(film(codec)) + upright)


@pytest.mark.slow
def test_a_cut_video_resumes_within_a_piece_and_fails_once(compiled, predict, film, tmp_path):
    def stop(done, _):
        if done == 10:
            raise KeyboardInterrupt

    cut = damaged(film(SERVED[0]), 170, tmp_path / "cut.mp4", cut=True)
    with pytest.raises(KeyboardInterrupt):
        predict(cut, every=3, on_progress=stop)
    lines, [failure], [stills, sent_pieces] = predict(cut, every=3)
    good, _, cause = collected(frames(cut, every=3))
    assert (failure["error"], sent_pieces, 0 < stills < 30) == (cause, 1, True)
    assert_as_on_the_client(compiled, lines, good)


@pytest.mark.slow
def test_the_client_decodes_a_piece_that_the_server_cannot(compiled, predict, tmp_path, caplog):
    path = write_video(tmp_path / "a.mp4", "h265")  # too small for NVDEC, and not a CPU's codec
    lines, failures, [stills, _] = predict(path)
    assert (failures, stills) == ([], len(lines))
    assert caplog.text.count("the client decodes what the server does not") == 1
    assert_as_on_the_client(compiled, lines, by_pyav(path))


@pytest.mark.slow
def test_a_plain_caller_sends_a_short_file(compiled, tmp_path):
    file = filmed(tmp_path / "a.mkv", SERVED[0], 20).read_bytes()
    some = plain_call(compiled, "detect_video", VIDEO=file, FRAMES=np.int32([[0, 1, 5, 19]]))
    each = plain_call(compiled, "detect_video", VIDEO=file, FRAMES=np.int32([range(20)]))
    assert {name: one.shape for name, one in some.items()} == {
        "FRAME_BOXES": (1, 4, 100, 4),
        "FRAME_SCORES": (1, 4, 100),
        "FRAME_CLASSES": (1, 4, 100),
        "FRAME_COUNT": (1, 4, 1),
    }
    np.testing.assert_allclose(some["FRAME_SCORES"], each["FRAME_SCORES"][:, [0, 1, 5, 19]], atol=2e-3)
    for _ in range(40):  # more than the workers hold, so a refusal must give its place back
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*VIDEO: the file is damaged"):
            plain_call(compiled, "detect_video", VIDEO=jpeg(), FRAMES=np.int32([[0]]))
