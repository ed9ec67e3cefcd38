"""A camera's packets as a client sends them to a decoder that lasts on the server.

The packets go in the order of decoding, one request at a time. With each, the client says which picture is now next in
the order of display, and whether it wants that one's detections.
"""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from dalidet.data.video.frame import Orientation
from dalidet.data.video.packets import LUMA_SHARES, MAX_PIXELS
from dalidet.data.video.units import START_CODE, Irregular

CODECS = ("h264", "hevc")
ID_BYTES = 16
MAX_STEPS, MAX_WANTED = 64, 16  # of a request
MAX_REORDERED = 8  # pictures that are decoded and not yet due
NO_PICTURE = -1  # as a step's `shown`, and as the COUNT of a frame that could not be decoded

_MAX_SIDE = 4096
_HEAD = struct.Struct("<BIBBHHB??bb")  # the verb, the first number, the count of steps, and the format
_STEP = struct.Struct("<Ii?")
_MAX_UNITS = 1024  # of a packet
# The kinds of unit that a decoder needs. Other layers, partitions and all that is only informative are left out.
_SLICES = {"h264": {1, 5}, "hevc": {*range(10), *range(16, 22)}}
_PARAMETER_SETS = {"h264": {7, 8}, "hevc": {32, 33, 34}}
_SEQUENCE_SET = {"h264": 7, "hevc": 33}
_ENDS = {"h264": {10}, "hevc": {36}}


class Verb(IntEnum):
    ASK = 0  # whether a decoder is free
    OPEN = 1  # with a key frame, and the parameter sets before it
    GO_ON = 2
    CLOSE = 3


class Format(NamedTuple):
    codec: str
    height: int  # as stored
    width: int
    matrix: int  # a key of `LUMA_SHARES`
    is_full_range: bool
    turn: Orientation

    @property
    def upright_hw(self) -> tuple[int, int]:
        return self.turn.upright((self.height, self.width))

    def check(self, max_pixels: int = MAX_PIXELS) -> None:
        """Raises `Irregular`."""
        sides, most = (self.height, self.width), min(max_pixels, MAX_PIXELS)
        if not all(0 < side <= _MAX_SIDE and side % 2 == 0 for side in sides) or self.height * self.width > most:
            raise Irregular(f"its sides must be even and at most {_MAX_SIDE:,}, with at most {most:,} pixels")
        if self.matrix not in LUMA_SHARES or not set(self.turn.steps_yx) <= {-1, 1}:
            raise Irregular("its colours or its turn are unknown")


class Step(NamedTuple):
    packet: bytes  # one picture, with start codes. It is empty if the step only shows an earlier one
    shown: int  # the number of the packet whose picture is due now
    is_wanted: bool


class Order(NamedTuple):
    verb: Verb
    format: Format = Format("h264", 2, 2, 1, False, Orientation(False, (1, 1)))
    first: int = 0  # the number of the first packet
    steps: Sequence[Step] = ()

    def packed(self) -> bytes:
        codec, *picture, (is_sideways, steps_yx) = self.format
        head = _HEAD.pack(self.verb, self.first, len(self.steps), CODECS.index(codec), *picture, is_sideways, *steps_yx)
        table = [_STEP.pack(len(step.packet), step.shown, step.is_wanted) for step in self.steps]
        return b"".join([head, *table, *(step.packet for step in self.steps)])

    @classmethod
    def unpacked(cls, data: bytes, max_pixels: int) -> "Order":
        """Keeps only the units that a decoder needs. Raises `Irregular`."""
        try:
            verb, first, count, codec, height, width, matrix, is_full, is_sideways, *steps_yx = _HEAD.unpack_from(data)
            table = [_STEP.unpack_from(data, _HEAD.size + place * _STEP.size) for place in range(count)]
            turn = Orientation(is_sideways, (steps_yx[0], steps_yx[1]))
            order = cls(Verb(verb), Format(CODECS[codec], height, width, matrix, is_full, turn), first)
        except (struct.error, ValueError, IndexError):
            raise Irregular("they are not as dalidet's client sends them") from None
        order.format.check(max_pixels)
        end = _HEAD.size + count * _STEP.size
        if end + sum(length for length, _, _ in table) != len(data):
            raise Irregular("their lengths do not add up")
        if count > MAX_STEPS or sum(is_wanted for _, _, is_wanted in table) > MAX_WANTED:
            raise Irregular(f"a request holds at most {MAX_STEPS} packets, and wants at most {MAX_WANTED} frames")
        steps = []
        for length, shown, is_wanted in table:
            steps.append(Step(_needed(order.format.codec, data[end : end + length]), shown, is_wanted))
            end += length
        return order._replace(steps=steps)


class Contents(NamedTuple):
    """What a packet's headers say."""

    is_entry: bool  # whether decoding can begin at it
    may_be_early: bool  # whether its picture may be shown before one that was decoded earlier
    sequence_sets: list[bytes]
    parameter_sets: list[bytes]  # of every kind, with start codes


def contents_of(codec: str, packet: bytes) -> Contents:
    units = list(_units(codec, packet))
    sets = [(kind, unit) for kind, unit in units if kind in _PARAMETER_SETS[codec]]
    starts = [(kind, unit) for kind, unit in units if _begins_picture(codec, kind, unit)]
    if codec == "hevc":
        is_entry, may_be_early = any(kind >= 16 for kind, _ in starts), False  # its header always gives the delay
    else:  # by the type of the slice, which is I or B
        is_entry = any(unit[1] >> 4 == 0b1011 or unit[1] == 0b10001000 for _, unit in starts)
        may_be_early = any(unit[1] >> 4 == 0b1010 or unit[1] >> 2 == 0b100111 for _, unit in starts)
    sequence_sets = [unit.rstrip(b"\0") for kind, unit in sets if kind == _SEQUENCE_SET[codec]]
    return Contents(is_entry, may_be_early, sequence_sets, [START_CODE + unit for _, unit in sets])


def _needed(codec: str, packet: bytes) -> bytes:
    """A packet with several pictures keeps none, since it is not known which is meant."""
    units = list(_units(codec, packet))
    is_single = sum(_begins_picture(codec, kind, unit) for kind, unit in units) == 1
    kinds = _PARAMETER_SETS[codec] | _ENDS[codec] | (_SLICES[codec] if is_single else set())
    return b"".join(part for kind, unit in units if kind in kinds for part in (START_CODE, unit))


def _units(codec: str, packet: bytes) -> Iterator[tuple[int, bytes]]:
    """Each sound unit of the base layer, with its kind."""
    for unit in packet.split(START_CODE, _MAX_UNITS)[1:_MAX_UNITS]:
        if not unit or unit[0] & 0x80:
            continue
        if codec == "h264":
            yield unit[0] & 0x1F, unit
        elif not int.from_bytes(unit[:2]) >> 3 & 0x3F:
            yield unit[0] >> 1, unit


def _begins_picture(codec: str, kind: int, unit: bytes) -> bool:
    header = 1 if codec == "h264" else 2
    return kind in _SLICES[codec] and len(unit) > header and unit[header] >= 0x80
