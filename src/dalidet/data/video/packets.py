"""What the client that cuts a video and the server that takes the pieces both do with its packets."""

import io
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dalidet.data.video.frame import HLG, PQ, PixelAspect, display_matrix, shown_width
from dalidet.data.video.units import Irregular

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.video.stream import VideoStream

Packets: TypeAlias = "Sequence[Packet[VideoStream]]"  # in the order of decoding

# By the build's device. DALI has no decoder of H.264 or H.265 for the CPU.
SERVER_CODECS = {"gpu": ("h264", "hevc"), "cpu": ("vp9",)}
MAX_FRAMES = 1000  # of a piece
FRAMES_PER_RUN = 8  # of the server's pipeline. DALI's `decoders.video` would hold a whole piece, which is gigabytes
MAX_PIXELS = 4096 * 2304  # of a frame, of which a decoder holds about thirty
# The shares of red and blue in luma, by FFmpeg's number for the matrix. 2 is untagged.
BT_601 = (0.299, 0.114)
LUMA_SHARES = {1: (0.2126, 0.0722), 2: BT_601, 5: BT_601, 6: BT_601, 9: (0.2627, 0.0593)}

_MAX_DELAY = 7  # DALI sorts pictures in a buffer of eight
_FULL_RANGE = 2
_TICK = Fraction(1, 25)


def check_codec(stream: "VideoStream", codecs: Collection[str]) -> None:
    if (codec := stream.codec_context.codec.canonical_name) not in codecs:
        raise Irregular(f"its codec is {codec}, not {' or '.join(codecs)}")


def check_references(packets: Packets) -> None:
    """DALI's NVDEC decoder fails with "invalid argument" on a stream that keeps no reference pictures."""
    if len(packets) > 1 and all(packet.is_keyframe for packet in packets):
        raise Irregular("it has only keyframes")


def first_picture(stream: "VideoStream", entry: "Packet[VideoStream]") -> "VideoFrame":
    """As `regular_picture`, for a video that DALI is to decode."""
    picture = regular_picture(stream, PixelAspect(stream), entry)
    # NVDEC rounds the coded size up, and DALI's cache of decoders then misses, or gives one of another size.
    if (codec := stream.codec_context).name == "hevc" and (codec.coded_height % 16 or codec.coded_width % 16):
        raise Irregular(f"it is coded as {codec.coded_width} x {codec.coded_height}, not in multiples of 16")
    return picture


def regular_picture(stream: "VideoStream", aspect: PixelAspect, entry: "Packet[VideoStream]") -> "VideoFrame":
    """Only a decoded picture tells its size, colours and turn for certain."""
    import av

    if not stream.codec_context.is_open:
        stream.thread_type = "SLICE"
    pictures = [*stream.decode(av.Packet(bytes(entry))), *stream.decode(None)]
    if len(pictures) != 1 or (picture := pictures[0]).is_corrupt:
        raise Irregular("its first picture is not whole")
    formats = ["yuv420p", "yuvj420p", *(["yuv420p10le"] if stream.codec_context.name != "h264" else [])]
    if picture.format.name not in formats:
        raise Irregular(f"its pixels are {picture.format.name}")
    if picture.interlaced_frame:
        raise Irregular("it is interlaced")
    if shown_width(picture.width, aspect.latest()) != picture.width:
        raise Irregular("its pixels are not square")
    if picture.color_trc in (PQ, HLG):
        raise Irregular("it is HDR")
    if picture.colorspace not in LUMA_SHARES:
        raise Irregular("its colours are not BT.601, BT.709 or BT.2020")
    if picture.width * picture.height > MAX_PIXELS:
        raise Irregular(f"a frame has more than {MAX_PIXELS:,} pixels")
    return picture


def places_of(packets: Packets) -> list[int]:
    """Each packet's place in the order of display."""
    times = [packet.pts for packet in packets if packet.pts is not None]
    if len(set(times)) < len(packets):
        raise Irregular("its timestamps are missing or repeated")
    place_at = {time: place for place, time in enumerate(sorted(times))}
    places = [place_at[time] for time in times]
    if max(index - place for index, place in enumerate(places)) > _MAX_DELAY:
        raise Irregular("its pictures are far out of order")
    return places


def as_mp4(
    stream: "VideoStream",
    packets: Packets,
    first: "VideoFrame",
    filters: str = "null",
    size_hw: tuple[int, int] | None = None,
) -> bytes:
    """A file in which the packets follow at a steady rate. FFmpeg's bitstream `filters` may give them a new size."""
    import av
    from av.bitstream import BitStreamFilterContext

    options = {"use_editlist": "0", "movflags": "write_colr"}
    with av.open(file := io.BytesIO(), "w", "mp4", container_options=options) as container:
        track = container.add_stream_from_template(stream, opaque=True)
        rewriter = BitStreamFilterContext(filters, stream, track)
        track.time_base, (track.height, track.width) = _TICK, size_hw or (first.height, first.width)
        track.set_display_matrix(display_matrix(first))
        for index, (packet, place) in enumerate(zip(packets, places_of(packets), strict=True)):
            bare = av.Packet(bytes(packet))
            bare.is_keyframe = packet.is_keyframe
            for copy in rewriter.filter(bare):
                copy.stream, copy.time_base = track, _TICK
                copy.dts, copy.pts, copy.duration = index, place + _MAX_DELAY, 1
                container.mux(copy)
    return file.getvalue()


def is_full_range(picture: "VideoFrame") -> bool:
    return picture.color_range == _FULL_RANGE or picture.format.name == "yuvj420p"


def to_rgb(luma_shares: tuple[float, float], *, is_full: bool, grey_chroma: float = 128) -> NDArray[np.float64]:
    """From (Y, Cb, Cr, 1) to (R, G, B, 1)."""
    red, blue = luma_shares
    luma = np.array([red, 1 - red - blue, blue])
    chroma = (np.eye(3)[[2, 0]] - luma) / [[2 - 2 * blue], [2 - 2 * red]]
    encoding = np.eye(4)
    encoding[:3, :3] = np.vstack([luma, chroma]) * (1 if is_full else np.array([[219], [224], [224]]) / 255)
    encoding[:3, 3] = 0 if is_full else 16, grey_chroma, grey_chroma
    return np.asarray(np.linalg.inv(encoding), np.float64)
