"""A video file's streams, and the packets of one with a mark wherever the file is cut or damaged."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from dalidet.data.video.containers.bare import is_partial
from dalidet.data.video.containers.structure import MatroskaWalk, boxes_overrun, is_cut, read_at, ts_header
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.stream import Stream
    from av.video.stream import VideoStream

# Playlists are left out: under any name, they would make FFmpeg open the files and addresses that they list.
CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,gxf,ogg,nut,rm,wtv,dv,ivf,yuv4mpegpipe,dhav,ifv,"
    "h264,hevc,vvc,av1,obu,m4v,mpegvideo,vc1,dirac,dnxhd"
)
MJPEG_SUFFIXES = (".mjpeg", ".mjpg")

# FFmpeg's own guess takes short MJPEG for a still, and a document with photos in it for MJPEG.
_MJPEG_START = re.compile(rb"\xff\xd8\xff|\s*--.*content-type: *image/jpeg", re.DOTALL | re.IGNORECASE)
_BARE = ("h264", "hevc")
_UNFRAMED = ("mpegts", "mpeg", "dv", "nut", *_BARE)  # FFmpeg gives the rest of a cut picture in these as if whole
# These paint over damage, and only flag the picture. With B-frames, one thread can give it out before another flags it.
_CONCEALING = ("h264", "mpeg4")
_END_OF_JPEG = b"\xff\xd9"
_MAX_STEP_BACK_S = 1  # a clock that goes back further has started again, even between keyframes


class Fault(Enum):
    DAMAGED = auto()  # in the place of one packet
    SKIPPED = auto()  # in the place of any number
    CUT = auto()  # after the last


Read: TypeAlias = "Packet[VideoStream] | Fault"


@contextmanager
def demuxed(
    file: IO[bytes], name: str, index: int | None = None, **decoding: str
) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """From the file's start, with the stream at `index` or the first video. `decoding` holds options of decoders."""
    with _container(file, name, decoding) as container:
        stream = next(one for one in _videos(container, name) if index in (None, one.index))
        if not (codec := stream.codec_context):
            raise InputError(f"{name} has a video codec that FFmpeg cannot decode")
        stream.thread_type = "NONE" if codec.name in _CONCEALING and codec.has_b_frames else "AUTO"
        yield container, stream


def stream_indices(file: IO[bytes], name: str) -> list[int]:
    """Of the video streams. Beside others, one with a single picture is a cover."""
    import av

    with _container(file, name, {}) as container:
        streams, counts = _videos(container, name), Counter[int]()
        uncounted = [stream for stream in streams if stream.frames != 1]
        with suppress(av.FFmpegError, OSError):  # reading the frames reports it
            for packet in packets_of(container, uncounted) if uncounted and len(streams) > 1 else ():
                counts[packet.stream.index] += 1
                if all(counts[stream.index] > 1 for stream in uncounted):
                    break
        return [stream.index for stream in streams if counts[stream.index] > 1] or [streams[0].index]


def packets_of(container: "InputContainer", streams: Sequence["Stream"]) -> Iterator["Packet[Any]"]:
    """Those that hold data. PyAV ends with an empty one for each stream, and fails there if a stream was added."""
    packets = itertools.takewhile(lambda packet: packet.buffer_ptr, container.demux(streams))
    return (packet for packet in packets if packet.size)


def marked_packets(container: "InputContainer", stream: "VideoStream", file: IO[bytes]) -> Iterator[Read]:
    """The packets that hold data, on one clock that does not start again."""
    reads = _as_flagged(container, stream, file)
    if container.format.name == "mpegts":
        reads = _with_renumbering_marked(reads, file)
    if container.format.name in _UNFRAMED:
        reads = _with_damage_placed(reads, file)
    return _on_one_clock(reads, stream)


def _container(file: IO[bytes], name: str, decoding: dict[str, str]) -> "InputContainer":
    import av

    # The second option follows the video where joined transport streams give it another number.
    options = {"format_whitelist": CONTAINERS, "merge_pmt_versions": "1", "flv_full_metadata": "1"}
    try:
        file.seek(0)
        is_mjpeg = _MJPEG_START.match(read_at(file, 0, 256)) or name.lower().endswith(MJPEG_SUFFIXES)
        try:
            container = av.open(file, "r", options=decoding, container_options=options, metadata_errors="replace")
        except av.FFmpegError:
            if not is_mjpeg:
                raise
            file.seek(0)
            container = av.open(file, "r", format="mjpeg", options=decoding)
    except (av.FFmpegError, OSError):
        if boxes_overrun(file):
            raise InputError(f"{name} is cut short and lacks its index, without which no frame can be read") from None
        raise InputError(f"{name} is damaged, unfinished or no video in a container that is read") from None
    # By PyAV's default, FFmpeg would make up missing times in the order of decoding.
    container.flags &= ~av.container.Flags.gen_pts.value  # type: ignore[operator]
    return container


