"""The route of a camera that the server decodes, and when a camera takes it."""

import heapq
import itertools
import logging
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.client.cameras.account import Dropped
from dalidet.client.cameras.relay import Relay
from dalidet.client.cameras.routes import Errand, decode_here
from dalidet.client.cameras.servers import Refused, Tie
from dalidet.data.video.frame import Orientation, PixelAspect
from dalidet.data.video.live import Arrival, LivePacket
from dalidet.data.video.packets import is_full_range, regular_picture
from dalidet.data.video.streams import CODECS, MAX_REORDERED, NO_PICTURE, Format, contents_of
from dalidet.data.video.units import Irregular
from dalidet.errors import InputError

if TYPE_CHECKING:
    from av.video.stream import VideoStream

log = logging.getLogger(__name__)

_AFTER_A_FAULT_S, _AFTER_A_NO_S = 2.0, 30.0  # until the server is asked again
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 3600.0  # for which the client decodes when the server keeps failing
_STEADY_S = 60.0  # after which a failure counts as the first
_FIRST_KEY_FRAME_S, _NO_KEY_FRAME_S = 5.0, 60.0


def decode_anywhere(name: str, stream: "VideoStream", packets: Iterator[LivePacket], errand: Errand) -> None:
    """As `decode_here`, but the server decodes whenever it can. The two change over at key frames."""
    if errand.tile or errand.wants_pictures:
        decode_here(stream, PixelAspect(stream), packets, errand)
    else:
        _Handover(name, stream, errand).run(packets)


