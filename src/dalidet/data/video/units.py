"""What the headers of H.264's and H.265's units say of a packet, with no decoding.

DALI pairs the decoder's pictures with the packets one by one, and sizes its buffers once. So it may get only packets
that hold one whole picture each, under the parameter sets of the stream's header.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import Packet
    from av.video.stream import VideoStream

START_CODE = b"\0\0\1"


class Irregular(Exception):
    """The video is not one for the server's decoder; the message says why."""


class Units:
    """For one stream. A packet of another codec is taken at its container's word."""

    def __init__(self, stream: "VideoStream") -> None:
        self._codec, self._header = stream.codec_context.name, stream.codec_context.extradata or b""
        self._has_units = self._codec in ("h264", "hevc")
        self._has_ended = False  # its sequence, with the last picture
        if not self._has_units:
            return
        if len(self._header) < (7 if self._codec == "h264" else 23) or self._header[0] != 1:
            raise Irregular("its container is not MP4, MOV or MKV, or lacks the stream's header")
        self._length_bytes = 1 + (self._header[4 if self._codec == "h264" else 21] & 3)
        if self._sequence_sets() != 1:
            raise Irregular("its header does not give exactly one format")

    def is_entry(self, packet: "Packet[VideoStream]") -> bool:
        """Whether decoding can begin at it. Raises `Irregular` unless it is one whole picture."""
        if not self._has_units:
            return packet.is_keyframe
        read = self._avc_start if self._codec == "h264" else self._hevc_start
        starts = [start for start in map(read, self._split(bytes(packet))) if start is not None]
        if len(starts) != 1:
            raise Irregular("a packet does not hold exactly one picture")
        return packet.is_keyframe and starts[0]

    def _split(self, data: bytes) -> Iterator[bytes]:
        end = 0
        while end < len(data):
            start = end + self._length_bytes
            end = start + int.from_bytes(data[end:start])
            for unit in data[start:end].split(START_CODE):  # some encoders append a unit to another
                if end > len(data) or not unit or unit[0] & 0x80:
                    raise Irregular("a packet is damaged")
                yield unit

    def _avc_start(self, unit: bytes) -> bool | None:
        """For a picture's first slice, whether it is intra-coded: a keyframe that only begins a refresh is not."""
        kind, bits = unit[0] & 0x1F, int.from_bytes(unit[1:2])
        if kind in (7, 8):
            self._check_known(unit)
        if kind in (2, 3, 4, 20, 21):
            raise Irregular("it has partitions or several layers")
        return (bits >> 4 == 0b1011 or bits == 0b10001000) if kind in (1, 5) and bits & 0x80 else None

    def _hevc_start(self, unit: bytes) -> bool | None:
        """For a picture's first slice, whether it is a point of random access."""
        kind, layer = unit[0] >> 1, int.from_bytes(unit[:2]) >> 3 & 0x3F
        if kind in (32, 33, 34):
            self._check_known(unit)
        is_splice = kind in (16, 17, 18) or (kind == 21 and self._has_ended)  # after which a decoder drops pictures
        if is_splice or (layer and kind < 32):
            raise Irregular("it is spliced or has several layers")
        self._has_ended = kind in (36, 37) or (self._has_ended and kind >= 32)
        return kind in (19, 20, 21) if kind < 32 and int.from_bytes(unit[2:3]) & 0x80 else None

    def _check_known(self, parameter_set: bytes) -> None:
        if parameter_set.rstrip(b"\0") not in self._header:
            raise Irregular("its format changes")

    def _sequence_sets(self) -> int:
        header, offset, count = self._header, 23, 0
        if self._codec == "h264":
            return header[5] & 0x1F
        while offset + 3 <= len(header):
            kind, units = header[offset] & 0x3F, int.from_bytes(header[offset + 1 : offset + 3])
            count, offset = count + units * (kind == 33), offset + 3
            for _ in range(units):
                offset += 2 + int.from_bytes(header[offset : offset + 2])
        return count
