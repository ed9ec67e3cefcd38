"""The server's admission of a piece, and DALI's pixels against PyAV's.

On a GPU these run H.264 and H.265 through NVDEC. On a CPU they run VP9, which DALI can decode there.
"""

import io
import itertools

import av
import numpy as np
import pytest

from dalidet.admit import Refusal
from dalidet.builds.card import Preprocessing
from dalidet.builds.inventory import cards_in
from dalidet.data.video.packets import as_mp4, first_picture
from dalidet.data.video.pieces import pieces
from dalidet.machine import gpu_count
from dalidet.pipelines.dali.graphs import serialize
from dalidet.pipelines.dali.video import video_graph
from dalidet.server.backends import pieces as admission
from dalidet.server.backends.pieces import admit_piece
from dalidet.server.engines.video import wanted_pixels
from tests.support.data.large_videos import (
    ALL,
    DEVICE,
    SERVED,
    SIZE_HW,
    by_pyav,
    damaged,
    joined,
    remuxed,
    with_x264,
    write_large_video,
)
from tests.support.data.videos import flat, number_in, write_video
from tests.support.samples import jpeg
from tests.support.servers import ROOT

CROPPED_HW = (150, 182)  # which H.264 and H.265 code as SIZE_HW
RULES = {"max_file_bytes": 2**27, "max_pixels": 2**28}


def served_pixels(path, channels="rgb", **thinning):
    """Every frame as the server's pipeline makes it, at its own size."""
    [card], found = cards_in(ROOT / "model_repository").values(), []
    for cut in pieces(path, ALL, 2**27, **thinning):
        settings = Preprocessing(resize="stretch", canvas_hw=cut.size_hw, channels=channels)
        own = card.model_copy(update={"device": DEVICE, "preprocessing": settings})
        piece, file = admit_piece(cut.file, [one.place for one in cut.wanted], RULES, DEVICE)
        arguments = piece, np.frombuffer(file, np.uint8), np.int32([piece.size_hw])
        for pixels in wanted_pixels(serialize(video_graph(own), own), 0 if gpu_count() else None, *arguments):
            found += list(255 * pixels.cpu().numpy())
    return found


def assert_nearly_equal(found, expected):
    """The two decoders spread the colour of four pixels differently."""
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.subtract(found, expected)).mean(axis=(1, 2, 3)).max() < 1.5  # a neighbouring frame is over 8


@pytest.mark.parametrize("codec", SERVED)
def test_the_servers_frames_are_pyavs(large_video, codec):
    expected = [rgb for *_, rgb in by_pyav(large_video(codec))]
    assert_nearly_equal(served_pixels(large_video(codec)), expected)
    thinned = served_pixels(large_video(codec), "bgr", every=3, start=190)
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
    path = write_large_video(tmp_path / "a.mkv", "h264", encoding={"x264-params": parameters})
    assert_nearly_equal(served_pixels(path), [rgb for *_, rgb in by_pyav(path)])


@pytest.mark.parametrize(("turns", "mirrored"), [*itertools.product(range(4), [False, True])])
def test_the_server_undoes_a_phones_turn(tmp_path, turns, mirrored):
    turn = lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)  # noqa: E731
    path = write_large_video(tmp_path / "a.mp4", SERVED[-1 if mirrored else 0], 6, CROPPED_HW, prepare=turn)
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
    piece, file = admit_piece(write_large_video(tmp_path / "a.mp4", codec, 10).read_bytes(), [0], RULES, DEVICE)
    for length in (11, 20):
        arguments = piece._replace(length=length), np.frombuffer(file, np.uint8), np.int32([SIZE_HW])
        with pytest.raises(RuntimeError, match=r"DALI could not decode the video: .+"):
            list(wanted_pixels(serialize(video_graph(card), card), 0 if gpu_count() else None, *arguments))


@pytest.mark.gpu
def test_a_piece_of_which_nvdec_gives_nothing_is_an_error_and_not_an_earlier_ones_frames(large_video, monkeypatch):
    monkeypatch.setitem(admission._FILTERS, "h264", "null")  # the second piece then lacks its header
    with pytest.raises(RuntimeError, match="DALI could not decode the video: the decoder gave"):
        served_pixels(large_video("h264"))


