"""The tracks and events of video files.

The journal keeps every box that a tracker was given. Tracking those again gives the same ids, which is how a run
resumes, and how the events are found at its end.
"""

import bisect
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dalidet.client.predicting.items import frame_position, stream_of
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.runs.journal import Journal
from dalidet.client.runs.records import Record
from dalidet.client.tracking.counting import Counter, Counts, Event
from dalidet.client.tracking.regions import Regions
from dalidet.client.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_TRACKERS_HELD = 100  # the frames of a few videos may arrive by turns


class Counted(NamedTuple):
    """Of one video stream."""

    source: str
    stream: int
    counts: Counts
    events: list[tuple[Mapping[str, Any], Event]]  # in the order of time, each with the `frame` and `time_s` of a line

    def lines(self) -> Iterator[dict[str, Any]]:
        return ({"source": self.source, **when, **event.to_dict()} for when, event in self.events)


class VideoTracks:
    """Each stream of each file has its own tracker, so its ids count from 1 whatever else is in the run."""

    def __init__(self, journal: Journal, plan: PredictionPlan, regions: Regions) -> None:
        self.regions = regions
        self._journal, self._plan = journal, plan
        self._tracker_of = functools.lru_cache(_TRACKERS_HELD)(self._caught_up)

    def follow(self, record: Record) -> Record:
        """A frame's record with its track ids; any other as it is. A stream's frames must come in their order."""
        if record.error or record.notes["frame"] is None:
            return record
        tracker = self._tracker_of(record.key, stream_of(record.place[1]))
        if record.notes["frame"] == 0:
            self._warn_of_regions_outside(record.notes)
        return replace(record, detections=tracker.update(record.detections, record.notes["time_s"]))

    def counted(self, key: str) -> Iterator[Counted]:
        """For each stream of the video of this name, from the journal."""
        records = self._journal.answers_of(key, self._plan.card.class_names)
        for stream, own in itertools.groupby(records, lambda record: stream_of(record.place[1])):
            tracker, counter = Tracker(thresholds=self._plan.thresholds), Counter(**dict(self.regions))
            events, frames, times = [], [], []
            for record in own:
                frames.append(record.notes["frame"])
                times.append(record.notes["time_s"])
                events += counter.update(tracker.update(record.detections, times[-1]), times[-1])
            events = sorted([*events, *counter.finish(times[-1])], key=lambda event: event.seconds)
            rows = (min(bisect.bisect_left(times, event.seconds), len(times) - 1) for event in events)
            when = [{"frame": frames[row], "time_s": times[row]} for row in rows]
            yield Counted(record.notes["source"], stream, counter.counts, list(zip(when, events, strict=True)))

    def _caught_up(self, key: str, stream: int) -> Tracker:
        tracker = Tracker(thresholds=self._plan.thresholds)
        self._journal.save()
        for record in self._journal.answers_of(key, {}, first=frame_position(stream, 0)):
            if stream_of(record.place[1]) != stream:
                break
            tracker.update(record.detections, record.notes["time_s"])
        return tracker

    def _warn_of_regions_outside(self, notes: Mapping[str, Any]) -> None:
        if warning := self.regions.warning_for((notes["height"], notes["width"])):
            log.warning("%s: %s", notes["source"], warning)
