"""Admission of a piece of video: from a file to the packets that a decoder gets."""

import importlib.util
import io
import itertools
from collections.abc import Mapping
from typing import Any

from dalidet.admit import Refusal, check_length
from dalidet.data.video.containers.demuxing import demuxed
from dalidet.data.video.frame import PixelAspect
from dalidet.data.video.packets import (
    MAX_FRAMES,
    MAX_PIXELS,
    SERVER_CODECS,
    check_codec,
    places_of,
    regular_picture,
)
from dalidet.data.video.streams import Format
from dalidet.data.video.units import Irregular, Units
from dalidet.errors import InputError
from dalidet.server.link import AdmittedPiece

# From a container's packets to a bare stream's. `dump_extra` gives the header to a keyframe that is not an IDR picture.
_FILTERS = {"h264": "h264_mp4toannexb,dump_extra", "hevc": "hevc_mp4toannexb", "vp9": "null"}


def admit_piece(file: bytes, places: list[int], rules: Mapping[str, Any], device: str) -> AdmittedPiece:
    """Raises `Refusal`."""
    check_length(file, rules["max_file_bytes"])
    if not importlib.util.find_spec("av"):
        raise Refusal(
            "this server takes no video, since it lacks PyAV; install dalidet's [video] extra there, "
            "or build its image without --build-arg VIDEO="
        )
    import av

    try:
        return _admitted(file, places, min(rules["max_pixels"], MAX_PIXELS), device)
    except (Irregular, InputError) as cause:
        raise Refusal(str(cause)) from None
    except av.FFmpegError:
        raise Refusal("the file is damaged, or its frames are too large") from None


def _admitted(file: bytes, places: list[int], max_pixels: int, device: str) -> AdmittedPiece:
    from av.bitstream import BitStreamFilterContext

    with demuxed(io.BytesIO(file), "the file", max_pixels=str(2 * MAX_PIXELS)) as (container, stream):
        check_codec(stream, SERVER_CODECS[device])
        units = Units(stream)
        packets = list(itertools.islice((one for one in container.demux(stream) if one.size), MAX_FRAMES + 1))
        if len(packets) > MAX_FRAMES:
            raise Irregular(f"it has more than {MAX_FRAMES:,} frames")
        if not places or places != sorted(set(places)) or places[0] < 0 or places[-1] >= len(packets):
            raise Irregular(f"FRAMES must be rising numbers from 0, below the file's {len(packets)} frames")
        if any(packet.is_corrupt or packet.is_discard for packet in packets):
            raise Irregular("it is cut short, or trimmed by an edit list")
        if not [units.is_entry(packet) for packet in packets][0]:  # noqa: RUF015 - each is checked
            raise Irregular("it does not begin with a keyframe")
        if (shown_at := places_of(packets))[0]:  # NVDEC would give those pictures without what they refer to
            raise Irregular("it begins in the middle of a GOP")
        stored = Format.of(stream, regular_picture(stream, PixelAspect(stream), packets[0]))
        if stored.height * stored.width > max_pixels:
            raise Irregular(f"a frame has more than {max_pixels:,} pixels (max_pixels)")
        number_at = {place: number for number, place in enumerate(shown_at)}
        wanted = [number_at[place] for place in places]
        rewriter = BitStreamFilterContext(_FILTERS[stored.codec], stream)
        bare = [b"".join(map(bytes, rewriter.filter(packet))) for packet in packets[: max(wanted) + 1]]
        return AdmittedPiece(0, stored, stream.codec_context.extradata or b"", bare, wanted)
