"""From a camera's answers, in order, to its frames and events: classes, tracks and counts."""

import logging
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dalidet.builds.card import Card
from dalidet.client.cameras.account import Fields, iso
from dalidet.client.cameras.pacing import Answer, Sent
from dalidet.client.cameras.settings import Camera
from dalidet.client.full_answers import advice_when_full
from dalidet.client.tracking.counting import Counter, Event
from dalidet.client.tracking.tracker import Tracker
from dalidet.detections import Detections
from dalidet.thresholds import Thresholds

log = logging.getLogger(__name__)

RESERVED_IDS = 1000  # are stored as used before they are, so that not every new track costs a write

_IDS_A_SECOND = 10_000  # more than a camera can use
_IDS_BEGIN_S = 1_735_689_600  # 2025
_MAX_REORDERING_S = 5.0  # a frame that seems to have come longer before the last one means that the clock was set back


def track_id_by_clock() -> int:
    """Higher than any id that an earlier run began with this and has used, so that no state is needed."""
    return int((time.time() - _IDS_BEGIN_S) * _IDS_A_SECOND)


class Position(NamedTuple):
    """Where a camera goes on after a restart."""

    next_frame: int = 0
    next_track_id: int = 1
    last_utc_s: float | None = None  # of the last frame that has a line
    regions_hw: tuple[int, int] | None = None  # the size of the picture whose pixels the lines and zones are in


@dataclass(frozen=True)
class LiveFrame:
    number: int
    time_s: float  # by the stream's clock, from this run's first frame
    utc_s: float  # of its arrival, but after the frame that is shown before it
    arrived_s: float  # by `time.monotonic`
    size_hw: tuple[int, int]
    found: Detections  # of the camera's classes, at every score
    thresholds: Thresholds
    card: Card
    rgb: NDArray[np.uint8] | None

    def fields(self) -> Fields:
        """Those that the lines of `cameras` and of `predict` share."""
        where = {"time": iso(self.utc_s), "frame": self.number, "width": self.size_hw[1], "height": self.size_hw[0]}
        kept = self.found.above(self.thresholds)
        return {**where, "model_version": self.card.model_version, "detections": kept.to_dicts()}


class FailedFrame(NamedTuple):
    number: int
    time_s: float
    error: str


class LiveEvent(NamedTuple):
    event: Event
    utc_s: float
    frame: int  # the number of the frame that made it certain

    def fields(self) -> Fields:
        return {"time": iso(self.utc_s), **self.event.to_dict()}


class Result(NamedTuple):
    frame: LiveFrame | FailedFrame | None
    events: list[LiveEvent]
    position: Position


class Results:
    """Tracks end when the picture's size or the model's classes change. Ids never start again."""

    def __init__(self, name: str, camera: Camera, position: Position, *, tracks: bool) -> None:
        regions_hw = (camera.size[1], camera.size[0]) if camera.size else position.regions_hw
        self.position = position._replace(regions_hw=regions_hw)
        self._name, self._camera, self._tracks = name, camera, tracks
        self._counter = Counter(camera.lines, camera.zones)
        self._tracker: Tracker | None = None
        self._last: LiveFrame | None = None
        self._class_ids: list[int] | None = None
        self._thresholds = Thresholds()
        self._has_said_full = False

    def of(self, sent: Sent, answer: Answer) -> Result:
        events, found = self._follow(answer), answer.found
        if not self._has_said_full and (advice := advice_when_full(found, answer.card, self._thresholds)):
            self._has_said_full = True
            log.warning("%s: %s", self._name, advice)
        if self._class_ids is not None:
            found = found[np.isin(found.class_ids, self._class_ids)]
        if self._tracks:
            self._tracker = self._tracker or Tracker(self.position.next_track_id, self._thresholds)
            found = self._tracker.update(found, sent.time_s)
        utc_s, arrived_s = self._after_the_last(sent.arrival.utc_s), sent.arrival.steady_s
        self._last = LiveFrame(
            sent.number, sent.time_s, utc_s, arrived_s, answer.size_hw, found, self._thresholds, answer.card, answer.rgb
        )
        next_id = self._tracker.next_id if self._tracker else self.position.next_track_id
        self.position = Position(sent.number + 1, next_id, utc_s, self.position.regions_hw or answer.size_hw)
        if self._counter.regions:
            events += map(self._timed, self._counter.update(self._among_regions(self._last), sent.time_s))
        return Result(self._last, events, self.position)

    def end_tracks(self) -> list[LiveEvent]:
        self._tracker = None
        return list(map(self._timed, self._counter.finish(self._last.time_s))) if self._last else []

    def _follow(self, answer: Answer) -> list[LiveEvent]:
        """Takes up another model or size. Returns the events of the tracks that this ends."""
        last, card = self._last, answer.card
        if last and last.card is card and last.size_hw == answer.size_hw:
            return []
        if not last or last.card.class_names != card.class_names:
            self._class_ids = self._camera.class_ids(card)
            if lack := self._camera.lack_in(card):
                log.warning("%s: in version %d, %s", self._name, card.model_version, lack)
        self._thresholds = self._camera.thresholds_in(card)
        if not last:
            self._check_regions(answer.size_hw)
            return []
        if last.size_hw != answer.size_hw:
            log.info("%s: its picture is now %d x %d", self._name, *answer.size_hw[::-1])
        before = last.size_hw, last.card.class_names, last.thresholds
        return [] if before == (answer.size_hw, card.class_names, self._thresholds) else self.end_tracks()

    def _check_regions(self, size_hw: tuple[int, int]) -> None:
        regions, regions_hw = self._counter.regions, self.position.regions_hw or size_hw
        if warning := regions.warning_for(regions_hw):
            log.warning("%s: %s", self._name, warning)
        if regions and regions_hw != size_hw:
            log.info("%s: its lines and zones are scaled from a picture of %d x %d", self._name, *regions_hw[::-1])

    def _after_the_last(self, utc_s: float) -> float:
        """A frame that later ones are predicted from arrives before those that are shown ahead of it."""
        least_s = (self.position.last_utc_s or 0) + 2e-6
        return least_s if 0 < least_s - utc_s < _MAX_REORDERING_S else utc_s

    def _among_regions(self, frame: LiveFrame) -> Detections:
        regions_hw = self.position.regions_hw
        if not regions_hw or regions_hw == frame.size_hw:
            return frame.found
        scale_xy = regions_hw[1] / frame.size_hw[1], regions_hw[0] / frame.size_hw[0]
        return replace(frame.found, boxes_xyxy=frame.found.boxes_xyxy * np.tile(scale_xy, 2).astype(np.float32))

    def _timed(self, event: Event) -> LiveEvent:
        assert self._last
        return LiveEvent(event, self._last.utc_s - (self._last.time_s - event.seconds), self._last.number)
