"""The video that `predict --draw` makes of a video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image

from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.sink import DRAWN, Lines
from dalidet.client.report.drawing import draw_on
from dalidet.data.video import Frame, VideoWriter, frames
from dalidet.detections import Detections
from dalidet.errors import InputError


@contextmanager
def drawn_video(entry: Entry, lines: Lines) -> Iterator[Callable[[Frame], None]]:
    """A function that adds a frame with its boxes, if that frame has a line."""

    def add(frame: Frame) -> None:
        line = lines.journal.notes_at(entry.name, frame.number)
        if line:
            picture = draw_on(Image.fromarray(frame.rgb), Detections.from_dicts(line["detections"]))
            writer.write(np.asarray(picture), frame.time_s)

    with VideoWriter(lines.staging / DRAWN / f"{entry.stem}.boxes.mp4") as writer:
        yield add


def draw_video(entry: Entry, lines: Lines, every: int) -> None:
    """Decodes the file again, so that it does not matter where or in how many attempts its frames were sent."""
    with drawn_video(entry, lines) as add:
        for frame in _good_frames(entry, every):
            add(frame)


def _good_frames(entry: Entry, every: int) -> Iterator[Frame]:
    with suppress(InputError):  # which is listed already
        yield from frames(entry.location, every)
