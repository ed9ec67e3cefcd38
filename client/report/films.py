"""What `predict --draw` makes: a JPEG of a still, and a video of a video."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image

from dalidet.client.report.drawing import draw, draw_on
from dalidet.client.runs.catalogue import Entry
from dalidet.client.runs.ledger import DRAWN, Ledger
from dalidet.data.classes import Names
from dalidet.data.video import Frame, VideoWriter, frames
from dalidet.detections import Detections
from dalidet.errors import InputError
from dalidet.large_images import at_any_size

_QUALITY = 92


def drawn_still(names: Names, image_file: bytes, found: Detections) -> bytes:
    at_any_size(lambda: draw(image_file, found)).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return file.getvalue()


class Film:
    """The frames of one source that have a line in the ledger, with their boxes."""

    def __init__(self, writer: VideoWriter, entry: Entry, ledger: Ledger, names: Names) -> None:
        self._writer, self._entry, self._ledger, self._names = writer, entry, ledger, names
        self.is_empty = True

    def add(self, frame: Frame) -> None:
        if line := self._ledger.prediction(self._entry.name, frame.number):
            picture = draw_on(Image.fromarray(frame.rgb), Detections.from_dicts(line["detections"]))
            self._writer.write(np.asarray(picture), frame.time_s)
            self.is_empty = False


@contextmanager
def filming(entry: Entry, ledger: Ledger, names: Names) -> Iterator[Film]:
    path = ledger.scratch / f"{entry.stem}.boxes.mp4"
    with VideoWriter(path) as writer:
        yield (film := Film(writer, entry, ledger, names))
    if not film.is_empty:
        ledger.publish(path, f"{DRAWN}/{path.name}")


def draw_video(entry: Entry, ledger: Ledger, names: Names, every: int) -> None:
    """Decodes the file again, so that it does not matter where or in how many attempts its frames were sent."""
    with filming(entry, ledger, names) as film:
        for frame in _good_frames(entry, every):
            film.add(frame)


def _good_frames(entry: Entry, every: int) -> Iterator[Frame]:
    with suppress(InputError):  # which is listed already
        yield from frames(entry.location, every)
