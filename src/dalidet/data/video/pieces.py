"""Cuts a video, without decoding it, into short files that a server can decode each on its own."""

import io
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dalidet.data.video.containers.demuxing import Fault, Read, demuxed, marked_packets
from dalidet.data.video.decoding import Keyframe
from dalidet.data.video.file import Reading, frames_in, read_streams
from dalidet.data.video.frame import Converter, Frame, Orientation
from dalidet.data.video.packets import MAX_FRAMES, as_mp4, check_codec, check_references, first_picture, places_of
from dalidet.data.video.units import Irregular, Units
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import Packet
    from av.video.stream import VideoStream

log = logging.getLogger(__name__)

_USUAL_FRAMES, _USUAL_BYTES = 100, 2**23  # a piece ends at the first keyframe after either
_LOOK_AHEAD = 32  # packets after a keyframe, among which are all that are shown before it
_INDEX_BYTES = 2**16  # room for what a piece holds besides its packets


class Wanted(NamedTuple):
    place: int  # in its piece
    number: int  # in the video
    time_s: float


@dataclass(frozen=True, eq=False)
class Piece:
    file: bytes
    size_hw: tuple[int, int]  # upright
    wanted: list[Wanted]
    stream: int = 0  # as in `Frame`

    def decoded(self) -> Iterator[Frame]:
        """The wanted frames, for where the server has failed. Raises `InputError` after the good ones."""
        import av

        due = iter(self.wanted)
        wanted = next(due)
        try:
            with demuxed(io.BytesIO(self.file), "a piece") as (container, stream):
                packets = [packet for packet in container.demux(stream) if packet.size]
                place_at = dict(zip((packet.pts for packet in packets), places_of(packets), strict=True))
                pictures = (picture for packet in [*packets, None] for picture in stream.decode(packet))
                for picture in (one for one in pictures if place_at[one.pts] >= wanted.place):
                    if picture.is_corrupt or place_at[picture.pts] > wanted.place:
                        break
                    yield Frame(wanted.number, wanted.time_s, Converter(picture, "a piece").rgb(picture), self.stream)
                    if (following := next(due, None)) is None:
                        return
                    wanted = following
        except av.FFmpegError:
            pass
        raise InputError(f"the video is damaged at or before frame {wanted.number}")


def pieces(
    location: str | Path, codecs: Collection[str], max_bytes: int, every: int = 1, start: int = 0
) -> Iterator[Piece | Frame]:
    """The same frames as `frames` gives: in pieces as far as the video allows, and from there on decoded."""
    return read_streams(location, every, start, lambda reading: _pieces_in(reading, codecs, max_bytes))


def _pieces_in(reading: Reading, codecs: Collection[str], max_bytes: int) -> Iterator[Piece | Frame]:
    import av

    with demuxed(reading.file, reading.name, reading.track) as (container, stream):
        cutter = _Cutter(stream, max_bytes, reading)
        try:
            check_codec(stream, codecs)
            yield from cutter.cut(marked_packets(container, stream, reading.file))
            return
        except (Irregular, av.FFmpegError, OSError) as cause:
            number = cutter.keyframe.number if cutter.keyframe else 0
            log.info("%s is decoded by the client from frame %d on: %s", reading.name, number, cause)
    yield from frames_in(reading, cutter.keyframe)


class _Cutter:
    """In an open GOP some frames before a keyframe depend on it, so a piece ends with that keyframe and them."""

    def __init__(self, stream: "VideoStream", max_bytes: int, reading: Reading) -> None:
        self.keyframe: Keyframe | None = None  # at which the next piece begins, after the first
        self._stream, self._max_bytes, self._reading = stream, max_bytes, reading
        self._held: list[Packet[VideoStream]] = []
        self._is_reordered = False

    def cut(self, packets: Iterator[Read]) -> Iterator[Piece]:
        units, size, end = Units(self._stream), 0, 0
        for packet in packets:
            if isinstance(packet, Fault):
                raise Irregular("it is cut short or damaged")
            is_entry = units.is_entry(packet)
            if not self._held:
                self._begin(packet, is_entry)
            elif is_entry and not end and (len(self._held) >= _USUAL_FRAMES or size >= _USUAL_BYTES):
                end = len(self._held)
            self._held.append(packet)
            size += packet.size
            if end and len(self._held) > end + _LOOK_AHEAD:
                yield from self._release(end)
                size, end = sum(one.size for one in self._held), 0
            if len(self._held) > MAX_FRAMES or size + _INDEX_BYTES > self._max_bytes:
                raise Irregular("its keyframes are too far apart")
        if not self._held:
            raise Irregular("it holds no packets")
        yield from self._release(len(self._held))

    def _begin(self, packet: "Packet[VideoStream]", is_entry: bool) -> None:
        if not is_entry:
            raise Irregular("it does not begin with a keyframe")
        self._has_b_frames = self._stream.codec_context.has_b_frames
        self._first = first_picture(self._stream, packet)

    def _release(self, end: int) -> Iterator[Piece]:
        """The frames that are shown from the first held packet up to the one at `end`."""
        held, places = self._held, places_of(self._held)
        check_references(held)
        self._check_order(places)
        limit = places[end] if end < len(held) else len(held)
        if max(places[:end]) >= limit:
            raise Irregular("its timestamps go back")
        last = max(index for index, place in enumerate(places) if place < limit)
        packets = [packet for packet, place in zip(held[: last + 1], places, strict=False) if place >= places[0]]
        own = sorted(zip(places_of(packets), packets, strict=True))[: limit - places[0]]
        shown_ones = [(place, packet) for place, packet in own if not packet.is_discard]  # by an edit list
        passed, first_number = self.keyframe or (0, 0)
        wanted = [
            Wanted(place, number, float((packet.pts or 0) * packet.time_base))
            for number, (place, packet) in enumerate(shown_ones, first_number)
            if number >= self._reading.start and number % self._reading.every == 0
        ]
        if wanted:
            size_hw = Orientation.of(self._first).upright((self._first.height, self._first.width))
            yield Piece(as_mp4(self._stream, packets, self._first), size_hw, wanted, self._reading.stream)
        if end < len(held):
            self.keyframe = Keyframe(passed + end, first_number + len(shown_ones))
        self._held = held[end:]

    def _check_order(self, places: list[int]) -> None:
        early = [index for index, place in enumerate(places) if place < places[0]]
        if self.keyframe is None and not all(self._held[index].is_discard for index in early):
            raise Irregular("it begins in the middle of a GOP")
        if max(early, default=0) > _LOOK_AHEAD:
            raise Irregular("its timestamps go back")
        self._is_reordered |= places != sorted(places)
        if self._has_b_frames and not self._is_reordered:  # as in a file that was made of a bare stream
            raise Irregular("its timestamps may not follow the order of display")
