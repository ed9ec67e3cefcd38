"""Videos that are large enough for NVDEC, for the tests of pieces, and their frames by PyAV."""

import itertools

import av
import numpy as np
from PIL import Image

from dalidet import InputError
from dalidet.data.video import Frame
from dalidet.data.video.pieces import Piece
from dalidet.machine import gpu_count
from tests.support.data.videos import numbered, write_video
from tests.support.servers import ROOT

DEVICE, SERVED = ("gpu", ["h264", "h265"]) if gpu_count() else ("cpu", ["vp9"])
ALL = ("h264", "hevc", "vp9")
SIZE_HW = (160, 192)  # NVDEC takes no H.265 under 144 pixels
TIMES_MS = list(itertools.accumulate([40, 20, 100, 33, 67] * 50, initial=0))
X264 = "bframes=3:b-adapt=0:keyint=10:scenecut=0:threads=1"


def write_large_video(path, codec, count=None, size_hw=SIZE_HW, **options):
    """`numbered` frames, with a photo that moves in place of their noise."""
    photo = np.asarray(Image.open(ROOT / "pipelines/models/onnx/photos/coffee.jpg").resize((448, 80)))
    pictures = [numbered(number, *SIZE_HW) for number in range(count or len(TIMES_MS))]
    for number, picture in enumerate(pictures):
        picture[80:] = photo[:, number : number + 192]
    pictures = [av.VideoFrame.from_ndarray(picture[: size_hw[0], : size_hw[1]].copy(), "rgb24") for picture in pictures]
    return write_video(path, codec, pictures=pictures, **{"times_ms": TIMES_MS} | options)


def by_pyav(path):
    with av.open(str(path)) as container:
        return [(number, one.time, one.to_ndarray(format="rgb24")) for number, one in enumerate(container.decode())]


def collected(reads):
    """The frames, with each piece decoded on its own; how many of them lay in pieces; and the failure."""
    found, in_pieces = [], 0
    try:
        for read in reads:
            found += (frame[:3] for frame in ([read] if isinstance(read, Frame) else read.decoded()))
            in_pieces += len(read.wanted) if isinstance(read, Piece) else 0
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
    return remuxed([write_large_video(folder / "1.mp4", "h264", 150, encoding=encoding), second], folder / "a.mp4")


def with_x264(parameters, count=30, **options):
    return lambda folder: write_large_video(
        folder / "a.mp4", "h264", count, encoding={"x264-params": parameters}, **options
    )
