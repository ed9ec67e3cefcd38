"""A record as its line of JSON. A still's is made where it was sent, so that several processes share that work."""

import json
from dataclasses import dataclass

from dalidet.builds.card import Card
from dalidet.client.full_answers import advice_when_full
from dalidet.client.runs.records import Record
from dalidet.client.tiles import advice_to_tile
from dalidet.client.tracking.tracker import WEAKEST_SCORE
from dalidet.detections import Detections
from dalidet.thresholds import Thresholds

_NO_DETECTIONS = Detections.empty()


@dataclass(frozen=True)
class Line(Record):
    """Its `notes_json` is the line, and its detections are what a tracker was given."""

    advice: str | None = None  # to use tiles
    warning: str | None = None  # that the answer is full


def as_line(record: Record, card: Card, thresholds: Thresholds) -> Line:
    job, notes, found = (record.place, record.key, record.checksum), record.notes, record.detections
    if record.error:
        where = {name: notes[name] for name in ("source", "frame", "time_s", "page") if name in notes}
        return Line(*job, {}, error=record.error, notes_json=json.dumps(where | {"error": record.error.message}))
    return Line(
        *job,
        {},
        detections=_for_journal(found),
        drawing=record.drawing,
        notes_json=json.dumps({**notes, "detections": found.above(thresholds).to_dicts()}),
        advice=advice_to_tile((notes["height"], notes["width"]), card, found, is_page="page" in notes),
        warning=advice_when_full(found, card, thresholds),
    )


def _for_journal(found: Detections) -> Detections:
    """All that a tracker reads of an answer, and nothing of one that is not tracked."""
    if found.track_ids is None:
        return _NO_DETECTIONS
    return Detections(found.boxes_xyxy, found.scores, found.class_ids)[found.scores >= WEAKEST_SCORE]
