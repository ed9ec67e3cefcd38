"""The sound pictures of one stream, each with its number and time. After damage they go on from the next keyframe."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import IO, TYPE_CHECKING, NamedTuple

from dalidet.data.video.containers.demuxing import Fault, Read, demuxed, marked_packets
from dalidet.data.video.frame import PixelAspect
from dalidet.data.video.timeline import Stamps, Timeline
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.video.stream import VideoStream

_MAX_HELD = 8  # pictures that wait to learn whether one that they depend on is damaged
_USUAL_DELAY = 4  # packets between a picture's own and its turn to be shown


class Keyframe(NamedTuple):
    packets_before: int
    number: int


class Decoded(NamedTuple):
    number: int
    time_s: float
    picture: "VideoFrame"
    pixel_aspect: Fraction


class _NeedsOneThread(Exception):
    """With several, a decoder tells of an error or a change some packets late, and pictures are lost with an error."""


@dataclass
class _Sent:
    """A packet whose picture has not been given out, or a fault in its place."""

    pts: int | None = None
    is_keyframe: bool = False
    is_frame: bool = True
    last_sure_dts: int | None = None  # of the packet before. Pictures up to this time are shown before its own
    pixel_aspect: Fraction = Fraction(1)
    fault: Fault | None = None  # as the container shows it
    is_undecoded: bool = False  # since the decoder found damage
    is_out: bool = False  # of the decoder
    is_passed: bool = False  # over, in its turn

    @property
    def is_lost(self) -> bool:
        return self.is_undecoded or self.fault is not None

    @property
    def is_awaited(self) -> bool:
        return self.is_frame and not (self.is_out or self.is_lost)


def sound_pictures(file: IO[bytes], name: str, index: int, keyframe: Keyframe | None = None) -> Iterator[Decoded]:
    """Of the stream at `index`, from `keyframe` on. If any are missing, it raises `InputError` after the last."""
    next_number, timeline, first_packet = 0, None, keyframe.packets_before if keyframe else 0
    for has_threads in (True, False):
        with demuxed(file, name, index) as (container, stream):
            usual_step_s = 1 / Fraction(stream.guessed_rate or 25)
            timeline = timeline or Timeline(usual_step_s, keyframe.number if keyframe else 0)
            decoder = _Decoder(stream, timeline, first_packet, has_threads=has_threads)
            try:
                for decoded in decoder.pictures(marked_packets(container, stream, file)):
                    if decoded.number >= next_number:
                        next_number = decoded.number + 1
                        yield decoded
                break
            except _NeedsOneThread:
                first_packet, timeline = decoder.last_entry
    if timeline and (problem := timeline.problem()):
        raise InputError(f"{name} {problem}")


class _Decoder:
    """Each packet is stamped with its index, by which its picture is known when it leaves FFmpeg's decoder."""

    def __init__(self, stream: "VideoStream", timeline: Timeline, first_packet: int, *, has_threads: bool) -> None:
        self.last_entry = first_packet, copy.copy(timeline)  # from which decoding can begin again
        self._stream, self._timeline, self._first_packet = stream, timeline, first_packet
        self._has_threads, self._aspect = has_threads, PixelAspect(stream)
        self._first_aspect = self._aspect.latest()
        self._sent: dict[int, _Sent] = {}
        self._held: deque[VideoFrame] = deque()  # in the order of display
        self._is_in_gap = False
        if not has_threads:
            stream.codec_context.thread_count = 1

    def pictures(self, reads: Iterator[Read]) -> Iterator[Decoded]:
        last_dts = None
        for index, read in itertools.islice(enumerate(reads), self._first_packet, None):
            if isinstance(read, Fault):
                self._sent[index] = _Sent(is_frame=read is Fault.DAMAGED, last_sure_dts=last_dts, fault=read)
                continue
            sent = self._sent[index] = _Sent(read.pts, read.is_keyframe, not read.is_discard, last_dts)
            read.pts, last_dts = index, last_dts if read.dts is None else read.dts
            self._decode(read, sent)
            while self._held and (len(self._held) > _MAX_HELD or not self._awaits_earlier(self._held[0])):
                yield from self._judged(self._held.popleft())
        self._decode(None, self._sent.setdefault(max(self._sent, default=0) + 1, _Sent(is_frame=False)))
        if self._has_threads and any(one.is_awaited for one in self._sent.values()):
            raise _NeedsOneThread  # PyAV hides an error among the last pictures, and drops those after it
        while self._held:
            yield from self._judged(self._held.popleft())
        if any(one.fault is Fault.CUT for one in self._sent.values()):
            self._timeline.ending = "cut short"
        elif self._is_in_gap or any(one.is_lost for one in self._sent.values()):
            self._timeline.ending = "cut short or damaged"

    def _decode(self, packet: "Packet[VideoStream] | None", sent: _Sent) -> None:
        import av

        try:
            pictures = self._stream.decode(packet)
        except av.FFmpegError:
            pictures, sent.is_undecoded = [], True
        sent.pixel_aspect = self._aspect.latest()
        if self._has_threads and (sent.is_undecoded or sent.pixel_aspect != self._first_aspect):
            raise _NeedsOneThread
        for picture in pictures:
            entry = self._sent.get(self._first_packet) if self._first_packet else None
            if entry and picture.pts != self._first_packet and not (entry.is_out or entry.is_lost):
                self._sent.pop(picture.pts or 0, None)  # it is shown before the keyframe at which decoding began
                continue
            own = self._own(picture)
            own.is_out, own.is_undecoded = True, own.is_undecoded or picture.is_corrupt
            self._held.append(picture)

    def _own(self, picture: "VideoFrame") -> _Sent:
        return self._sent.setdefault(picture.pts or 0, _Sent(pixel_aspect=self._aspect.latest()))

    def _awaits_earlier(self, picture: "VideoFrame") -> bool:
        earlier = (one for index, one in self._sent.items() if index < (picture.pts or 0))
        return not self._is_in_gap and any(one.is_awaited for one in earlier)

    def _judged(self, picture: "VideoFrame") -> Iterator[Decoded]:
        """The picture, unless it may be damaged or its number is in doubt."""
        from av.video.frame import PictureType

        index, own = picture.pts or 0, self._own(picture)
        behind = self._behind(index) if own.is_keyframe else set()
        if (self._is_in_gap and not own.is_keyframe) or self._is_in_doubt(picture, behind):
            own.is_passed = self._is_in_gap = True
            return
        tick_s = self._stream.time_base
        stamps = Stamps(*(None if one is None or not tick_s else one * tick_s for one in (own.pts, picture.dts)))
        self._close_gap([self._sent.pop(one) for one in behind], stamps)
        del self._sent[index]
        if own.is_keyframe and picture.pict_type == PictureType.I:  # other keyframes only begin a refresh
            self.last_entry = index, copy.copy(self._timeline)
        yield Decoded(*self._timeline.add(stamps), picture, own.pixel_aspect)

    def _behind(self, keyframe: int) -> set[int]:
        """The packets that come before a keyframe in either order, on which nothing after it depends."""
        pts = self._sent[keyframe].pts
        return {
            index
            for index, one in self._sent.items()
            if index < keyframe or one.is_passed or (pts is not None and one.pts is not None and one.pts < pts)
        }

    def _is_in_doubt(self, picture: "VideoFrame", behind: set[int]) -> bool:
        """Whether it may depend on a lost picture, or be shown after one that the decoder never gave."""
        index = picture.pts or 0
        stamps = [stamp for stamp in (self._sent[index].pts, picture.dts) if stamp is not None]

        def may_follow(other: int, lost: _Sent) -> bool:
            if stamps and lost.last_sure_dts is not None:
                return min(stamps) > lost.last_sure_dts
            return index >= other - _USUAL_DELAY

        losses = ((other, one) for other, one in self._sent.items() if one.is_lost and other not in behind)
        return any(other <= index or (not one.is_out and may_follow(other, one)) for other, one in losses)

    def _close_gap(self, passed: list[_Sent], following: Stamps) -> None:
        """A recording may well begin between keyframes, which is no damage."""
        if self._timeline.number:
            is_damage = self._is_in_gap or any(one.is_lost for one in passed)
        else:
            is_damage = any(one.fault or one.is_keyframe for one in passed if one.is_frame or one.is_lost)
        if is_damage:
            self._timeline.leave_out(sum(one.is_frame for one in passed), following)
        self._is_in_gap = False
