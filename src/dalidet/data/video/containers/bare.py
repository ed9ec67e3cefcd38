"""Finds a cut in a bare H.264 or H.265 stream, whose packets do not state their length."""

from contextlib import suppress
from typing import TYPE_CHECKING, cast

from dalidet.data.video.units import START_CODE

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext
    from av.video.stream import VideoStream

_FILLERS = (b"\x5a\xc3" * 32, b"\xb7\x2d" * 32, b"\xff" * 64)  # any one may happen to decode as FFmpeg's zeros do


def is_partial(stream: "VideoStream", keyframe: "Packet[VideoStream]", last: "Packet[VideoStream]") -> bool:
    """A decoder reads past a cut without a sign. So a packet is cut if bytes that are put after it change its picture.

    Reading a packet needs only the parameters that came with its keyframe, so the pictures between them are left out.
    """
    before, data = [] if last is keyframe else [bytes(keyframe)], bytes(last)
    plain = _planes(stream, [*before, data])
    return data.endswith(START_CODE) or any(_planes(stream, [*before, data + one]) != plain for one in _FILLERS)


def _planes(stream: "VideoStream", packets: list[bytes]) -> list[bytes]:
    import av

    decoder = cast("VideoCodecContext", av.CodecContext.create(stream.codec_context.name, "r"))
    decoder.extradata, decoder.thread_count = stream.codec_context.extradata, 1
    decoder.options = {"flags": "+output_corrupt", "flags2": "+showall"}
    pictures = []
    for packet in [*map(av.Packet, packets), None]:
        with suppress(av.FFmpegError):
            pictures += decoder.decode(packet)
    return [bytes(plane) for picture in pictures for plane in picture.planes]
