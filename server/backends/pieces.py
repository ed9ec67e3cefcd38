"""Admission of a piece of video. DALI trusts what it gets, so the file that it gets is written here."""

import importlib.util
import io
import itertools
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dalidet.admit import Refusal, check_length
from dalidet.data.video.containers.demuxing import demuxed
from dalidet.data.video.frame import Orientation
from dalidet.data.video.packets import (
    BT_601,
    FRAMES_PER_RUN,
    LUMA_SHARES,
    MAX_FRAMES,
    MAX_PIXELS,
    SERVER_CODECS,
    Packets,
    as_mp4,
    check_codec,
    check_references,
    first_picture,
    is_full_range,
    places_of,
    to_rgb,
)
from dalidet.data.video.units import Irregular, Units
from dalidet.errors import InputError
from dalidet.server.link import AdmittedPiece

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.stream import VideoStream

# On a GPU, DALI takes every video as BT.601 and clips the result, so the pipeline corrects its colours afterwards.
# Marked as full range, an ordinary video's levels are not stretched, and few of them are clipped before that.
# DALI hands NVDEC the header of H.264 only at an IDR picture, so `dump_extra` puts it before the other keyframes.
_FILTERS = {
    "h264": "h264_metadata={}:video_full_range_flag=1:matrix_coefficients=6,dump_extra=freq=keyframe",
    "hevc": "hevc_metadata={}:video_full_range_flag=1:matrix_coefficients=6",
    "vp9": "vp9_metadata=color_range=pc:color_space=bt601",
}
# DALI keeps an NVDEC decoder under its cropped size and looks it up by the coded one. Each piece of 1080p, which is
# coded as 1088, would leave a decoder behind. So DALI gets the uncropped picture, and the pipeline's warp crops it.
_WHOLE_END, _WHOLE_START = "crop_bottom=0:crop_right=0", "crop_top=0:crop_left=0"
_GREY_CHROMA = {"gpu": 127.5, "cpu": 128}  # as DALI's decoder takes it


def admit_piece(file: bytes, places: list[int], rules: Mapping[str, Any], device: str) -> tuple[AdmittedPiece, bytes]:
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


def _admitted(file: bytes, places: list[int], max_pixels: int, device: str) -> tuple[AdmittedPiece, bytes]:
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
        if places_of(packets)[0]:  # NVDEC would give those pictures without what they refer to
            raise Irregular("it begins in the middle of a GOP")
        check_references(packets)
        first = first_picture(stream, packets[0])
        if first.width * first.height > max_pixels:
            raise Irregular(f"a frame has more than {max_pixels:,} pixels (max_pixels)")
        turn = Orientation.of(first)
        size_hw = turn.upright((first.height, first.width))
        warp, colours = _warp(turn, size_hw), _colours(first, device)
        piece = AdmittedPiece(0, stream.codec_context.name, len(packets), places, size_hw, warp, colours)
        written = _for_dali(stream, packets, first)
        return piece, _overstated(written, len(packets)) if device == "gpu" else written


def _for_dali(stream: "VideoStream", packets: Packets, first: "VideoFrame") -> bytes:
    codec = stream.codec_context
    coded_hw = codec.coded_height, codec.coded_width

    def written(some: Packets, cropping: str) -> bytes:
        return as_mp4(stream, some, first, _FILTERS[codec.name].format(cropping), coded_hw)

    if written(packets[:1], _WHOLE_END) != written(packets[:1], f"{_WHOLE_END}:{_WHOLE_START}"):
        raise Irregular("it is cropped at the top or on the left")
    return written(packets, _WHOLE_END)


def _overstated(file: bytes, length: int) -> bytes:
    """With more frames in its table of durations than it holds, so that DALI can be asked for some past its end."""
    head, table, rest = file.rpartition(b"stts" + struct.pack(">II", 0, 1))
    return head + table + struct.pack(">I", length + FRAMES_PER_RUN) + rest[4:]


def _warp(turn: Orientation, size_hw: tuple[int, int]) -> NDArray[np.float32]:
    (step_y, step_x), (height, width) = turn.steps_yx, size_hw
    rows = [[step_x, 0, width * (step_x < 0)], [0, step_y, height * (step_y < 0)]]
    return np.array(rows[::-1] if turn.is_sideways else rows, np.float32)


def _colours(picture: "VideoFrame", device: str) -> NDArray[np.float32]:
    true = to_rgb(LUMA_SHARES[picture.colorspace], is_full=is_full_range(picture))
    by_dali = to_rgb(BT_601, is_full=True, grey_chroma=_GREY_CHROMA[device])
    return np.asarray((true @ np.linalg.inv(by_dali))[:3], np.float32)
