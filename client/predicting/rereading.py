"""Drawn videos and data sets, for which the files are read a second time. What they then lack is a failure."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dalidet.builds.card import Card
from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.items import (
    NOT_DRAWN,
    NOT_LABELLED,
    WHOLE_FILE,
    check_unchanged,
    frame_position,
    items_of,
    stream_stem,
)
from dalidet.client.predicting.labels import Pictures, place_image
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.sink import DRAWN, Lines
from dalidet.client.predicting.tracks import Counted
from dalidet.client.report.drawing import draw_on
from dalidet.client.report.drawing.tracks import TrackPainter
from dalidet.client.tracking.counting import Event
from dalidet.data.video import Frame, VideoWriter, frames
from dalidet.detections import Detections
from dalidet.errors import InputError

_CHANGED = "it has changed since it was sent"


def draw_frame(
    writer: VideoWriter,
    frame: Frame,
    line: Mapping[str, Any],
    card: Card,
    painter: TrackPainter | None = None,
    events: Iterable[Event] = (),
) -> None:
    picture, found = Image.fromarray(frame.rgb), Detections.from_dicts(line["detections"])
    picture = painter.draw(picture, found, frame.time_s, events) if painter else draw_on(picture, found, card.skeleton)
    writer.write(np.asarray(picture), frame.time_s)


def draw_video(entry: Entry, lines: Lines, every: int, card: Card, counted: Sequence[Counted] = ()) -> None:
    """Decodes the file again, so that it does not matter where or in how many attempts its frames were sent."""
    lacking, causes = lines.journal.count_of(entry.name), list[str]()
    for stream, own in itertools.groupby(
        _frames_again(entry, every, causes) if lacking else (), lambda one: one.stream
    ):
        painter = TrackPainter(lines.tracks.regions, card.skeleton) if lines.tracks else None
        events = defaultdict(list)  # by frame
        for when, event in itertools.chain(*(one.events for one in counted if one.stream == stream)):
            events[when["frame"]].append(event)
        with VideoWriter(lines.staging / DRAWN / f"{stream_stem(entry, stream)}.boxes.mp4") as writer:
            for frame in own:
                if line := lines.journal.notes_at(entry.name, frame_position(stream, frame.number)):
                    draw_frame(writer, frame, line, card, painter, events.pop(frame.number, ()))
                    lacking -= 1
    _note_lack(entry, lines, NOT_DRAWN, "the drawn video", lacking, causes)


def placed_pictures(entries: Iterable[Entry], every: int, lines: Lines, plan: PredictionPlan, folder: Path) -> Pictures:
    """Puts each item that has a line into `folder`."""
    max_bytes = plan.card.limits.max_file_bytes
    for entry in entries:
        lacking, causes = lines.journal.count_of(entry.name), list[str]()
        again = items_of(dataclasses.replace(entry, start=0), plan.document, every=every)
        for item in again if lacking and _is_unchanged(entry, causes) else ():
            line = lines.journal.notes_at(entry.name, item.position)
            try:
                if item.position == WHOLE_FILE:
                    item.read(max_bytes)  # which raises the cause
                elif line:
                    yield place_image(item, line, max_bytes, folder), line
                    lacking -= 1
            except InputError as error:
                causes.append(str(error))
        _note_lack(entry, lines, NOT_LABELLED, "the data set", lacking, causes)


def _frames_again(entry: Entry, every: int, causes: list[str]) -> Iterator[Frame]:
    try:
        check_unchanged(entry)
        yield from frames(entry.location, every)
    except InputError as error:
        causes.append(str(error))


def _is_unchanged(entry: Entry, causes: list[str]) -> bool:
    try:
        check_unchanged(entry)
    except InputError as error:
        causes.append(str(error))
    return not causes


def _note_lack(entry: Entry, lines: Lines, position: int, result: str, count: int, causes: list[str]) -> None:
    if count:
        cause = causes[0] if causes else _CHANGED
        what = f"{count:,} picture{'s' if count > 1 else ''}"
        lines.add_failure(entry, position, f"{result} lacks {what}, since a second reading failed: {cause}")
