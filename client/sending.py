"""Sends some shards' samples to the servers: the work of a whole replay, or of one Ray task."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dalidet.card import Card
from dalidet.client import resuming
from dalidet.client.connection import Connection
from dalidet.client.dispatch import Dispatcher, Outcome, Pace
from dalidet.client.parts import Part
from dalidet.client.records import Job, JobReader, Record, record_of


@dataclass(frozen=True)
class Plan:
    card: Card
    ensemble: str
    member: str | None
    limit: int | None
    repeat: int
    part: Part
    pace: Pace
    out: Path

    def reader(self, shards: Mapping[int, str]) -> JobReader:
        return JobReader(dict(shards), self.card, self.member, ensemble=self.ensemble, wanted=self.part.holds)

    def jobs(self, reader: JobReader, recorded: resuming.Recorded) -> Iterator[Job]:
        """What is left of the first pass, and then the repeats."""
        passes = (itertools.islice(reader, self.limit) for _ in range(self.repeat))
        first = resuming.unsent(next(passes), recorded, self.out)
        return itertools.chain(first, (dataclasses.replace(job, counts=False) for jobs in passes for job in jobs))

    def send(
        self, jobs: Iterator[Job], connections: Sequence[Connection], absent: Sequence[Connection]
    ) -> Iterator[tuple[Outcome[Job], Record | None]]:
        """A repeat has no record."""
        dispatcher = Dispatcher(connections, self.card, self.ensemble, self.pace, absent)
        for outcome in dispatcher.run(job.work() for job in jobs):
            yield (
                outcome,
                record_of(outcome, self.card, scored=self.ensemble == "evaluate") if outcome.tag.counts else None,
            )
