"""From the packets of one connection to its answered frames."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dalidet.client.cameras.pacing import MOST_IN_FLIGHT, Answer, Pacer
from dalidet.client.cameras.servers import Servers
from dalidet.client.frames import as_file
from dalidet.data.video.frame import Converter, PixelAspect
from dalidet.data.video.live import Arrival, LivePacket
from dalidet.machine import core_count

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.stream import VideoStream

_ONE_THREAD_PIXELS = 1920 * 1088
_MAX_THREADS = 4  # each after the first delays the frames by one
_MAX_REORDERED = 64  # packets that a decoder may hold


@dataclass(frozen=True)
class Errand:
    """What a route works with."""

    pacer: Pacer
    servers: Servers
    tile: bool
    wants_pictures: bool


def decode_here(stream: "VideoStream", aspect: PixelAspect, packets: Iterator[LivePacket], errand: Errand) -> None:
    """Decodes every frame on this machine's CPU, and sends those that are admitted as bitmaps.

    It runs on a thread of its own, from a connection's first packet until its packets end. It calls `pacer.admit` for
    every frame, in the order of display, and settles each future that this returns with an `Answer` or with `Dropped`.
    If it raises, the camera is connected anew. The first packet need not be a key frame, but the first after a skip is.
    """
    converter = None
    senders = ThreadPoolExecutor(MOST_IN_FLIGHT, "dalidet-send")
    try:
        for picture, arrival in _pictures(stream, packets, errand.pacer.damaged):
            converter = converter or Converter(picture, "it")
            if answer := errand.pacer.admit(arrival):
                try:
                    senders.submit(_settle, answer, converter.rgb(picture, aspect.latest()), errand)
                except Exception as error:
                    answer.set_exception(error)
    finally:
        senders.shutdown(wait=False)


def _settle(answer: Future[Answer], rgb: NDArray[np.uint8], errand: Errand) -> None:
    try:
        file = as_file(rgb, max_bytes=errand.servers.card().limits.max_file_bytes)
        found, card = errand.servers.detect(file, tile=errand.tile)
        answer.set_result(Answer(found, card, (rgb.shape[0], rgb.shape[1]), rgb if errand.wants_pictures else None))
    except Exception as error:
        answer.set_exception(error)


def _pictures(
    stream: "VideoStream", packets: Iterator[LivePacket], on_damage: Callable[[], None]
) -> Iterator[tuple["VideoFrame", Arrival]]:
    """Each with the arrival of its own packet."""
    import av

    decoder = stream.codec_context
    is_large = decoder.width * decoder.height > _ONE_THREAD_PIXELS
    if not decoder.is_open:
        stream.thread_type, decoder.thread_count = "AUTO", min(_MAX_THREADS, core_count()) if is_large else 1
    arrivals: dict[int | None, Arrival] = {}  # by the packet's time
    latest, has_begun = None, False
    for one in itertools.chain(packets, [None]):
        if one:
            arrivals[one.packet.pts] = one.arrival
            latest = one.arrival._replace(stamp_s=None)
            if len(arrivals) > _MAX_REORDERED:
                del arrivals[next(iter(arrivals))]
        try:
            pictures = stream.decode(one and one.packet)
        except av.InvalidDataError:  # usual after a loss or on joining; the next key frame mends it
            if has_begun:
                on_damage()
            continue
        for picture in pictures:
            assert latest
            has_begun = True
            yield picture, arrivals.pop(picture.pts, latest)