def _videos(container: "InputContainer", name: str) -> list["VideoStream"]:
    from av.stream import Disposition

    streams = [one for one in container.streams.video if not one.disposition & Disposition.attached_pic]
    if not streams:
        raise InputError(f"{name} holds no video stream")
    return streams


def _as_flagged(container: "InputContainer", stream: "VideoStream", file: IO[bytes]) -> Iterator[Read]:
    """In a transport stream, a packet with FFmpeg's flag is passed on."""
    import av

    kind, walk = container.format.name, MatroskaWalk(file)
    ends_within_packet, last, count = False, range(0), 0
    keyframe = latest = None
    try:
        for packet in packets_of(container, list(container.streams)):
            ends_within_packet = packet.is_corrupt and kind != "mpegts"
            if packet.stream.index != stream.index:
                continue
            if kind == "mpegts" and 0 < (packet.pos or 0) < last.start:
                continue  # the one that `_with_renumbering_marked` has given up
            last, count = range(packet.pos, packet.pos + packet.size) if packet.pos else last, count + 1
            keyframe, latest = packet if packet.is_keyframe else keyframe, packet
            if walk.skips(last.start):
                yield Fault.SKIPPED
            is_damaged = ends_within_packet or (kind == "mjpeg" and _END_OF_JPEG not in bytes(packet))
            yield Fault.DAMAGED if is_damaged else packet
    except (av.FFmpegError, OSError):
        yield Fault.SKIPPED
    if walk.skips():
        yield Fault.SKIPPED
    lacks_frames = kind == "mxf" and count < (stream.duration or 0)  # which it declares in frames
    if kind in _BARE and keyframe and latest:
        ends_within_packet = is_partial(stream, keyframe, latest)
    if ends_within_packet or lacks_frames or walk.is_cut or is_cut(file, container, last):
        yield Fault.CUT


def _with_renumbering_marked(reads: Iterator[Read], file: IO[bytes]) -> Iterator[Read]:
    """Where a joined file gives the video another number, FFmpeg keeps the packet before it until the very end."""
    last_id = None
    for read in reads:
        if not isinstance(read, Fault) and read.is_keyframe and read.pos:
            own_id = ts_header(file, read.pos).stream_id
            if last_id not in (None, own_id):
                yield Fault.DAMAGED
            last_id = own_id
        yield read


def _with_damage_placed(reads: Iterator[Read], file: IO[bytes]) -> Iterator[Read]:
    """Marks the packet before a cut, and the one after FFmpeg's flag.

    In a transport stream the flag comes one packet early. It means that a counter skips, as it may between two files.
    """
    is_flagged = False
    for read, following in itertools.pairwise(itertools.chain(reads, [None])):
        assert read is not None
        if isinstance(read, Fault):
            yield read
            continue
        is_damaged = following is Fault.CUT or (is_flagged and not _is_seam(read, following, file))
        is_flagged = read.is_corrupt
        yield Fault.DAMAGED if is_damaged else read


def _is_seam(last: "Packet[VideoStream]", first: "Read | None", file: IO[bytes]) -> bool:
    """Whether a new file begins between them."""
    if first is None or isinstance(first, Fault) or not first.is_keyframe:
        return False
    return (first.dts or 0) < (last.dts or 0) or ts_header(file, first.pos or 0).counter == 0


def _on_one_clock(reads: Iterator[Read], stream: "VideoStream") -> Iterator[Read]:
    """Where the clock starts again, its times go on from the latest so far."""
    tick_s = stream.time_base or 1
    usual_ticks = round(1 / (stream.guessed_rate or 25) / tick_s)
    shift, last_dts, end = 0, None, 0
    for read in reads:
        if not isinstance(read, Fault):
            first = read.dts if read.pts is None else read.pts
            if read.dts is not None and first is not None:
                back_s = 0 if last_dts is None else (last_dts - read.dts) * tick_s
                if back_s > (0 if read.is_keyframe else _MAX_STEP_BACK_S):
                    shift = end - first
                own_end = first + shift + (read.duration or usual_ticks)
                end, last_dts = own_end if last_dts is None else max(end, own_end), read.dts
            read.pts, read.dts = (None if stamp is None else stamp + shift for stamp in (read.pts, read.dts))
        yield read