@pytest.mark.gpu
@pytest.mark.parametrize(("codec", "keyframe"), [("h264", 1), ("h265", 0), ("h265", 1)])
def test_a_damaged_keyframe_never_shows_an_earlier_video(tmp_path, codec, keyframe):
    short = "keyint=3:bframes=0:scenecut=0"
    encoding = {"x264-params": f"{short}:threads=1:asm=0", "x265-params": f"{short}:pools=none:log-level=none"}
    path = write_large_video(tmp_path / "a.mp4", codec, 20, encoding=encoding)
    content, expected = bytearray(path.read_bytes()), [rgb for *_, rgb in by_pyav(path)]
    with av.open(str(path)) as container:
        packet = [one for one in container.demux() if one.is_keyframe][keyframe]
    content[packet.pos + packet.size - 400 : packet.pos + packet.size] = b"U" * 400
    (spoiled := tmp_path / "b.mp4").write_bytes(content)

    def after(colour):
        pictures = [av.VideoFrame.from_ndarray(np.full((*SIZE_HW, 3), colour, np.uint8), "rgb24") for _ in range(20)]
        served_pixels(write_video(tmp_path / "c.mp4", codec, pictures=pictures, encoding=encoding))
        try:
            return served_pixels(spoiled)
        except RuntimeError as error:
            return str(error)

    first, second = after((255, 0, 255)), after((0, 255, 0))
    np.testing.assert_equal(first, second)
    if codec == "h265":
        assert first == "DALI could not decode the video: one of its first pictures is damaged"
    assert_nearly_equal(served_pixels(path), expected)


def test_an_admitted_piece_of_an_open_gop_decodes_from_its_packets_alone(large_video):
    """As NVDEC gets it, through the filter that DALI uses."""
    cut = list(pieces(large_video("h264"), ALL, 2**27))[1]
    piece, file = admit_piece(cut.file, [0], RULES, "gpu")
    with av.open(io.BytesIO(file)) as container:
        [stream], decoder = container.streams, av.CodecContext.create("h264", "r")
        rewriter = av.BitStreamFilterContext("h264_mp4toannexb", stream)
        packets = [copy for packet in container.demux() if packet.size for copy in rewriter.filter(packet)]
        assert stream.frames == len(packets) + 8 == piece.length + 8
    pictures = [one for packet in [*packets, None] for one in decoder.decode(packet)]
    numbers = [number_in(one.to_ndarray(format="rgb24")) for one in pictures]
    assert [numbers[one.place] for one in cut.wanted] == [one.number for one in cut.wanted]


@pytest.mark.parametrize(("codec", "rewriter"), [("h264", "h264_metadata"), ("h265", "hevc_metadata")])
def test_dali_gets_the_uncropped_picture_so_that_it_reuses_its_decoders(tmp_path, codec, rewriter):
    path = write_large_video(tmp_path / "a.mp4", codec, 10, CROPPED_HW)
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


def test_admission_takes_the_size_from_the_stream_and_refuses_by_cause(large_video, tmp_path):
    file = write_large_video(tmp_path / "a.mp4", "h264", 10).read_bytes()
    size = b"\0\xc0\0\xa0\0\x48"  # in the sample description, before its resolution
    assert file.count(size) == 1
    piece, admitted = admit_piece(file.replace(size, b"\x0c\0\x0a\0\0\x48"), [0, 9], RULES, "gpu")
    assert (piece.size_hw, piece.length, admitted.count(size)) == (SIZE_HW, 10, 1)
    for data, places, rules, cause in [
        (file, [0, 10], {}, "below the file's 10 frames"),
        (file, [2, 1], {}, "FRAMES must be rising"),
        (file, [0], {"max_pixels": 1000}, "more than 1,000 pixels"),
        (file, [0], {"max_file_bytes": 1000}, "max_file_bytes"),
        (b"not a video" * 99, [0], {}, "no video"),
        (jpeg(), [0], {}, "its codec is mjpeg"),
        (large_video("vp9").read_bytes(), [0], {}, "its codec is vp9"),
        (joined(tmp_path).read_bytes(), [0], {}, "its format changes"),
        (with_x264("keyint=1")(tmp_path).read_bytes(), [0], {}, "it has only keyframes"),
        (remuxed([write_video(tmp_path / "1.mp4")], tmp_path / "c.mkv", skip=9).read_bytes(), [0], {}, "of a GOP"),
        (damaged(large_video("h264"), 20, tmp_path / "b.mp4", cut=False).read_bytes(), [0], {}, "a packet is damaged"),
    ]:
        with pytest.raises(Refusal, match=cause):
            admit_piece(data, places, RULES | rules, "gpu")