class _Handover:
    def __init__(self, name: str, stream: "VideoStream", errand: Errand) -> None:
        self._name, self._stream, self._errand = name, stream, errand
        self._codec, header = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
        self._obstacle = ""  # which lasts as long as the connection
        if self._codec not in CODECS:
            self._obstacle = f"its codec is {self._codec}, not {' or '.join(CODECS)}"
        elif header.startswith(b"\1"):
            self._obstacle = "it does not come as RTSP, MPEG-TS or a bare stream"
        self._header = contents_of(CODECS[0], b"") if self._obstacle else contents_of(self._codec, header)
        self._aspect = PixelAspect(stream)
        self._next: LivePacket | None = None  # the key frame at which a route has ended
        self._tie: Tie | None = None  # to a server that has a free decoder
        self._asked: Card | None = None
        self._due_s, self._pause_s, self._said = 0.0, 0.0, ""

    def run(self, packets: Iterator[LivePacket]) -> None:
        rest = packets if self._obstacle else _from_a_key_frame(packets)
        while True:
            decode_here(self._stream, self._aspect, self._until_invited(rest), self._errand)
            while (key := self._next) and (relay := self._open(key)):
                self._decode_there(relay, self._from(key, packets))
            if not key:
                return
            self._stream.codec_context.flush_buffers()
            rest = self._from(key, packets)

    def _from(self, key: LivePacket, packets: Iterator[LivePacket]) -> Iterator[LivePacket]:
        """Without the pictures that follow a key frame and are shown before it, since they need earlier ones."""
        self._next, has_begun = None, self._errand.pacer.pictured_s > 0
        yield key
        is_reordered = self._stream.codec_context.reorder_depth > 0
        for one in packets:
            if one.packet.is_keyframe or not (is_reordered and -math.inf < _time_of(one) < _time_of(key)):
                yield one
                break
            if has_begun:
                self._errand.pacer.damaged()
        for one in packets:
            yield one

    def _until_invited(self, packets: Iterator[LivePacket]) -> Iterator[LivePacket]:
        self._next = None
        for one in packets:
            if one.packet.is_keyframe and self._is_entry(one) and self._is_invited():
                self._next = one
                return
            yield one

    def _is_entry(self, key: LivePacket) -> bool:
        """Also takes note of its parameter sets."""
        if self._obstacle:
            return True
        contents = contents_of(self._codec, bytes(key.packet))
        self._header = contents if contents.sequence_sets else self._header
        return contents.is_entry

    def _is_invited(self) -> bool:
        """A server without a GPU is asked only once, since the question waits behind its frames."""
        if time.monotonic() < self._due_s:
            return False
        try:
            card = self._errand.servers.card()
            if not ENGINES[card.engine].decodes or (card.device == "cpu" and card == self._asked):
                return False
            if self._obstacle:
                raise Refused("failed", self._obstacle)
            self._tie = self._errand.servers.tie()
            if not self._tie.has_a_decoder():
                raise Refused("server", "the server has no free decoder")
            return True
        except Refused as refusal:
            self._asked = card
            self._decline(str(refusal), _AFTER_A_NO_S)
        except Dropped:
            self._decline("", _AFTER_A_FAULT_S)
        return False

    def _open(self, key: LivePacket) -> Relay | None:
        import av

        if time.monotonic() < self._due_s or not self._is_entry(key):
            return None
        try:
            stored, self._tie = self._format_of(key), self._tie or self._errand.servers.tie()
            relay = Relay(self._errand.servers, self._tie, stored, self._with_header(key), self._errand.pacer.opening)
        except (Irregular, Dropped, av.FFmpegError) as cause:
            self._pause("its key frame is damaged" if isinstance(cause, av.FFmpegError) else str(cause))
            return None
        self._tie = None
        return relay

    def _pause(self, cause: str) -> None:
        """Longer each time, as behind a proxy that sends each request to another server."""
        self._pause_s = min(max(4 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self._decline(cause, self._pause_s)

    def _decline(self, cause: str, for_s: float) -> None:
        if self._tie:
            self._tie.close()
        self._tie, self._due_s = None, time.monotonic() + for_s
        if cause and cause != self._said and self._errand.servers.has_a_gpu():
            log.info("%s is decoded by the client, which is much slower: %s", self._name, cause)
        self._said = cause or self._said

    def _format_of(self, key: LivePacket) -> Format:
        decoder = self._stream.codec_context
        decoder.flush_buffers()
        picture = regular_picture(self._stream, self._aspect, key.packet)
        if decoder.reorder_depth > MAX_REORDERED or (decoder.reorder_depth and key.packet.pts is None):
            raise Irregular("its pictures are far out of order, or have no times")
        turn = Orientation.of(picture)
        stored = Format(self._codec, picture.height, picture.width, picture.colorspace, is_full_range(picture), turn)
        stored.check()
        return stored

    def _with_header(self, key: LivePacket) -> bytes:
        packet = bytes(key.packet)
        has_own = contents_of(self._codec, packet).sequence_sets
        return packet if has_own else b"".join([*self._header.parameter_sets, packet])

    def _decode_there(self, relay: Relay, packets: Iterator[LivePacket]) -> None:
        """Until the packets end, or up to a key frame after a change of format or after the server has failed."""
        sequence_sets, began_s = self._header.sequence_sets, time.monotonic()
        display, keyed_s = _Display(self._codec, self._stream.codec_context.reorder_depth), began_s

        def put(packet: bytes, due: tuple[int, Arrival] | None, *, is_entry: bool = False) -> None:
            shown, answer = (due[0], self._errand.pacer.admit(due[1])) if due else (NO_PICTURE, None)
            relay.put(packet, is_entry=is_entry, shown=shown, answer=answer)

        try:
            put(b"", display.add(0, next(packets)))  # which the relay has already
            for one in packets:
                is_key, keyed_s = one.packet.is_keyframe, time.monotonic() if one.packet.is_keyframe else keyed_s
                is_entry = is_key and self._is_entry(one)
                if is_key and (relay.failure or self._header.sequence_sets != sequence_sets):
                    self._next = one
                    break
                if relay.failure and time.monotonic() > keyed_s + _NO_KEY_FRAME_S:
                    raise InputError("it sends no key frame at which decoding can begin again")
                packet = self._with_header(one) if is_entry else bytes(one.packet)
                put(packet, display.add(relay.next_number, one), is_entry=is_entry)
            for due in display.rest():
                put(b"", due)
        finally:
            relay.close()
        if time.monotonic() > began_s + _STEADY_S:
            self._pause_s, self._said = 0, ""
        elif relay.failure:
            self._pause(str(relay.failure))


class _Display:
    """Puts packets into the order of display, as late as a decoder would and no later."""

    def __init__(self, codec: str, depth: int) -> None:
        self._codec, self._depth = codec, depth
        self._held: list[tuple[tuple[int, float], int, Arrival]] = []  # a heap, by GOP and time
        self._gop, self._last = 0, (0, -math.inf)

    def add(self, number: int, one: LivePacket) -> tuple[int, Arrival] | None:
        """The number and arrival of the packet that is due now."""
        self._gop += one.packet.is_keyframe
        place = self._gop, _time_of(one)
        is_overtaken = place < self._last and self._depth < MAX_REORDERED
        if is_overtaken and contents_of(self._codec, bytes(one.packet)).may_be_early:  # and not just a wrong time
            self._depth += 1
        heapq.heappush(self._held, (place, number, one.arrival))
        return self._pop() if len(self._held) > self._depth else None

    def rest(self) -> list[tuple[int, Arrival]]:
        return [self._pop() for _ in range(len(self._held))]

    def _pop(self) -> tuple[int, Arrival]:
        self._last, number, arrival = heapq.heappop(self._held)
        return number, arrival


def _from_a_key_frame(packets: Iterator[LivePacket]) -> Iterator[LivePacket]:
    """What comes before it would be decoded in vain. Some cameras mark none, so this waits only a while."""
    until_s = time.monotonic() + _FIRST_KEY_FRAME_S
    return itertools.dropwhile(lambda one: not one.packet.is_keyframe and time.monotonic() < until_s, packets)


def _time_of(one: LivePacket) -> float:
    return -math.inf if one.packet.pts is None else one.packet.pts
